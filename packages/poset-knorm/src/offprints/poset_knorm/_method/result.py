"""What a mechanism returns: a plan, loaded records, and a release."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from offprints.shared.exports import public

from .poset import Poset

Neighbours = Literal["add_remove", "replace"]


class _Mechanism(Protocol):
    @property
    def poset(self) -> Poset: ...

    def _margins(self, level: float) -> list[int]: ...


@public
@dataclass(frozen=True)
class Plan:
    """The error of a release, or of each group's. It follows from public choices alone.

    Attributes:
        level: The chance that a count is within its margin.
        margins: For each element, with the chosen mechanism.
        total_margin: The same for the number of records.
        squared_errors: The mean squared error, summed over the elements, before any rounding: for
            "poset" (the paper's mechanism), "laplace", "linf" (K-norm noise on a cube), "split"
            (the best division of ε among the poset's parts, if it has several) and "histogram" (a
            cell for each valid record, if those are few enough).
        standard_error: Of the estimate for "poset".
        chosen: The one that a release uses.
    """

    level: float
    margins: dict[Hashable, int]
    total_margin: int
    squared_errors: dict[str, float]
    standard_error: float
    chosen: str = "poset"


@public
@dataclass(frozen=True, eq=False)
class LoadedRecords:
    """Records that are ready for a release, which can no longer fail on them.

    It holds their true counts, so it is as private as they are.
    """

    _counts: NDArray = field(repr=False)
    _terms: tuple[object, ...] = field(repr=False)  # All that the counts depend on.


@public
@dataclass(frozen=True)
class Release:
    """Noisy counts. All of it may be published, and using it costs no more privacy.

    Attributes:
        counts: For each element. They are unbiased, so one may be negative or out of order.
        total: The noisy number of records.
        epsilon: What this release spent. The releases of all groups spend it once, together.
        neighbours: What that ε hides: a person's presence, or the content of their records.
        max_records: The records that make one person.
    """

    counts: dict[Hashable, int]
    total: int
    epsilon: float
    neighbours: Neighbours
    max_records: int
    _mechanism: _Mechanism = field(repr=False, compare=False)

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
