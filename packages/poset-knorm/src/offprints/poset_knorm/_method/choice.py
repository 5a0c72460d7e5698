"""The valid mechanisms, and the one with the least error. No record is ever passed in here."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property

from .._math.baselines import cube_error, laplace_error
from .._math.domain import Domain
from .._math.order import members_of
from .forecast import Ball
from .noise import BallNoise, CubeNoise, Histogram, HistogramNoise, Noise, SplitNoise
from .sampler import SamplerName

_SPARE_CELLS = 1000  # A histogram may have these, and two for each element.
_WIDE = Fraction(1000)  # From about this scale on, every error grows as the scale's square.


class Candidates:
    """The mechanisms that give one guarantee on one domain.

    Args:
        domain: The valid records.
        replaces: Whether a neighbour takes one record away and adds another.
        grouped: Whether those two may be in different groups.
        sampler: For the ball of the whole poset.

    Each method's `unit` is the number of a person's records over ε.
    """

    def __init__(
        self, domain: Domain, *, replaces: bool, grouped: bool, sampler: SamplerName = "auto"
    ) -> None:
        self.domain, self.ball = domain, Ball(domain.order, sampler)
        self._replaces, self._grouped = replaces, grouped
        # What one record's change measures. In the ball and in a histogram, each record has norm 1.
        # In the cube, so has the difference of two, if they are in the same group.
        self._norm = 2 if replaces else 1
        self._cube_norm = 2 if replaces and grouped else 1
        self._parts: dict[Domain, Candidates] = {}

    def poset(self, unit: Fraction) -> Noise:
        """The paper's mechanism."""
        return BallNoise(self.ball, self._norm * unit)

    def best(self, unit: Fraction) -> tuple[str, Noise]:
        """The name and noise of the mechanism with the least squared error."""
        options = self._undivided(unit)
        if self._split_may_win() and (split := self._split(unit)):
            options["split"] = split
        return _least(options)

    def squared_errors(self, unit: Fraction) -> dict[str, float]:
        """That of each mechanism. Laplace noise, and the cube where it cannot win, lack a total."""
        options = {"poset": self.poset(unit)} | self._undivided(unit)
        if split := self._split(unit):
            options["split"] = split
        errors = {name: _error(noise) for name, noise in options.items()}
        square = float(self._cube_norm * unit) ** 2
        errors.setdefault("linf", square * cube_error(len(self.domain)))
        return errors | {"laplace": square * laplace_error(len(self.domain))}

    @cached_property
    def _histogram(self) -> Histogram | None:
        records = self.domain.records(most=_SPARE_CELLS + 2 * len(self.domain))
        return None if records is None else Histogram(records, len(self.domain))

    def _undivided(self, unit: Fraction) -> dict[str, Noise]:
        options: dict[str, Noise] = {}
        if self._histogram is not None:  # It comes first, to win a tie: its noise is not rounded.
            options["histogram"] = HistogramNoise(self._histogram, self._norm * unit)
        options["poset"] = self.poset(unit)
        if self._cube_norm < self._norm:  # Otherwise the ball lies inside the cube.
            options["linf"] = CubeNoise(len(self.domain), self._cube_norm * unit)
        return options

    @cached_property
    def _divisions(self) -> list[list[tuple[list[int], "Candidates"]]]:
        """Into the unrelated parts; and into each single-label taxonomy, and all the rest."""
        labels = [rule.group for rule in self.domain.single_labels]
        rest = self.domain.order.everything - sum(labels)
        divisions = {tuple(sorted(filter(None, d))) for d in (self.domain.parts(), [*labels, rest])}
        return [list(map(self._part, groups)) for groups in sorted(divisions) if len(groups) > 1]

    def _part(self, group: int) -> tuple[list[int], "Candidates"]:
        domain = self.domain.restricted(group)
        part = Candidates(domain, replaces=self._replaces, grouped=self._grouped)
        return list(members_of(group)), self._parts.setdefault(domain, part)

    def _split_may_win(self) -> bool:
        """One ball beats a split into smaller balls, so their samplers need not be built."""
        if self.domain.single_labels or self._cube_norm < self._norm:
            return True
        return all(part._histogram for division in self._divisions for _, part in division)

    def _split(self, unit: Fraction) -> Noise | None:
        splits = {str(at): _shared_out(parts, unit) for at, parts in enumerate(self._divisions)}
        return _least(splits)[1] if splits else None


def _shared_out(parts: list[tuple[list[int], Candidates]], unit: Fraction) -> SplitNoise:
    """Give each part its best share of ε, and its best noise for that share."""
    # The least of Σ error / share² has shares in proportion to the errors' cube roots. As whole
    # weights, they add up to exactly 1.
    weights = {
        part: max(1, round(_error(_least(part._undivided(_WIDE))[1], rough=True) ** (1 / 3)))
        for part in {part for _, part in parts}
    }
    whole = sum(weights[part] for _, part in parts)
    noises = {part: _least(part._undivided(unit * whole / w))[1] for part, w in weights.items()}
    by_total = sorted(parts, key=lambda pair: noises[pair[1]].mean_squares(rough=True)[0][-1])
    return SplitNoise([(elements, noises[part]) for elements, part in by_total])


def _least(options: Mapping[str, Noise]) -> tuple[str, Noise]:
    """The option with the least error, with no more simulation than it takes to tell."""
    others = [_rough_range(n)[1] for n in options.values() if not isinstance(n, BallNoise)]
    ceiling = min(others, default=float("inf"))
    left = {
        name: noise
        for name, noise in options.items()
        if not isinstance(noise, BallNoise) or noise.ball.least_error * noise.scale**2 <= ceiling
    }
    if len(left) > 1:
        ranges = {name: _rough_range(noise) for name, noise in left.items()}
        ceiling = min(high for _, high in ranges.values())
        left = {name: noise for name, noise in left.items() if ranges[name][0] <= ceiling}
    name = min(left, key=lambda name: _error(left[name])) if len(left) > 1 else next(iter(left))
    return name, left[name]


def _rough_range(noise: Noise) -> tuple[float, float]:
    squares, standard_error = noise.mean_squares(rough=True)
    return squares[:-1].sum() - 5 * standard_error, squares[:-1].sum() + 5 * standard_error


def _error(noise: Noise, *, rough: bool = False) -> float:
    return float(noise.mean_squares(rough=rough)[0][:-1].sum())
