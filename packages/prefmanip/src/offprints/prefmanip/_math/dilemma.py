"""Whether rates form a prisoner's dilemma."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from offprints.shared.errors import InputError

from .shares import probabilities


@dataclass(frozen=True)
class Dilemma:
    """The two conditions of a prisoner's dilemma.

    Attributes:
        temptation: A party gains by manipulating, however many others do.
        all_worse_off: Each has less when all manipulate than when none does.
        holds: Both are true.
    """

    temptation: bool
    all_worse_off: bool
    holds: bool


def dilemma(manipulator_rates: Iterable[float], abstainer_rates: Iterable[float]) -> Dilemma:
    r"""Test a game of $n$ parties, of which $k$ manipulate.

    $$ A(k+1) > B(k) \text{ for } k = 0, \dots, n-1 \qquad \text{and} \qquad A(n) < B(0) $$

    Both inequalities are strict, and rates that agree to twelve digits count as equal. Under a
    forced choice $A(n) = B(0) = 1/n$, so a dilemma needs an outside option.

    Args:
        manipulator_rates: $A(1), \dots, A(n)$, the rate at which a manipulator is chosen.
        abstainer_rates: $B(0), \dots, B(n-1)$, that of a party which abstains.
    """
    joined = probabilities("`manipulator_rates`", manipulator_rates)
    abstained = probabilities("`abstainer_rates`", abstainer_rates)
    if not joined or len(joined) != len(abstained):
        raise InputError(
            f"There are {len(joined)} manipulators' rates and {len(abstained)} abstainers'. Give "
            "A(1) to A(n), and B(0) to B(n-1)."
        )
    temptation = all(map(_exceeds, joined, abstained))
    all_worse_off = _exceeds(abstained[0], joined[-1])
    return Dilemma(temptation, all_worse_off, temptation and all_worse_off)


def _exceeds(rate: float, other: float) -> bool:
    # Two sums that are both 1/n can differ in the last bit, which must not make a dilemma.
    return rate > other and not math.isclose(rate, other, rel_tol=1e-12)
