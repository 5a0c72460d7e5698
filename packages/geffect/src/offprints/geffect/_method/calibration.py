"""Calibration: mix the original weights back in until enough of the kept answers return."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_float, check_int

from .answers import score_answers
from .encoding import Encoder
from .rows import Rows, read_rows
from .teacher_forcing import analysis_mode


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
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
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
        system: A system message, for the chat template.
        chat_template_kwargs: Its variables.
        batch_size: Rows in a pass.
    """
    check_float("keep", keep, above=0, most=1)
    check_int("halvings", halvings, below=65)
    encoder = Encoder(model, tokenizer, template, system, chat_template_kwargs)
    examples = encoder.encode_rows(read_rows(retain, "retain"))
    pairs = _changed_weights(model, original)

    def extraction_at(share: float) -> float:
        weights = {name: _mix(*pair, share) for name, pair in pairs.items()}
        with analysis_mode(model):
            answers = score_answers(model, examples, batch_size, weights)
        return statistics.fmean(answer.extraction for answer in answers)

    if (baseline := extraction_at(0.0)) == 0:
        raise InputError(
            "The original model ends none of the kept answers rightly, so any mix would do. Use "
            "rows that it knows, in the template that it was tuned on."
        )
    if (found := extraction_at(1.0)) >= keep * baseline:
        return Calibration(1.0, found, baseline)
    best, too_much = Calibration(0.0, baseline, baseline), 1.0
    for _ in range(halvings):
        share = (best.share + too_much) / 2
        if (found := extraction_at(share)) >= keep * baseline:
            best = Calibration(share, found, baseline)
        else:
            too_much = share
    return best


def mix_weights(model: Any, original: Any, share: float) -> None:
    """Move the model's weights, in place, to `share` of the way from the original's to its own."""
    check_float("share", share, least=0, most=1)
    with torch.no_grad():
        for unlearned, initial in _changed_weights(model, original).values():
            unlearned.copy_(_mix(unlearned, initial, share))


def _mix(unlearned: Tensor, initial: Tensor, share: float) -> Tensor:
    if unlearned.dtype.itemsize < 4:
        raise InputError("Half precision would round the mix away. Load both models in float32.")
    return torch.lerp(initial.detach().to(unlearned), unlearned.detach(), share)


def _changed_weights(model: Any, original: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """The weights that unlearning has changed, as they are and as they were."""
    if hasattr(model, "peft_type") or any("lora_" in name for name, _ in model.named_parameters()):
        raise InputError("An adapter's factors do not mix linearly. Call `merge_and_unload` first.")
    unlearned, initial = dict(model.named_parameters()), dict(original.named_parameters())
    for name in sorted(unlearned.keys() | initial.keys()):
        if (
            name not in unlearned
            or name not in initial
            or unlearned[name].shape != initial[name].shape
        ):
            raise InputError(
                f"The two models differ in {name}. Give the model that unlearning started from."
            )
    pairs = {name: (weight, initial[name]) for name, weight in unlearned.items()}
    return {name: pair for name, pair in pairs.items() if not pair[0].equal(pair[1].to(pair[0]))}
