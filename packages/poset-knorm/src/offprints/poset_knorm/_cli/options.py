"""Groups of flags. Nothing heavy is imported until they are used."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from offprints.shared.cli.options import up_to

from .._method.limits import MOST_RECORDS

if TYPE_CHECKING:
    from .._method.mechanism import Mechanism


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PrivacyOptions:
    """The guarantee, and how the error is stated.

    Args:
        epsilon: What one release spends.
        neighbours: Hide whether a person is in the data, or with twice the noise, what they said.
        max_records: The rows that are kept of each person.
        sampler: An exact sampler. With auto, relations are dropped if none is quick.
        level: The chance that an interval holds the true count.
    """

    epsilon: float
    neighbours: Literal["add_remove", "replace"] = "add_remove"
    max_records: Annotated[int, up_to(MOST_RECORDS)] = 1
    sampler: Literal["auto", "counting", "rejection"] = "auto"
    level: Annotated[float, Parameter(validator=validators.Number(gte=0.5, lte=0.999))] = 0.95

    def mechanism(self, poset: Path, repair: Literal["close", "clear"] = "close") -> "Mechanism":
        """The mechanism with these options, for the poset in a file."""
        from .._method.mechanism import Mechanism
        from .._method.poset import Poset

        return Mechanism(
            Poset.load(poset),
            epsilon=self.epsilon,
            neighbours=self.neighbours,
            max_records=self.max_records,
            repair=repair,
            sampler=self.sampler,
        )
