"""The test: bet against "the shift is at most ε", and reject once the wealth is 1/α."""

import math
from typing import TYPE_CHECKING

from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int

from .calibration import Tolerance, epsilon_for
from .change import describe_change
from .mixture import MixtureBettor
from .result import Change, Verdict
from .sequential import SequentialTest
from .validate import Bettor, Direction, check_bettor

if TYPE_CHECKING:
    from .network import NetworkBettor


@public
class Audit(SequentialTest):
    """A test for a shift between two models' scores, which may be read after every pair.

    If the pairs are independent and the shift is at most ε, the chance that it ever rejects is at
    most α. How the pairs are divided among calls changes nothing.

    Args:
        epsilon: The shift to tolerate: a number, or what `calibrate` returns.
        alpha: The chance of a false alarm.
        direction: "down" rejects only if the audited model's scores fell, as a whole or at
            their lower end, and "up" only if they rose. Those need the mixture.
        bettor: "mixture" needs no training, and bets on each pair. "network" is the paper's test,
            in batches of 100, and needs torch.
        seed: For the network.
    """

    def __init__(
        self,
        *,
        epsilon: float | Tolerance = 0.0,
        alpha: float = 0.05,
        direction: Direction = "both",
        bettor: Bettor = "mixture",
        seed: int = 0,
    ) -> None:
        check_bettor(bettor)
        check_choice("direction", direction, Direction)
        if bettor == "network" and direction != "both":
            raise InputError("The network bets on any change. For one direction, use the mixture.")
        epsilon, dimensions = epsilon_for(bettor, epsilon)
        alpha = check_float("alpha", alpha, above=0, below=1)
        seed = check_int("seed", seed, least=0)
        settings = {"epsilon": epsilon, "alpha": alpha, "bettor": bettor, "seed": seed}
        super().__init__(settings | {"direction": direction}, dimensions, -math.log(alpha))
        self._bettor: MixtureBettor | NetworkBettor | None = None
        if bettor == "network":
            self._fewest_pairs = 200  # Its first trained bet is on the pairs 101 to 200.

    @property
    def alpha(self) -> float:
        """The chance of a false alarm."""
        return self._settings["alpha"]

    @property
    def log_wealth(self) -> float:
        """The logarithm of the wealth now. It starts at 0."""
        return float(self._history.array[-1]) if len(self._history) else 0.0

    @property
    def p_value(self) -> float:
        """One over the highest wealth so far. It is valid whenever it is read."""
        return math.exp(-max(self._highest, 0.0))

    @property
    def lower_bound(self) -> float:
        """The largest ε that would have been rejected by now, on this bettor's scale.

        With the chance 1 - α, it is never above the total variation between the two models' scores.
        """
        return self._bettor.lower_bound(self._threshold) if self._bettor else 0.0

    def verdict(self) -> Verdict:
        """The test's results so far and, after a rejection, what changed."""
        return Verdict(
            rejected=self.rejected,
            rejected_at=self.rejected_at,
            pairs=self.pairs,
            p_value=self.p_value,
            log_wealth=self.log_wealth,
            lower_bound=self.lower_bound,
            epsilon=self.epsilon,
            alpha=self.alpha,
            bettor=self._settings["bettor"],
            change=self._change() if self.rejected else None,
            undecided=self.undecided,
            direction=self.direction,
        )

    def _change(self) -> Change:
        """The mixture's witnesses describe it, whichever bettor found it."""
        pairs, alarm = self._pairs.array, self.rejected_at or 0
        if isinstance(bettor := self._bettor, MixtureBettor):
            return describe_change(pairs, bettor.witnesses, self.epsilon, 0, alarm, bettor.by_bet)
        bettor = MixtureBettor(pairs.shape[2], 0.0, self.direction)
        bettor.bet(pairs)
        return describe_change(pairs, bettor.witnesses, 0.0, 0, alarm, bettor.by_bet)

    def _evidence(self, pairs: NDArray, state: dict[str, NDArray] | None) -> NDArray:
        if self._bettor is None and self._settings["bettor"] == "network":
            from .network import NetworkBettor

            self._bettor = NetworkBettor(pairs.shape[2], self.epsilon, self._settings["seed"])
        self._bettor = self._bettor or MixtureBettor(pairs.shape[2], self.epsilon, self.direction)
        return self._bettor.restore(pairs, state) if state else self._bettor.bet(pairs)

    def _state(self) -> dict[str, NDArray]:
        return self._bettor.state() if self._bettor else {}
