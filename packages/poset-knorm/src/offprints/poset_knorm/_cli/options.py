"""Groups of flags. Nothing heavy is imported until they are used."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from offprints.shared.cli.options import Switch, up_to

from .._method.limits import LAST_HEADER_LINE, MOST_RECORDS

if TYPE_CHECKING:
    from .._method.mechanism import Mechanism


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PrivacyOptions:
    """The guarantee, and how the error is stated.

    Args:
        epsilon: The privacy budget of one release. Smaller is more private.
        neighbours: Hide whether a person is in the data, or with twice the noise, what they said.
        max_records: With 1, a person's rows are merged. With more, their first rows are kept.
        by: Release each group of this column, for one ε. The poset file lists the groups.
        mechanism: The valid one with the least error, or always the paper's.
        sampler: For the paper's mechanism. With auto, relations are dropped if none is quick.
        level: The chance that an interval holds the true count.
    """

    epsilon: float
    neighbours: Literal["add_remove", "replace"] = "add_remove"
    max_records: Annotated[int, up_to(MOST_RECORDS)] = 1
    by: str | None = None
    mechanism: Literal["auto", "poset"] = "auto"
    sampler: Literal["auto", "counting", "rejection"] = "auto"
    level: Annotated[float, Parameter(validator=validators.Number(gte=0.5, lte=0.999))] = 0.95

    def build(self, poset: Path, repair: Literal["close", "clear"] = "close") -> "Mechanism":
        """The mechanism with these options, for the poset in a file."""
        from .._method.mechanism import Mechanism
        from .._method.poset import Poset

        return Mechanism(
            Poset.load(poset),
            epsilon=self.epsilon,
            neighbours=self.neighbours,
            max_records=self.max_records,
            repair=repair,
            by=self.by,
            mechanism=self.mechanism,
            sampler=self.sampler,
        )


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """How the records are loaded.

    Args:
        person: The column that says whose each row is.
        decimal: The decimal mark, if the file has numbers such as 1.234 for thousands.
        header_line: Where the header is, if a title stands above it.
        header_rows: The header's rows, of which the first has the names. Qualtrics writes 3.
        row_names: Each row starts with a name that has no title, as from R's write.table.
        multiline: Allow line breaks in quoted cells.
        strict: By default, what cannot be read stops the run, with a message that is NOT private.
            --strict also stops at a row that needs repair. --no-strict never stops at a value.
    """

    person: str | None = None
    decimal: Literal[".", ","] | None = None
    header_line: Annotated[int, up_to(LAST_HEADER_LINE)] = 1
    header_rows: Annotated[int, up_to(LAST_HEADER_LINE)] = 1
    row_names: Switch = False
    multiline: Switch = False
    strict: Annotated[bool | None, Parameter(negative=None, negative_bool="no-")] = None
