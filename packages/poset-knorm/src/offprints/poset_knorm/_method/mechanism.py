"""The K-norm mechanism of a poset, and what it releases."""

import logging
import math
import secrets
from collections.abc import Hashable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_int, check_limit, check_positive

from .._math.ball import depths
from .._math.baselines import cube_error, laplace_error
from .._math.order import Repair
from .._math.rounding import rounded_noise
from .limits import LAST_HEADER_LINE, MOST_COORDINATES, MOST_DRAWS, MOST_RECORDS
from .plan import NoiseForecast, Plan, split_error
from .poset import Pair, Poset
from .sampler import ExactSampler, SamplerName, exact_sampler, simulated_noise
from .tally import Tally

logger = logging.getLogger(__name__)

Neighbours = Literal["add_remove", "replace"]
_NORMS = {"add_remove": 1, "replace": 2}  # Of the change that one record makes.
_LARGEST_SCALE = 10**9


@public
@dataclass(frozen=True)
class Release:
    """Noisy counts. All of it may be published, and using it costs no more privacy.

    Attributes:
        counts: For each element. They are unbiased, so one may be negative or out of order.
        total: The noisy number of records, which costs no ε of its own.
        epsilon: What this release spent.
        neighbours: What that ε hides: a person's presence, or the content of their records.
        max_records: The rows that make one person.
    """

    counts: dict[Hashable, int]
    total: int
    epsilon: float
    neighbours: Neighbours
    max_records: int
    _mechanism: "Mechanism" = field(repr=False, compare=False)

    def intervals(self, level: float = 0.95) -> dict[Hashable, tuple[int, int]]:
        """For each element, the ends of a range that holds its true count with this chance."""
        margins = self._mechanism._margins(level)
        return {
            element: (max(count - margin, 0), max(count + margin, 0))
            for (element, count), margin in zip(self.counts.items(), margins, strict=False)
        }

    def consistent(self) -> dict[Hashable, int]:
        """The nearest counts that are not negative, and never above one that they imply."""
        from .._math.isotonic import nearest_consistent  # SciPy is slow to import.

        values = np.array(list(self.counts.values()))
        nearest = nearest_consistent(values, self._mechanism.poset._order.covers)
        return dict(zip(self.counts, nearest.tolist(), strict=True))


@public
@dataclass(frozen=True, eq=False)
class Mechanism:
    r"""Pure ε-differential privacy for the counts of a poset's elements.

    The noise $z$ has the density $\propto \exp(-\varepsilon \|z\|_K / \Delta)$. The sensitivity
    $\Delta$ is `max_records`, or twice that for "replace".

    Args:
        poset: The public structure of the answers.
        epsilon: What each release spends.
        neighbours: "add_remove" hides whether a person is in the data. "replace" hides what their
            records say, and has twice the noise.
        max_records: The rows that are kept of each person.
        repair: For a record with u but not the v that it implies: "close" says yes to v, and
            "clear" says no to u.
        sampler: "auto" counts if it can, and else rejects. As a last resort it drops relations,
            with a warning. "counting" and "rejection" raise instead.

    Attributes:
        method: The exact sampler: "series-parallel", "state counting" or "rejection".
        dropped: The implications that the noise makes no use of. They cost accuracy, not privacy.
    """

    poset: Poset
    _: KW_ONLY
    epsilon: float
    neighbours: Neighbours = "add_remove"
    max_records: int = 1
    repair: Repair = "close"
    sampler: InitVar[SamplerName] = "auto"
    method: str = field(init=False)
    dropped: tuple[Pair, ...] = field(init=False, repr=False)
    _sampler: ExactSampler = field(init=False, repr=False)
    _forecast: NoiseForecast = field(init=False, repr=False)
    _spent_epsilons: list[Fraction] = field(init=False, repr=False, default_factory=list)

    def __post_init__(self, sampler: SamplerName) -> None:
        self._check()
        exact, names = exact_sampler(self.poset._order, sampler), self.poset.elements
        lost = [(u, v) for u, v in self.poset._order.covers if not exact.order.below[v] >> u & 1]
        dropped = tuple((names[u], names[v]) for u, v in sorted(lost))
        vars(self).update(
            method=exact.name, dropped=dropped, _sampler=exact, _forecast=NoiseForecast(exact)
        )
        if dropped:
            logger.warning(
                "No exact sampler is quick on this poset, so the noise ignores %d of its "
                "implications, such as that %r implies %r. Privacy holds, and the error is larger.",
                len(dropped),
                *dropped[0],
            )

    @property
    def spent(self) -> float:
        """The ε of all releases by this object so far."""
        return _rounded_up(sum(self._spent_epsilons, Fraction()))

    def privacy_map(self, people: int) -> float:
        """The ε of one release, between data sets that differ in this many people, rounded up."""
        return _rounded_up(check_int("people", people, least=0) * self._exact_epsilon)

    def plan(self, level: float = 0.95) -> Plan:
        """The error to expect, beside that of other mechanisms with the same guarantee."""
        *margins, total_margin = self._margins(level)
        norm, count = _NORMS[self.neighbours], len(self.poset)
        error, uncertainty = self._forecast.squared_error()
        errors = {
            "poset": norm**2 * error,
            "split": split_error(self._sampler, norm),
            "linf": cube_error(count),
            "laplace": laplace_error(count),
        }
        factor = float(self._scale / norm) ** 2
        return Plan(
            level,
            dict(zip(self.poset.elements, margins, strict=True)),
            total_margin,
            {name: factor * value for name, value in errors.items() if value is not None},
            factor * norm**2 * uncertainty,
        )

    def release(
        self,
        records: Any,
        *,
        person: Any = None,
        decimal: Literal[".", ","] | None = None,
        header_line: int = 1,
        strict: bool = False,
    ) -> Release:
        """Count the records and add noise from the system's secure source. This spends ε.

        Args:
            records: A DataFrame, the path of a CSV file, a mapping of columns, an array, or an
                iterable of DataFrames or of rows. A row is a mapping, a set of the yes-or-no
                columns that are yes, or a list of cells. What cannot be read counts as no. A file
                that is not UTF-8, or UTF-16 with a byte order mark, is refused.
            person: The column that says whose each row is, or the ids themselves. A person's first
                `max_records` rows are kept. Without it, ε protects any `max_records` rows.
            decimal: The decimal mark of numbers such as 1.234 and 1,234. Without it a point is
                decimal, and so is a comma in a file that has another separator.
            header_line: Where a file's header is, if a title stands above it.
            strict: Raise at a row that would be repaired or left out. **That error is not
                private**, and neither is its absence.
        """
        if decimal not in (".", ",", None):
            raise InputError(f"decimal is {decimal!r}. Give '.' or ','.")
        if person is None and self.max_records > 1:
            logger.warning(
                "No person column is given, so ε protects any %d rows, and nothing checks that a "
                "person has no more.",
                self.max_records,
            )
        line = check_int("header_line", header_line, least=1)
        check_limit("header_line", line, LAST_HEADER_LINE)
        tally = Tally(self.poset, self.repair, self.max_records, decimal, strict, line)
        truth = tally.count(records, person)
        rng = secrets.SystemRandom()
        depth = depths(self._sampler.order, [self._sampler.draw(rng)])
        noise = rounded_noise(depth, self._scale, rng)
        *counts, total = (count + offset for count, offset in zip(truth, noise, strict=True))
        self._spent_epsilons.append(self._exact_epsilon)
        return Release(
            dict(zip(self.poset.elements, counts, strict=True)),
            total,
            self.privacy_map(1),
            self.neighbours,
            int(self.max_records),
            self,
        )

    def simulate_noise(self, size: int, *, seed: int) -> NDArray:
        """Unrounded noise, shape `(size, n)`, in the order of the elements.

        It is for studying the error. Seeded floating-point noise protects no one.
        """
        size, seed = check_int("size", size, least=0), check_int("seed", seed, least=0)
        check_limit("size", size, MOST_DRAWS)
        check_limit("size times the number of elements", size * len(self.poset), MOST_COORDINATES)
        return float(self._scale) * simulated_noise(self._sampler, size, seed)

    @property
    def _exact_epsilon(self) -> Fraction:
        return Fraction(self.epsilon if isinstance(self.epsilon, Fraction) else float(self.epsilon))

    @property
    def _scale(self) -> Fraction:
        return _NORMS[self.neighbours] * int(self.max_records) / self._exact_epsilon

    def _margins(self, level: float) -> list[int]:
        return self._forecast.margins(level, float(self._scale))

    def _check(self) -> None:
        if not isinstance(self.poset, Poset):
            raise InputError(f"poset is a {type(self.poset).__name__}. Give a Poset.")
        check_positive(
            epsilon=float(self.epsilon) if isinstance(self.epsilon, Decimal) else self.epsilon
        )
        check_choice("neighbours", self.neighbours, Neighbours)
        check_choice("repair", self.repair, Repair)
        check_limit("max_records", check_int("max_records", self.max_records), MOST_RECORDS)
        if self._scale > _LARGEST_SCALE:
            raise InputError(
                f"`epsilon` is {self.epsilon!r}, so the noise would be in the billions. Give more."
            )


def _rounded_up(value: Fraction) -> float:
    nearest = float(value)
    return nearest if nearest >= value else math.nextafter(nearest, math.inf)
