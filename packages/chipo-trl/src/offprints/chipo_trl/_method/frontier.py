"""Reward against drift: the points of a sweep, and what can be concluded from them."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from offprints.shared.stats import Estimate, Proportion

CHIPO, DPO, REFERENCE = "χPO", "DPO", "reference"


@dataclass(frozen=True)
class Point:
    """One policy.

    Attributes:
        method: The loss that trained it.
        beta: Its β, or None for the reference.
        step: How many steps it was trained for.
        reward: The reward model's score of its samples, or else its accuracy on held-out pairs.
        kl: KL(π ‖ π_ref) of its samples, in nats an answer.
        unanswered: How many samples ended inside a thought, and so have no part in the reward.
    """

    method: str
    beta: float | None
    step: int
    reward: Estimate | Proportion
    kl: Estimate
    unanswered: int = 0

    @property
    def name(self) -> str:
        """Such as "DPO (β = 0.1, step 24)"."""
        return (
            self.method
            if self.beta is None
            else f"{self.method} (β = {self.beta:g}, step {self.step})"
        )


def over_seeds(points: Iterable[Point]) -> list[Point]:
    """Average the runs of each setting. An interval is that between them, but never less than
    one run's own: they share their held-out prompts, whose luck no number of seeds removes.
    """

    def setting(point: Point) -> tuple:
        return point.beta is not None, point.method, point.beta, point.step

    averaged = []
    for (_, method, beta, step), group in groupby(sorted(points, key=setting), key=setting):
        runs = list(group)
        rewards = [run.reward for run in runs]
        reward = _pool_shares(rewards) if isinstance(rewards[0], Proportion) else _pool(rewards)
        kl = _pool([run.kl for run in runs])
        pooled = Point(method, beta, step, reward, kl, sum(run.unanswered for run in runs))
        averaged.append(pooled if len(runs) > 1 else runs[0])
    return averaged


def _pool(runs: Sequence[Estimate | Proportion]) -> Estimate:
    between = Estimate.of([run.mean for run in runs])
    within = statistics.fmean(run.high - run.mean for run in runs)
    return Estimate(between.mean, max(between.margin or 0, within))


def _pool_shares(runs: Sequence[Estimate | Proportion]) -> Proportion:
    between = Estimate.of([run.mean for run in runs])
    low = min(between.low, statistics.fmean(run.low for run in runs))
    high = max(between.high, statistics.fmean(run.high for run in runs))
    return Proportion(between.mean, max(low, 0), min(high, 1))


def conclude(points: Sequence[Point]) -> str:
    """Say what drift each method needs for DPO's best reward, or for one within its interval."""
    reference = next(point for point in points if point.method == REFERENCE)
    best = max((point for point in points if point.method == DPO), key=lambda p: p.reward.mean)
    target = best.reward.low
    if target <= reference.reward.high:
        top = max((point for point in points if point.method == CHIPO), key=lambda p: p.reward.mean)
        return (
            f"No conclusion on drift: DPO's best reward, {best.reward:.3f}, is not clearly above "
            f"the reference's {reference.reward:.3f}. χPO's best is {top.reward:.3f}."
        )

    def least_drift(method: str) -> Point | None:
        good = [point for point in points if point.method == method and point.reward.mean >= target]
        return min(good, key=lambda point: point.kl.mean, default=None)

    ours, control = least_drift(CHIPO), least_drift(DPO) or best
    opening = f"The best reward of DPO is {best.reward:.3f}, at a KL of {best.kl.mean:.3g}."
    if ours is None:
        return f"{opening} No χPO run comes within that interval."
    share = f", or {ours.kl.mean / control.kl.mean:.0%} of that" if control.kl.mean > 0 else ""
    return (
        f"{opening} The least KL that reaches that interval is {control.kl.mean:.3g} for "
        f"{control.name}, and {ours.kl.mean:.3g} for {ours.name}{share}."
    )
