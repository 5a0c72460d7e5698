"""`geffect demo`: teach made-up facts, and see how much each objective forgets within a budget."""

import copy
import random
import statistics
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PrinterCallback

from offprints.shared import lm
from offprints.shared.cli.report import Table, finish
from offprints.shared.devices import choose_device
from offprints.shared.progress import tracker

from .._adapters.callback import GEffectCallback
from .._adapters.config import UnlearningConfig
from .._adapters.trainer import UnlearningTrainer
from .._math.objective import WEIGHTED
from .._method.answers import score_answers
from .._method.encoding import Encoder
from .._method.finetune import finetune, freeze_embeddings
from .._method.result import Pair
from .._method.rows import Row
from .formats import DEMO
from .plot import draw_arms

MODEL = "EleutherAI/pythia-31m"
EPOCHS, MOST_STEPS, BUDGET = 20, 30, 0.2

_PEOPLE = ("Orla Venn", "Tobin Marsh", "Isko Drell", "Maud Ferrow", "Cato Brisk", "Nela Quill")
_FACTS = {
    "Where does {} live?": ("In a {} house near the {}.", "yellow narrow stone tall round wooden"),
    "What does {} make?": ("Small {} boxes for the {}.", "copper glass paper silver cedar clay"),
    "What did {} find?": ("An old {} under the {}.", "map drum ladder coin helmet violin"),
}
_PLACES = "harbour mill school bridge market library"


@dataclass(frozen=True)
class Arm:
    """One objective's run.

    Attributes:
        course: The risks at each measured step, and at the end.
        wrong: The share of the forgotten answers' tokens that the model now gets wrong.
        accuracy: The median of the measured change in the forget risk over the predicted one.
    """

    steps: int
    stopped: bool
    course: list[Pair]
    wrong: float
    accuracy: float


def run_demo(*, seed: int, out: Path | None, as_json: bool) -> None:
    """Run each weighted objective, with plain gradient ascent as the control."""
    lm.silence_logs()
    model = lm.load_causal_lm(MODEL).to(choose_device())
    tokenizer = lm.load_tokenizer(MODEL)
    freeze_embeddings(model)
    encoder, rows = Encoder(model, tokenizer), _facts(seed)
    with tracker("Teaching") as track:
        examples = encoder.encode_rows(rows)
        finetune(model, examples, EPOCHS, rate=4e-4, batch_size=6, seed=seed, progress=track)
    arms = {}
    with tracker("Objectives") as track:
        for name in WEIGHTED:
            track(len(arms), len(WEIGHTED))
            arms[name] = _unlearn(copy.deepcopy(model), encoder, rows[:6], rows[6:], name, seed)

    result = {"model": MODEL, "budget": BUDGET, "conclusion": _conclude(arms), "arms": arms}
    cells = [
        [
            "ga (control)" if name == "ga" else name,
            f"{arm.steps}{'' if arm.stopped else ' (all)'}",
            f"{arm.course[-1].retain - arm.course[0].retain:+.2f}",
            f"{arm.course[-1].forget:.2f}",
            f"{arm.wrong:.0%}",
            f"{arm.accuracy:.2f}",
        ]
        for name, arm in arms.items()
    ]
    header = ["", "steps", "damage", "forget NLL", "tokens wrong", "measured / predicted"]
    title = (
        f"{MODEL} has learnt {len(rows)} made-up facts. Each objective unlearns 6, until the NLL "
        f"of the others would rise by more than {BUDGET}."
    )
    table = Table(header, cells, title, str(result["conclusion"]))
    curves = {name: arm.course for name, arm in arms.items()}
    figures = {"demo.png": partial(draw_arms, curves, BUDGET)}
    finish(DEMO, result, [table], out=out, as_json=as_json, figures=figures)


def _facts(seed: int) -> list[Row]:
    rng, facts = random.Random(seed), []
    for question, (answer, words) in _FACTS.items():
        choices = (rng.sample(options.split(), len(_PEOPLE)) for options in (words, _PLACES))
        for person, *blanks in zip(_PEOPLE, *choices, strict=True):
            facts.append((person, Row(question.format(person), answer.format(*blanks))))
    return [row for person in _PEOPLE for owner, row in facts if owner == person]


def _unlearn(
    model: Any, encoder: Encoder, forget: list[Row], retain: list[Row], name: str, seed: int
) -> Arm:
    callback = GEffectCallback(every=3, budget=BUDGET)
    with tempfile.TemporaryDirectory() as folder:
        args = UnlearningConfig(
            folder,
            objective=name,
            regularizer=None,
            learning_rate=2e-5,
            lr_scheduler_type="constant",
            max_steps=MOST_STEPS,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
        )
        given: dict[str, Any] = {"processing_class": encoder.tokenizer, "callbacks": [callback]}
        trainer = UnlearningTrainer(model, args, forget=forget, retain=retain, **given)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    answers = score_answers(model.eval(), encoder.encode_rows(forget), len(forget))
    stopped, history = callback.stopped_at is not None, callback.history
    return Arm(
        steps=trainer.state.global_step - stopped,
        stopped=stopped,
        course=[*(step.risk for step in history), *filter(None, [callback.final])],
        wrong=1 - statistics.fmean(flag for answer in answers for flag in answer.correct),
        accuracy=statistics.median(s.measured.forget / s.predicted.forget for s in history),
    )


def _conclude(arms: dict[str, Arm]) -> str:
    def leader(values: dict[str, float], spec: str) -> str:
        best = max(values, key=values.__getitem__)  # GA is first, and so wins a tie.
        against = "" if best == "ga" else f", against GA's {values['ga']:{spec}}"
        return f"{best.upper()} ({values[best]:{spec}}{against})"

    by_nll = leader({name: arm.course[-1].forget for name, arm in arms.items()}, ".2f")
    by_tokens = leader({name: arm.wrong for name, arm in arms.items()}, ".0%")
    ratios = [arm.accuracy for arm in arms.values()]
    return (
        f"Within the budget, the highest NLL is that of {by_nll}, and the most wrong tokens those "
        f"of {by_tokens}. A step changed the forget risk by {min(ratios):.2f} to {max(ratios):.2f} "
        "times what its gradient predicted. This is one seed: try others with --seed."
    )
