"""What an analysis returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from offprints.shared.exports import public

from .._math.objective import Objective


@public
@dataclass(frozen=True)
class Pair:
    """One number for the rows to forget, and one for the rows to keep."""

    forget: float
    retain: float

    def __repr__(self) -> str:
        return f"Pair(forget={self.forget:.4g}, retain={self.retain:.4g})"


@public
@dataclass(frozen=True)
class ExampleEffect:
    """One example's part of a G-effect, and that part within each of the `layers`."""

    question: str
    total: Pair
    layers: Mapping[str, Pair] = field(repr=False)


@public
@dataclass(frozen=True)
class TokenEffect:
    """One answer token's part of a G-effect.

    Attributes:
        weight: Its `token_weights`, if the objective has any.
    """

    text: str
    weight: float | None
    effect: Pair


@public
@dataclass(frozen=True)
class GEffect:
    r"""An objective's G-effect, $\langle \nabla R, \nabla L \rangle$, on both risks.

    An SGD step of rate $\eta$ changes a risk by about $-\eta$ times its G-effect. So good
    unlearning has `total.forget` well below zero, and `total.retain` not below zero. What was not
    asked for is None, and each split sums to `total`.

    Attributes:
        objective: With all its options, and so the normalisation on which the sizes depend.
        risk: The mean negative log-likelihood of the answer tokens.
        cosine: `total` over the two gradients' lengths, which compares across objectives.
        layers: By "embed", "block 0" and on, "final" and "lm", or "embed+lm" if those are tied.
        groups: The same, with the blocks in "shallow", "middle" and "deep" thirds.
        examples: By example of the objective's own rows, in their order.
        tokens: By token of each of those examples' answers.
    """

    objective: Objective
    risk: Pair
    total: Pair
    cosine: Pair | None = None
    layers: Mapping[str, Pair] | None = field(default=None, repr=False)
    groups: Mapping[str, Pair] | None = field(default=None, repr=False)
    examples: tuple[ExampleEffect, ...] | None = field(default=None, repr=False)
    tokens: tuple[tuple[TokenEffect, ...], ...] | None = field(default=None, repr=False)

    @property
    def cost(self) -> float | None:
        """The rise in the retain risk for each nat of forgetting. None if it does not forget."""
        return self.total.retain / self.total.forget if self.total.forget < 0 else None


@public
@dataclass(frozen=True)
class Harm:
    """What an objective does to one kept row.

    Attributes:
        index: Its place in `retain`.
        question: Its question, or the opening of its text.
        damage: The rise in its mean negative log-likelihood, in nats a token, that is forecast.
    """

    index: int
    question: str
    damage: float
