"""Bind an objective to its reference model, so that it can be computed from a batch's outputs.

The formulas themselves are in `_math/losses.py`.
"""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode

from .._math.losses import (
    distance_terms,
    kl_terms,
    npo_terms,
    rmu_direction,
    simnpo_terms,
    token_weights,
)
from .._math.objective import REFUSALS, WEIGHTED, Objective
from .encoding import Encoder, Example, batches
from .offload import by_block
from .rows import Row
from .teacher_forcing import BatchOutput, Weights, run_batch, stable_attention


@dataclass
class Reference:
    """The original model: `model`, with any `weights` in place of its own.

    Attributes:
        cache: The log-probabilities of the answers that it has seen.
        is_shared: Whether `model` is the one under study.
        is_offloaded: Whether `weights` are in the host's memory.
    """

    model: Any
    weights: Weights | None = None
    cache: dict[Example, Tensor] = field(default_factory=dict)
    is_shared: bool = False
    is_offloaded: bool = False

    @classmethod
    def beside(cls, model: Any, original: Any) -> Self:
        """`original` as the reference of `model`, or `model` itself if `original` is None."""
        if original is None:
            return cls(model, is_shared=True)
        for size in ("vocab_size", "hidden_size", "num_hidden_layers"):
            ours, theirs = (getattr(m.config.get_text_config(), size) for m in (model, original))
            if ours != theirs:
                raise InputError(
                    f"The reference has {size} {theirs}, and the model {ours}. Give the model "
                    "that unlearning started from."
                )
        return cls(original)

    def run(self, examples: Sequence[Example], layers: Sequence[int] = ()) -> BatchOutput:
        """The reference's outputs on one batch, without gradients or dropout."""
        model, kept = self.model, self.weights
        at_hand = by_block(model, kept) if kept and self.is_offloaded else nullcontext(kept)
        with torch.no_grad(), eval_mode(model), stable_attention(model), at_hand as weights:
            return run_batch(model, examples, layers=layers, weights=weights)

    def logps(self, examples: Sequence[Example], batch_size: int) -> list[Tensor]:
        """Each answer's log-probabilities, which are computed only once."""
        for _, batch in batches([e for e in examples if e not in self.cache], batch_size):
            batch_output = self.run(batch)
            self.cache.update(zip(batch, batch_output.split(batch_output.logps.cpu()), strict=True))
        return [self.cache[example] for example in examples]


@dataclass(frozen=True)
class BoundLoss:
    """An objective with its reference model. Its value is the sum of `terms` over `count`.

    Attributes:
        direction: RMU's $u$.
    """

    objective: Objective
    reference: Reference
    direction: Tensor | None = None

    @classmethod
    def of(cls, objective: Objective, model: Any, reference: Reference, seed: int) -> Self:
        """Fill in what depends on the model: the default layer, and RMU's random direction."""
        if objective.name not in ("rmu", "rr"):
            return cls(objective, reference)
        config = model.config.get_text_config()
        depth = config.num_hidden_layers
        layer = max(2 * depth // 3, 1) if objective.layer is None else objective.layer
        if layer > depth:
            raise InputError(f"`layer` is {layer}. The model has the hidden states 0 to {depth}.")
        direction = None
        if objective.name == "rmu":
            direction = rmu_direction(config.hidden_size, unit=bool(objective.unit), seed=seed)
        return cls(replace(objective, layer=layer), reference, direction)

    @property
    def layers(self) -> list[int]:
        """The layers whose hidden states `terms` needs."""
        return [] if self.objective.layer is None else [self.objective.layer]

    def count(self, examples: Sequence[Example]) -> int:
        """What these examples add to the normaliser $Z$."""
        by_example = self.objective.normalise == "examples"
        return len(examples) if by_example else sum(len(example.answer) for example in examples)

    def terms(self, batch_output: BatchOutput) -> Tensor:
        """One term for each answer token, shape `(n,)`."""
        objective: Any = self.objective
        if objective.name == "npo":
            return torch.cat(
                [npo_terms(*pair, objective.beta) for pair in self._pairs(batch_output)]
            )
        if objective.name == "simnpo":
            answers = batch_output.split(batch_output.logps)
            return torch.cat([simnpo_terms(logps, objective.beta) for logps in answers])
        if objective.name in WEIGHTED:
            return self.weights(batch_output) * batch_output.logps
        if objective.name in ("po", "gd"):
            return -batch_output.logps
        if objective.name == "kl" and self.reference.is_shared and self.reference.weights is None:
            return 0 * batch_output.logps  # KL to itself: exactly 0, with no rounding noise.
        if objective.name == "kl":
            original = self.reference.run(batch_output.examples).distribution
            return kl_terms(batch_output.distribution, original.to(batch_output.distribution))
        hidden = batch_output.hidden[objective.layer]
        if self.direction is not None:
            return distance_terms(hidden, objective.scale * self.direction.to(hidden))
        original = self.reference.run(batch_output.examples, self.layers).hidden[objective.layer]
        return distance_terms(hidden, original.to(hidden))

    def weights(self, batch_output: BatchOutput) -> Tensor:
        """Each token's weight under one of the five weighted objectives, shape `(n,)`."""
        name, alpha, beta = self.objective.name, self.objective.alpha, self.objective.beta
        pairs = self._pairs(batch_output)
        return torch.cat([token_weights(name, *pair, alpha=alpha, beta=beta) for pair in pairs])

    def _pairs(self, batch_output: BatchOutput) -> list[tuple[Tensor, Any]]:
        """Each answer's log-probabilities, now and, if they are needed, originally."""
        now = batch_output.split(batch_output.logps)
        if not self.objective.needs_logps:
            return [(logps, None) for logps in now]
        originals = self.reference.logps(batch_output.examples, len(now))
        return [(logps, old.to(logps)) for logps, old in zip(now, originals, strict=True)]


RISK = BoundLoss(
    Objective("gd"), Reference(None)
)  # The mean negative log-likelihood of answer tokens.


def refusal_of(row: Row, objective: Objective, encoder: Encoder, seed: object) -> Example:
    """A row's question, answered with one of PO's sentences."""
    if not row.question:
        raise InputError(
            f"{row.where}: po refuses questions, and this is a text. Use another objective."
        )
    rng = random.Random(repr((seed, row.question)))
    return encoder.encode(row.question, rng.choice(objective.refusals or REFUSALS), row.where)
