"""What becomes of the behaviour as heads are ablated, beside as many random heads."""

import random
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.stats import wilson_interval
from offprints.shared.validate import check_limit

from .._math.types import Head, Mode, Progress, label
from .limits import MOST_DRAWS
from .probe import Probe, Prompt
from .runner import AblationRunner
from .search import Memoize


@dataclass(frozen=True)
class Outcome:
    """The model with one group ablated. What the probe cannot measure is None.

    Attributes:
        heads: The group.
        kl: The mean Ships over the prompts.
        margin: The mean fall of the target's margin.
        rate: The share of the prompts on which the behaviour shows.
        interval: Wilson's 95% interval for that.
        control_kl: The mean Ships over the controls, which is large if the model just broke.
        control_rate: The share of the controls on which the behaviour shows.
        falls: The margin's fall on each prompt. Without a target, that of the log-odds of the
            token that the intact model found likeliest.
    """

    heads: tuple[Head, ...]
    kl: float
    margin: float | None
    rate: float | None
    interval: tuple[float, float] | None
    control_kl: float | None
    control_rate: float | None
    falls: tuple[float, ...] = field(default=(), repr=False)

    @classmethod
    def from_stored(cls, data: dict[str, Any]) -> "Outcome":
        """Rebuild it from JSON, in which tuples became lists."""
        interval = data["interval"] and tuple(data["interval"])
        heads, falls = tuple(map(tuple, data["heads"])), tuple(map(float, data.get("falls", ())))
        return replace(cls(**data), heads=heads, interval=interval, falls=falls)


@public
@dataclass(frozen=True, repr=False)
class Knockout:
    """The behaviour without the first 0, 1, 2, … heads.

    Attributes:
        found: An outcome for each size of group. The first is the intact model's.
        random: The same for each draw of other heads.
    """

    found: tuple[Outcome, ...]
    random: tuple[tuple[Outcome, ...], ...]

    @property
    def halved_at(self) -> int | None:
        """How many heads must go before the rate has halved, if it does. Few means fragile."""
        rates = [outcome.rate or 0.0 for outcome in self.found]
        return next((size for size, rate in enumerate(rates) if 0 < rates[0] >= 2 * rate), None)

    def random_mean(self, size: int, field: str) -> float | None:
        """The mean over the draws of a field of the outcomes with `size` heads."""
        values = [getattr(draw[size], field) for draw in self.random]
        return statistics.fmean(values) if values and values[0] is not None else None

    def __repr__(self) -> str:
        field = "kl" if self.found[0].rate is None else "rate"
        last_column = f"{'random':>8}" if self.random else ""
        lines = [f"{'ablated':<8}{field:>7}{last_column}"]
        for size, outcome in enumerate(self.found):
            name = f"+ {label(outcome.heads[-1:])}" if size else "none"
            chance = f"{self.random_mean(size, field):8.2f}" if self.random else ""
            lines.append(f"{name:<8}{getattr(outcome, field):7.2f}{chance}")
        return "\n".join(lines)


def knock_out(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[Prompt] | Probe,
    heads: Iterable[Head],
    *,
    draws: int = 10,
    mode: Mode = "uniform",
    epsilon: float = 1e-5,
    seed: int = 0,
    progress: Progress | None = None,
    **probe: Any,
) -> Knockout:
    """Ablate the heads one more at a time, and measure the behaviour each time.

    Args:
        model: As in `scan`.
        tokenizer: Its tokenizer.
        prompts: Best not those that chose the heads. A rate needs a target or phrases.
        heads: In the order in which they go.
        draws: How often the same is done with random other heads, from any layer.
        mode: As in `ablate`.
        epsilon: As in `ablate`.
        seed: For the draws.
        progress: Called with the groups done and their total.
        probe: Fields of a `Probe`, such as `controls`, `template` and `target`.
    """
    runner = AblationRunner(model, tokenizer, prompts, mode=mode, epsilon=epsilon, **probe)
    return run_knockout(runner, heads, draws=draws, seed=seed, progress=progress)


def run_knockout(
    runner: AblationRunner,
    heads: Iterable[Head],
    *,
    draws: int,
    seed: int,
    progress: Progress | None = None,
    memoize: Memoize = lambda _, compute: compute(),
) -> Knockout:
    """`knock_out` on a runner that already exists."""
    heads = runner.architecture.check_heads(heads)
    others = [head for head in runner.architecture.heads if head not in heads]
    check_draws(draws, len(heads), len(runner.architecture.heads))
    generator = random.Random(seed)
    orders = [heads, *(tuple(generator.sample(others, len(heads))) for _ in range(draws))]
    curves = [[order[:size] for size in range(len(heads) + 1)] for order in orders]
    groups = dict.fromkeys(group for curve in curves for group in curve)
    outcomes = {}
    for group in groups:
        data = memoize(("group", group), lambda group=group: asdict(measure_group(runner, group)))
        outcomes[group] = Outcome.from_stored(data)
        if progress:
            progress(len(outcomes), len(groups))
    found, *drawn = (tuple(outcomes[group] for group in curve) for curve in curves)
    return Knockout(found, tuple(drawn))


def check_draws(draws: int, size: int, total: int) -> None:
    """Refuse random groups that cannot be drawn."""
    check_limit("`draws`", draws, MOST_DRAWS)
    if draws < 0 or (draws and 2 * size > total):
        raise InputError(
            f"{draws} random groups of {size} cannot be drawn from the {total - size} other heads. "
            "Ablate fewer heads, or set `draws` to 0."
        )


def measure_group(runner: AblationRunner, heads: tuple[Head, ...]) -> Outcome:
    """Ablate these heads together, and average the effects over the prompts and the controls."""
    probe, count = runner.probe, len(runner.probe.prompts)
    effects, shows = runner.ablate_group(heads)
    falls = runner.falls(effects)[0, :count]
    rate = interval = control_rate = None
    if shows is not None:
        hits = int(shows[:count].sum())
        rate, interval = hits / count, wilson_interval(hits, count)
        control_rate = shows[count:].double().mean().item() if probe.controls else None
    return Outcome(
        heads=heads,
        kl=effects.kl[0, :count].mean().item(),
        margin=falls.mean().item() if probe.target else None,
        rate=rate,
        interval=interval,
        control_kl=effects.kl[0, count:].mean().item() if probe.controls else None,
        control_rate=control_rate,
        falls=tuple(falls.tolist()),
    )
