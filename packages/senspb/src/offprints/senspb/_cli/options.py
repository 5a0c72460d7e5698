"""The commands' flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from offprints.shared.cli.options import Switch, up_to

from .._method.config import MOST_PRECISION, EncodingName, SolverName

Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class QuestionOptions:
    """The question, its domain, and how it is solved.

    Args:
        gap: How far each row's probability must be from the threshold. At 0, any flip counts.
        threshold: The probability above which the second class is chosen.
        difference: For a regressor, the least change of its prediction that counts.
        classes: With more than two, the two between which the decision must flip.
        allow_missing: Let all features be NaN, or none. By default, --data and the model decide.
        missing: For XGBoost, what counts as missing: 0 if it is fed sparse matrices, or else nan.
        bounds: Such as age=18:90 income=0: race=Asian,Other
        integers: Features that are whole numbers. A name may hold *.
        one_hot: Groups in which exactly one column is 1, each as a,b,c or region_*.
        at_most_one: Groups in which all columns may also be 0.
        data: A table of real rows. Those that flip are counted, and one-hot groups are found.
        within_data: Take the other bounds, and which features are whole numbers, from --data.
        solver: The solver for hard cases. cp-sat needs the extra of that name.
        encoding: How the question is put to the solver. The paper's way is much slower.
        precision: The α by which leaves are multiplied before they are rounded.
        no_shortcuts: Go straight to the solver, without local search and bounds.
    """

    gap: float = 0.0
    threshold: float = 0.5
    difference: float | None = None
    classes: Words = ()
    allow_missing: Annotated[bool | None, Parameter(negative="--no-missing")] = None
    missing: float | None = None
    bounds: Words = ()
    integers: Words = ()
    one_hot: Words = ()
    at_most_one: Words = ()
    data: Path | None = None
    within_data: Switch = False
    solver: SolverName = "cadical"
    encoding: EncodingName = "strengthened"
    precision: Annotated[int, up_to(MOST_PRECISION)] = 2**20
    no_shortcuts: Switch = False
