"""Calibration by weight mixing: as much unlearning as the kept answers can bear."""

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from ._answers import teacher_force
from ._reading import studying
from ._rows import Rows, read_rows
from ._tokens import Encoder


@public
@dataclass(frozen=True)
class Calibration:
    """The strongest mix that was found.

    Attributes:
        share: Of the way from the original weights (0) to the unlearned ones (1).
        extraction: The kept rows' mean extraction strength there.
        original_extraction: The same at the original weights.
    """

    share: float
    extraction: float
    original_extraction: float


def calibrate(
    model: Any,
    original: Any,
    tokenizer: Any,
    retain: Rows,
    *,
    keep: float = 0.95,
    halvings: int = 8,
    template: str = "auto",
    batch_size: int = 8,
) -> Calibration:
    """Bisect for the strongest mix of two models that keeps enough of the kept answers.

    Neither model is changed: `mix_weights` applies the result. Models that are calibrated alike
    have done equal harm, so what each has forgotten can be compared.

    Args:
        model: The unlearned model. Merge any adapter first.
        original: The model that it started from.
        tokenizer: Their tokenizer.
        retain: A file, or rows with a `question` and an `answer`.
        keep: The share of the original's extraction strength on them that must be left.
        halvings: The result is within 2 to the minus this of a mix that keeps too little.
        template: How a question is put, as in `g_effect`.
        batch_size: Rows in a pass.
    """
    if not 0 < keep <= 1 or halvings < 1:
        raise InputError(
            f"`keep` is {keep} and `halvings` {halvings}. Give a share in (0, 1], and 1 or more."
        )
    examples = Encoder(model, tokenizer, template).encode_rows(read_rows(retain, "retain"))
    pairs = _differing(model, original)

    def extraction_at(share: float) -> float:
        weights = {name: _mix(*pair, share) for name, pair in pairs.items()}
        with studying(model):
            answers = teacher_force(model, examples, batch_size, weights)
        return statistics.fmean(answer.extraction for answer in answers)

    if (whole := extraction_at(0.0)) == 0:
        raise InputError(
            "The original model ends none of the kept answers rightly, so any mix would do. Use "
            "rows that it knows, in the template that it was tuned on."
        )
    if (found := extraction_at(1.0)) >= keep * whole:
        return Calibration(1.0, found, whole)
    best, too_much = Calibration(0.0, whole, whole), 1.0
    for _ in range(halvings):
        share = (best.share + too_much) / 2
        if (found := extraction_at(share)) >= keep * whole:
            best = Calibration(share, found, whole)
        else:
            too_much = share
    return best


def mix_weights(model: Any, original: Any, share: float) -> None:
    """Move the model's weights, in place, to `share` of the way from the original's to its own."""
    if not 0 <= share <= 1:
        raise InputError(f"`share` is {share}. Give a number from 0 to 1.")
    with torch.no_grad():
        for now, then in _differing(model, original).values():
            now.copy_(_mix(now, then, share))


def _mix(now: Tensor, then: Tensor, share: float) -> Tensor:
    return torch.lerp(then.detach().to(now), now.detach(), share)


def _differing(model: Any, original: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """The weights that unlearning has changed, as they are and as they were."""
    if hasattr(model, "peft_type") or any("lora_" in name for name, _ in model.named_parameters()):
        raise InputError("An adapter's factors do not mix linearly. Call `merge_and_unload` first.")
    now, then = dict(model.named_parameters()), dict(original.named_parameters())
    for name in sorted(now.keys() | then.keys()):
        if name not in now or name not in then or now[name].shape != then[name].shape:
            raise InputError(
                f"The two models differ in {name}. Give the model that unlearning started from."
            )
    pairs = {name: (weight, then[name]) for name, weight in now.items()}
    return {name: pair for name, pair in pairs.items() if not pair[0].equal(pair[1].to(pair[0]))}
