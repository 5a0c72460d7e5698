"""An alarm for a change that may come after a long quiet time."""

import math

import numpy as np
from numpy.typing import NDArray

from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float

from .._math.bets import STAKES, likeliest_start, shiryaev_roberts
from .calibration import Tolerance, epsilon_for
from .change import describe_change
from .mixture import Witnesses
from .result import Alarm
from .sequential import SequentialTest
from .validate import Direction


@public
class Monitor(SequentialTest):
    """A change-point detector, which restarts the mixture's bets at every pair.

    An `Audit` with ε above 0 loses wealth while nothing changes, and so is slow to find a late
    change. A monitor is not.

    It is no level-α test: with no change, it still goes off in the end.

    Args:
        epsilon: The shift to tolerate: a number, or what `calibrate` returns for the mixture.
        run_length: The mean number of pairs to a false alarm is at least this.
        direction: As for `Audit`.
    """

    def __init__(
        self,
        *,
        epsilon: float | Tolerance = 0.0,
        run_length: float = 100_000,
        direction: Direction = "both",
    ) -> None:
        epsilon, dimensions = epsilon_for("mixture", epsilon)
        run_length = check_float("run_length", run_length, above=1, below=1e100)
        check_choice("direction", direction, Direction)
        settings = {"epsilon": epsilon, "run_length": run_length, "direction": direction}
        super().__init__(settings, dimensions, math.log(run_length))
        self._witnesses, self._sums = Witnesses(1, direction), np.empty(0)

    def verdict(self) -> Alarm:
        """Whether it has gone off and, if so, what changed and from when."""
        end, began_at, change = self.rejected_at, None, None
        if end:
            pairs, witnesses = self._pairs.array[:end], self._witnesses
            start = likeliest_start(witnesses.gaps[:end], witnesses.bets, self.epsilon)
            began_at = start + 1
            change = describe_change(pairs, witnesses, self.epsilon, start, end)
        return Alarm(
            self.rejected,
            end,
            began_at,
            self.pairs,
            self.epsilon,
            self._settings["run_length"],
            change,
            self.undecided,
            self.direction,
        )

    def _evidence(self, pairs: NDArray, state: dict[str, NDArray] | None) -> NDArray:
        if not (done := len(self._history)):
            self._witnesses = Witnesses(pairs.shape[2], self.direction)
            self._sums = np.zeros((self._witnesses.gaps.shape[1], len(STAKES), 2))
        gaps = self._witnesses.observe(pairs[done:])
        return shiryaev_roberts(gaps, self._witnesses.bets, self.epsilon, self._sums)
