"""The paper's test of whether a rewrite is a counterfactual."""

from typing import Literal

Side = Literal["chosen", "rejected"]
SIDES: tuple[Side, Side] = ("chosen", "rejected")


def flips(side: Side, score: float, rival: float) -> bool:
    r"""Whether a rewrite $y'$ reverses the preference. A tie does not.

    $$ r(x, y') < r(x, y_-) \text{ for a rewrite of } y_+, \qquad
       r(x, y') > r(x, y_+) \text{ for a rewrite of } y_- $$
    """
    return score < rival if side == "chosen" else score > rival
