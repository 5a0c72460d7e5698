"""An alarm for a change that may come after a long quiet time."""

import math

import numpy as np
from numpy.typing import NDArray

from offprints.shared.exports import public

from ._bets import STAKES, detect
from ._calibration import Tolerance, epsilon_for
from ._scores import number_in
from ._sequential import SequentialTest
from ._verdict import Alarm, describe, likeliest_start
from ._witnesses import Witnesses


@public
class Monitor(SequentialTest):
    """The mixture's bets, opened anew at every pair, so that a late change has no debt to repay.

    It is no level-α test: with no change, it still goes off in the end.

    Args:
        epsilon: The shift to tolerate: a number, or what `calibrate` returns for the mixture.
        run_length: The mean number of pairs to a false alarm is at least this.
    """

    def __init__(self, *, epsilon: float | Tolerance = 0.0, run_length: float = 100_000) -> None:
        epsilon, dimensions = epsilon_for("mixture", epsilon)
        run_length = number_in("run_length", run_length, 1, 1e100)
        settings = {"epsilon": epsilon, "run_length": run_length}
        super().__init__(settings, dimensions, math.log(run_length))
        self._witnesses, self._sums = Witnesses(1), np.empty(0)

    def verdict(self) -> Alarm:
        """Whether it has gone off and, if so, what changed and from when."""
        end, began_at, change = self.rejected_at, None, None
        if end:
            start = likeliest_start(self._witnesses.gaps[:end], self.epsilon)
            began_at, change = start + 1, describe(self._pairs.array[:end], self.epsilon, start)
        return Alarm(
            self.rejected,
            end,
            began_at,
            self.pairs,
            self.epsilon,
            self._settings["run_length"],
            change,
        )

    def _evidence(self, pairs: NDArray, state: dict[str, NDArray] | None) -> NDArray:
        if not (done := len(self._path)):
            self._witnesses = Witnesses(pairs.shape[2])
            self._sums = np.zeros((self._witnesses.gaps.shape[1], len(STAKES), 2))
        return detect(self._witnesses.observe(pairs[done:]), self.epsilon, self._sums)
