"""An objective, bound to the original model that it compares with."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode

from ._objective import REFUSALS, WEIGHTED, Objective
from ._reading import Reading, Weights, read
from ._rows import Row
from ._tokens import Encoder, Example, batches
from ._weights import distance_terms, kl_terms, npo_terms, rmu_direction, token_weights


@dataclass
class Reference:
    """The original model: `model`, with any `weights` in place of its own.

    Attributes:
        cache: The log-probabilities of the answers that it has seen.
        is_shared: Whether `model` is the one under study.
    """

    model: Any
    weights: Weights | None = None
    cache: dict[Example, Tensor] = field(default_factory=dict)
    is_shared: bool = False

    @classmethod
    def beside(cls, model: Any, original: Any) -> Self:
        """The original of `model`. None says that the model has not changed yet."""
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

    def read(self, examples: Sequence[Example], layers: Sequence[int] = ()) -> Reading:
        """Its reading of one batch."""
        with torch.no_grad(), eval_mode(self.model):
            return read(self.model, examples, layers=layers, weights=self.weights)

    def logps(self, examples: Sequence[Example], batch_size: int) -> list[Tensor]:
        """Each answer's log-probabilities, which are computed only once."""
        for _, batch in batches([e for e in examples if e not in self.cache], batch_size):
            reading = self.read(batch)
            self.cache.update(zip(batch, reading.split(reading.logps.cpu()), strict=True))
        return [self.cache[example] for example in examples]


@dataclass(frozen=True)
class Loss:
    """The sum of `terms`, divided by `count`.

    Attributes:
        direction: RMU's $u$.
    """

    objective: Objective
    reference: Reference
    direction: Tensor | None = None

    @classmethod
    def of(cls, objective: Objective, model: Any, reference: Reference, seed: int) -> Self:
        """Settle what depends on the model: the layer, and RMU's direction."""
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
        """The hidden states that a reading must hold."""
        return [] if self.objective.layer is None else [self.objective.layer]

    def count(self, examples: Sequence[Example]) -> int:
        """What these examples add to the normaliser $Z$."""
        by_example = self.objective.normalise == "examples"
        return len(examples) if by_example else sum(len(example.answer) for example in examples)

    def terms(self, reading: Reading) -> Tensor:
        """One term for each answer token, shape `(n,)`."""
        objective: Any = self.objective
        if objective.name == "npo":
            return torch.cat([npo_terms(*pair, objective.beta) for pair in self._pairs(reading)])
        if objective.name in WEIGHTED:
            return self.weights(reading) * reading.logps
        if objective.name in ("po", "gd"):
            return -reading.logps
        if objective.name == "kl" and self.reference.is_shared and self.reference.weights is None:
            return 0 * reading.logps  # At its minimum, any other gradient would be rounding.
        if objective.name == "kl":
            original = self.reference.read(reading.examples).distribution
            return kl_terms(reading.distribution, original.to(reading.distribution))
        hidden = reading.hidden[objective.layer]
        if self.direction is not None:
            return distance_terms(hidden, objective.scale * self.direction.to(hidden))
        original = self.reference.read(reading.examples, self.layers).hidden[objective.layer]
        return distance_terms(hidden, original.to(hidden))

    def weights(self, reading: Reading) -> Tensor:
        """Each token's weight under one of the five weighted objectives, shape `(n,)`."""
        name, alpha, beta = self.objective.name, self.objective.alpha, self.objective.beta
        pairs = self._pairs(reading)
        return torch.cat([token_weights(name, *pair, alpha=alpha, beta=beta) for pair in pairs])

    def _pairs(self, reading: Reading) -> list[tuple[Tensor, Any]]:
        """Each answer's log-probabilities, now and, if they are needed, originally."""
        now = reading.split(reading.logps)
        if not self.objective.needs_logps:
            return [(logps, None) for logps in now]
        originals = self.reference.logps(reading.examples, len(now))
        return [(logps, old.to(logps)) for logps, old in zip(now, originals, strict=True)]


RISK = Loss(Objective("gd"), Reference(None))  # The mean negative log-likelihood of answer tokens.


def refusal_of(row: Row, objective: Objective, encoder: Encoder, seed: object) -> Example:
    """A row's question, answered with one of PO's sentences."""
    chance = random.Random(repr((seed, row.question)))
    return encoder.encode(row.question, chance.choice(objective.refusals or REFUSALS), row.where)
