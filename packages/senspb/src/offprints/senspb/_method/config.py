"""The choice of solver and encoding. The command imports this, so it imports no NumPy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from offprints.shared.errors import require_extra
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float

if TYPE_CHECKING:
    from .._math.encoding import Form

SolverName = Literal["cadical", "cp-sat"]
EncodingName = Literal["strengthened", "paper"]
MOST_PRECISION, MOST_WORKERS = 2**30, 1024


@public
@dataclass(frozen=True)
class Solver:
    """How a question is decided.

    Attributes:
        name: "cadical" comes with python-sat, and "cp-sat" with the extra of that name.
        encoding: The "strengthened" one, or the "paper"'s.
        precision: α, by which the leaves are multiplied before they are rounded. The paper's, as
            we read it, is ten times the number of trees, at which solutions often miss the gap.
        shortcuts: Whether the local search and the bounds come first.
    """

    name: SolverName = "cadical"
    encoding: EncodingName = "strengthened"
    precision: int = 2**20
    shortcuts: bool = True

    def __post_init__(self) -> None:
        check_choice("name", self.name, SolverName)
        check_choice("encoding", self.encoding, EncodingName)
        check_float("precision", self.precision, least=1, most=MOST_PRECISION)
        if self.name == "cp-sat":
            require_extra("ortools", package="senspb", extra="cp-sat")

    @property
    def _form(self) -> "Form":
        if self.encoding == "paper":
            return "paper"
        return "losses" if self.name == "cadical" else "leaves"
