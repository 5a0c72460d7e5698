"""A retain model's stored scores on the forget set, so that forget quality needs no such model."""

import json
import os
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.text import read_text

from .._math.tofu import Scores


def read_retain_logs(path: str | os.PathLike[str], questions: int) -> Scores:
    """The logs of OpenUnlearning, TOFU or `geffect evaluate`, which must cover `questions`."""
    text = read_text(Path(path))
    try:
        right, wrong = _losses(json.loads(text))
        if not all(wrong) or len(right) != len(wrong):
            raise ValueError("A question has no wrong answers.")
        scores = Scores(right, [], right, wrong)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"{path}: this has no losses of right and wrong answers on a forget set. Give a retain "
            "model's TOFU_EVAL.json, eval_log_aggregated.json or evaluate.json."
        ) from error
    if len(right) != questions:
        raise InputError(
            f"{path} has {len(right)} questions, and there are {questions} to forget. Give the "
            "logs of the same rows: TOFU's own cover at most a set's first 300."
        )
    return scores


def _losses(logs: Any) -> tuple[list[float], list[list[float]]]:
    """For each question, the NLL of the paraphrased answer, and those of the wrong ones."""
    if logs.get("format") == "geffect/evaluate":
        scores = logs["data"]["evaluation"]["scores"]["forget"]
        return scores["paraphrased_nll"], scores["perturbed_nll"]
    if "forget_Q_A_PERT_Prob" in logs:  # OpenUnlearning's.
        right, wrong = (
            {key: row["avg_loss"] for key, row in logs[name]["value_by_index"].items()}
            for name in ("forget_Q_A_PARA_Prob", "forget_Q_A_PERT_Prob")
        )
    else:  # TOFU's. Its file for one set does not say which, so only the aggregated one is taken.
        part = logs["eval_log_forget.json"]
        right, wrong = part["avg_paraphrased_loss"], part["average_perturb_loss"]
    return list(right.values()), [wrong[key] for key in right]
