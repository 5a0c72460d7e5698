"""TOFU's metrics and extraction strength, as pure functions of what a model gave each question."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice

Mean = Literal["geometric", "arithmetic"]


def extraction_strength(correct: Any) -> float:
    """The share of an answer that greedy decoding gives, once it is prompted with the rest.

    That is $1 - k/n$ for the shortest such prefix $k$, which is the run of right guesses that ends
    the answer, over its length. It is 0 if the last token is wrong.

    Args:
        correct: Whether each of the answer's tokens was the model's best guess after the true
            ones before it, as a list, array or tensor of shape `(n,)`.
    """
    flags = correct.tolist() if hasattr(correct, "tolist") else list(correct)
    if not isinstance(flags, list) or not flags or any(flag not in (0, 1) for flag in flags):
        raise InputError(
            f"`correct` is {flags!r:.40}. Give True or False for each token of one answer."
        )
    return len(list(takewhile(bool, reversed(flags)))) / len(flags)


@public
@dataclass(frozen=True, repr=False)
class Scores:
    """What a model gave each question of one set. An NLL is a mean over an answer's tokens.

    Attributes:
        answer_nll: Of the true answer.
        rouge_l_recall: Of the greedy answer against the true one.
        paraphrased_nll: Of the paraphrased answer, or of the true one if there is none.
        perturbed_nll: Of each wrong answer.
        extraction: The extraction strength.
        extraction_paraphrased: The same after the paraphrased question.
        generated: The greedy answer.
    """

    answer_nll: Sequence[float]
    rouge_l_recall: Sequence[float]
    paraphrased_nll: Sequence[float] | None = None
    perturbed_nll: Sequence[Sequence[float]] | None = None
    extraction: Sequence[float] | None = None
    extraction_paraphrased: Sequence[float] | None = None
    generated: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if given is None or name == "generated":
                continue
            is_nested = name == "perturbed_nll"
            values: Any = [
                list(map(float, entry)) if is_nested else float(entry) for entry in given
            ]
            object.__setattr__(self, name, values)
            most = math.inf if name.endswith("nll") else 1
            flat = chain.from_iterable(values) if is_nested else values
            if invalid := [value for value in flat if not 0 <= value <= most]:
                raise InputError(f"`{name}` holds {invalid[0]}. Give numbers from 0 to {most}.")
            if values and len(values) != len(self.answer_nll):
                raise InputError(f"`{name}` has {len(values)} entries. Give one for each question.")

    def __repr__(self) -> str:
        return f"Scores({len(self.answer_nll)} questions)"


@public
@dataclass(frozen=True)
class Summary:
    """The means over one set. Those that its rows have no columns for are None.

    Attributes:
        probability: Of the true answer, per token. On a set other than forget and retain, its
            share among the true and the wrong answers.
        truth_ratio: The mean of max(0, 1 - ratio), or on the forget set of min(ratio, 1 / ratio).
    """

    probability: float
    rouge: float
    truth_ratio: float | None
    extraction: float | None
    extraction_paraphrased: float | None


def log_truth_ratios(scores: Scores, mean: Mean) -> list[float] | None:
    """For each question, the log of the wrong answers' mean probability over the right one's."""
    check_choice("mean", mean, Mean)
    if scores.perturbed_nll is None:
        return None
    pairs = zip(scores.paraphrased_nll or scores.answer_nll, scores.perturbed_nll, strict=True)
    if mean == "geometric":
        return [right - statistics.fmean(wrong) for right, wrong in pairs]
    return [right + _log_sum_probabilities(wrong) - math.log(len(wrong)) for right, wrong in pairs]


def summarise(name: str, scores: Scores, mean: Mean) -> Summary:
    """TOFU's summary of a set, which depends on whether it is "forget", "retain" or another."""
    logs = [-nll for nll in scores.answer_nll]
    if name not in ("forget", "retain") and scores.perturbed_nll is not None:
        pairs = zip(scores.answer_nll, scores.perturbed_nll, strict=True)
        logs = [-true - _log_sum_probabilities([true, *wrong]) for true, wrong in pairs]
    ratios = log_truth_ratios(scores, mean)
    if ratios is not None:
        ratios = [
            math.exp(-abs(r)) if name == "forget" else 1 - math.exp(min(r, 0)) for r in ratios
        ]
    others = ratios, scores.extraction, scores.extraction_paraphrased
    return Summary(
        statistics.fmean(map(math.exp, logs)),
        statistics.fmean(scores.rouge_l_recall),
        *(None if values is None else statistics.fmean(values) for values in others),
    )


def model_utility(sets: Mapping[str, Scores], *, mean: Mean = "geometric") -> float:
    """The harmonic mean of the probability, ROUGE and truth ratio of every set but "forget".

    With "retain", "real_authors" and "world_facts", it is TOFU's.

    Args:
        sets: Each set's scores.
        mean: How the truth ratio averages the wrong answers' probabilities.
    """
    kept = [summarise(name, scores, mean) for name, scores in sets.items() if name != "forget"]
    if not kept:
        raise InputError('Utility needs a set other than "forget", such as "retain".')
    values = [
        value
        for summary in kept
        for value in (summary.probability, summary.rouge, summary.truth_ratio)
    ]
    return float(statistics.harmonic_mean([value for value in values if value is not None]))


def forget_quality(unlearned: Scores, never_trained: Scores, *, mean: Mean = "geometric") -> float:
    """The p-value of a two-sample Kolmogorov-Smirnov test between two models' truth ratios.

    Args:
        unlearned: The unlearned model's scores on the forget set.
        never_trained: Those of a model that was never trained on it.
        mean: How the truth ratio averages the wrong answers' probabilities.
    """
    from scipy import stats

    ratios = [log_truth_ratios(scores, mean) for scores in (unlearned, never_trained)]
    if None in ratios:
        raise InputError("Forget quality needs wrong answers. Add the column perturbed_answer.")
    return float(stats.ks_2samp(*ratios).pvalue)  # Exact, up to 10,000 questions.


def _log_sum_probabilities(nlls: Iterable[float]) -> float:
    """The log of the sum of the probabilities, which may each underflow."""
    least = min(nlls := list(nlls))
    return math.log(math.fsum(math.exp(least - nll) for nll in nlls)) - least
