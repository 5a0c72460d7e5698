"""The ranges of χPO's parameters, checked in one place and without torch."""

import math

from offprints.shared.errors import InputError
from offprints.shared.validate import check_positive


def check_link(*, beta: float, alpha: float, gamma: float) -> None:
    """Refuse parameters for which β(z^α + γ log z) does not increase with z."""
    check_positive(beta=beta)
    for name, value in (("alpha", alpha), ("gamma", gamma)):
        if not 0 <= value < math.inf:
            raise InputError(f"`{name}` is {value}, but it must be finite and 0 or more.")
    if alpha == gamma == 0:
        raise InputError(
            "`alpha` and `gamma` are both 0, which makes the loss constant. "
            "χPO is alpha=1, gamma=1; DPO is alpha=0, gamma=1."
        )
