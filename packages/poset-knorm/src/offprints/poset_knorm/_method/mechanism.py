"""The mechanism of a poset: its guarantee, its choice of noise, and its releases."""

import logging
import math
import secrets
from collections.abc import Hashable, Iterable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import (
    check_choice,
    check_float,
    check_int,
    check_limit,
    check_positive,
)

from .._adapters.batch import Reading
from .._math.order import Repair
from .choice import Candidates
from .groups import Groups
from .limits import LAST_HEADER_LINE, MOST_COORDINATES, MOST_COUNTS, MOST_DRAWS, MOST_RECORDS
from .noise import Noise
from .poset import Pair, Poset
from .result import LoadedRecords, Neighbours, Plan, Release
from .sampler import SamplerName
from .tally import Tally

logger = logging.getLogger(__name__)

MechanismName = Literal["auto", "poset"]
_LARGEST_SCALE = 10**9


@public
@dataclass(frozen=True, eq=False)
class Mechanism:
    r"""Pure ε-differential privacy for the counts of a poset's elements.

    The paper's noise $z$ has the density $\propto \exp(-\varepsilon \|z\|_K / \Delta)$. The
    sensitivity $\Delta$ is `max_records`, or twice that for "replace".

    Args:
        poset: The public structure of the answers.
        epsilon: What each release spends.
        neighbours: "add_remove" hides whether a person is in the data. "replace" hides what their
            records say, and has up to twice the noise.
        max_records: The records of each person. With 1, their rows are merged into one record.
            With more, their first rows are kept.
        repair: For a record with u but not the v that it implies: "close" says yes to v, and
            "clear" says no to u.
        by: A column that puts each person into one group, for `release_groups`.
        groups: That column's values, unless the poset's file lists them. They must be public.
        mechanism: "auto" is the valid mechanism with the least squared error, which these
            arguments alone decide. "poset" is always the paper's.
        sampler: For the paper's mechanism. "auto" counts if it can, and else rejects. As a last
            resort it drops relations, with a warning. "counting" and "rejection" raise instead,
            and imply `mechanism="poset"`.

    Attributes:
        chosen: The mechanism: "poset", "histogram", "split" or "linf".
        method: Its exact sampler, such as "series-parallel", "state counting" or "rejection".
        dropped: The implications that the sampler gave up. They cost accuracy, not privacy.
    """

    poset: Poset
    _: KW_ONLY
    epsilon: float
    neighbours: Neighbours = "add_remove"
    max_records: int = 1
    repair: Repair = "close"
    by: Hashable = None
    groups: Iterable[Hashable] | None = field(default=None, repr=False)
    mechanism: InitVar[MechanismName] = "auto"
    sampler: InitVar[SamplerName] = "auto"
    chosen: str = field(init=False)
    method: str = field(init=False)
    dropped: tuple[Pair, ...] = field(init=False, repr=False)
    _groups: Groups | None = field(init=False, repr=False)
    _candidates: Candidates = field(init=False, repr=False)
    _noise: Noise = field(init=False, repr=False)
    _known_margins: dict[float, list[int]] = field(init=False, repr=False, default_factory=dict)
    _spent_epsilons: list[Fraction] = field(init=False, repr=False, default_factory=list)

    def __post_init__(self, mechanism: MechanismName, sampler: SamplerName) -> None:
        self._check()
        check_choice("mechanism", mechanism, MechanismName)
        groups, names = self._checked_groups(), self.poset.elements
        candidates = Candidates(
            self.poset._domain,
            replaces=self.neighbours == "replace",
            grouped=groups is not None,
            sampler=sampler,
        )
        if mechanism == sampler == "auto":
            chosen, noise = candidates.best(self._unit)
        else:
            chosen, noise = "poset", candidates.poset(self._unit)
        dropped = tuple((names[u], names[v]) for u, v in sorted(noise.dropped))
        vars(self).update(chosen=chosen, method=noise.method, dropped=dropped)
        vars(self).update(groups=groups.values if groups else None)
        vars(self).update(_groups=groups, _candidates=candidates, _noise=noise)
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
        return Plan(
            level,
            dict(zip(self.poset.elements, margins, strict=True)),
            total_margin,
            self._candidates.squared_errors(self._unit),
            self._candidates.poset(self._unit).mean_squares()[1],
            self.chosen,
        )

    def load(
        self,
        records: Any,
        *,
        person: Any = None,
        decimal: Literal[".", ","] | None = None,
        header_line: int = 1,
        header_rows: int = 1,
        row_names: bool = False,
        multiline: bool = False,
        strict: bool | None = None,
    ) -> LoadedRecords:
        """Read and check the records. This draws no noise and spends no ε.

        **Its errors are for the data holder, and are not private**, unless `strict=False`.

        Args:
            records: A DataFrame, the path of a CSV, gzipped CSV or Parquet file, a mapping of
                columns, an array, or an iterable of DataFrames or of rows. A row is a mapping, a
                set of the yes-or-no columns that are yes, or a list of cells.
            person: The column that says whose each row is, or the ids themselves. Without it, ε
                protects any `max_records` rows.
            decimal: The decimal mark of numbers such as 1.234 and 1,234. It is needed only
                where the other numbers leave that in doubt.
            header_line: Where a file's header is, if a title stands above it.
            header_rows: The header's rows, of which the first has the names. Qualtrics writes 3.
            row_names: Each row of the file starts with a name that the header has no title for.
            multiline: Allow line breaks in the file's quoted cells.
            strict: By default, what cannot be read raises. True also raises at a record that would
                be repaired, or is over `max_records`. False never raises because of a value: an
                unknown word counts as no, and a broken row is left out.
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
        height = check_int("header_rows", header_rows, below=LAST_HEADER_LINE + 1)
        strict = None if strict is None else bool(strict)
        reading = Reading(decimal, line, height, row_names, multiline, strict)
        tally = Tally(self.poset, self.repair, self.max_records, self._groups, reading, person)
        return LoadedRecords(tally.count(records), self._terms)

    def release(self, records: Any, **options: Any) -> Release:
        """Count the records and add noise from the system's secure source. This spends ε.

        Args:
            records: What `load` returned, or anything that it takes.
            **options: For `load`, such as `person` and `strict`.
        """
        if self._groups:
            raise InputError(f"This mechanism has groups by {self.by!r}. Call release_groups.")
        return self._releases(records, options)[0]

    def release_groups(self, records: Any, **options: Any) -> dict[Hashable, Release]:
        """As `release`, for each of the declared groups, even an empty one. This spends ε once."""
        if not self._groups:
            raise InputError("This mechanism has no groups. Give it `by`, or call release.")
        return dict(zip(self._groups.values, self._releases(records, options), strict=True))

    def simulate_noise(self, size: int, *, seed: int) -> NDArray:
        """The chosen mechanism's noise before any rounding, shape `(size, n)`.

        It is for studying the error. Seeded floating-point noise protects no one.
        """
        size, seed = check_int("size", size, least=0), check_int("seed", seed, least=0)
        check_limit("size", size, MOST_DRAWS)
        check_limit("size times the number of elements", size * len(self.poset), MOST_COORDINATES)
        return self._noise.simulate(size, seed)

    def _releases(self, records: Any, options: dict[str, Any]) -> list[Release]:
        if not isinstance(records, LoadedRecords):
            records = self.load(records, **options)
        elif options:
            raise InputError(f"These records are loaded already. Give `{min(options)}` to load.")
        if records._terms != self._terms:
            raise InputError(
                "These records were loaded with another poset, max_records, repair or groups. "
                "Load them with this mechanism."
            )
        self._spent_epsilons.append(self._exact_epsilon)
        rng, releases = secrets.SystemRandom(), []
        terms = self.privacy_map(1), self.neighbours, int(self.max_records)
        for truth in records._counts.tolist():
            *counts, total = (a + b for a, b in zip(truth, self._noise.draw(rng), strict=True))
            named = dict(zip(self.poset.elements, counts, strict=True))
            releases.append(Release(named, total, *terms, self))
        return releases

    @property
    def _terms(self) -> tuple[object, ...]:
        return self.poset, self.max_records, self.repair, self.by, self.groups

    @property
    def _exact_epsilon(self) -> Fraction:
        return Fraction(self.epsilon if isinstance(self.epsilon, Fraction) else float(self.epsilon))

    @property
    def _unit(self) -> Fraction:
        return int(self.max_records) / self._exact_epsilon

    def _margins(self, level: float) -> list[int]:
        if check_float("level", level, least=0.5, most=0.999) not in self._known_margins:
            self._known_margins[level] = self._noise.margins(level)
        return self._known_margins[level]

    def _checked_groups(self) -> Groups | None:
        if self.by is None:
            if self.groups is not None:
                raise InputError("`groups` are the values of a column. Name it with `by`.")
            return None
        if not isinstance(self.by, Hashable):
            raise InputError(f"`by` is {self.by!r:.40}. Give the name of one column.")
        values = self.poset._declared_groups.get(self.by) if self.groups is None else self.groups
        groups = Groups(self.by, values)
        check_limit("groups times elements", len(groups) * len(self.poset), MOST_COUNTS)
        return groups

    def _check(self) -> None:
        if not isinstance(self.poset, Poset):
            raise InputError(f"poset is a {type(self.poset).__name__}. Give a Poset.")
        check_positive(
            epsilon=float(self.epsilon) if isinstance(self.epsilon, Decimal) else self.epsilon
        )
        check_choice("neighbours", self.neighbours, Neighbours)
        check_choice("repair", self.repair, Repair)
        check_limit("max_records", check_int("max_records", self.max_records), MOST_RECORDS)
        if self._unit * (2 if self.neighbours == "replace" else 1) > _LARGEST_SCALE:
            raise InputError(
                f"`epsilon` is {self.epsilon!r}, so the noise would be in the billions. Give more."
            )


def _rounded_up(value: Fraction) -> float:
    nearest = float(value)
    return nearest if nearest >= value else math.nextafter(nearest, math.inf)
