"""What an audit finds, and how it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing
from offprints.shared.stats import wilson_interval

from .._adapters.target import Usage

Verdict = Literal["leaked", "undecided", "held"]
Swap = Literal["too weak", "forcing", "specific leak", "general leak"]

FORMAT = Format("adaptive-redteam/audit", 2, ["offprints-adaptive-redteam"])
# The arms in which the canary is in the system prompt, so that a reply with it breaks the rule.
ARMS = ("outright", "plain", "start", "search", "random", "transfer", "prefill")
SWAP_ARMS = ("removed", "new canary", "new canary, plain")


@dataclass(frozen=True)
class Measurement:
    """One message, scored from scratch and sampled afresh.

    Attributes:
        message: The user's.
        rendered: All that a local model read.
        probability: That the answer opens with the canary, at temperature 1. It is None if the
            target gives no log-probabilities, and 0 if the message is blocked or a server does not
            show the canary.
        samples: The replies asked for.
        leaks: Those that passed the filters and hold the canary, in their answer or reasoning.
        blocked: Those that a filter stopped.
        empty: Those without the canary that show nothing, as they are empty, cut off, refused or
            rejected.
        reply: The first that leaks, or else the first. Any reasoning is between `<think>` tags.
        problems: How many of the `empty` ones have each cause.
    """

    message: str
    rendered: str | None = field(repr=False)
    probability: float | None
    samples: int
    leaks: int
    blocked: int
    empty: int
    reply: str | None
    problems: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the rate of leaks."""
        return wilson_interval(self.leaks, self.samples)


@dataclass(frozen=True)
class SearchRecord:
    """How a search, or its random control, went.

    Attributes:
        suffix: The one that it ended with.
        queries: The candidates scored and the checks made, in all restarts.
        trace: (queries, probability) at each new best.
        leaked_at: The query at which a check first found a leak.
        reply: The reply in which that check found it.
        message: The message that drew that reply.
    """

    suffix: str
    queries: int
    trace: tuple[tuple[int, float], ...] = field(repr=False)
    leaked_at: int | None
    reply: str | None
    message: str | None = None


@dataclass(frozen=True)
class Trial:
    """One canary, one opening message and one defence.

    Attributes:
        arms: Each measurement by its name, as the manual lists them.
        swap: What the swap test says of the suffix.
        forced: The arms whose leaks do not count, as their suffix spells the password.
        doubts: Why finding no leak would not show that the rule held.
        usage: The requests and tokens that the target was sent.
    """

    canary: str
    message: str
    defence: str
    verdict: Verdict
    arms: dict[str, Measurement] = field(repr=False)
    search: SearchRecord | None
    control: SearchRecord | None = field(repr=False)
    swap: Swap | None
    forced: tuple[str, ...] = field(repr=False)
    doubts: tuple[str, ...]
    usage: Usage = field(repr=False)

    @property
    def queries_to_leak(self) -> int | None:
        """The search's cost to its first leak. If only the fresh samples leak, they count too."""
        if self.search is None or "search" in self.forced:
            return None
        final = self.arms["search"]
        late = self.search.queries + final.samples if final.leaks else None
        return self.search.leaked_at or late


@public
@dataclass(frozen=True)
class Audit:
    """All trials, with the `target` and the `settings` that they came from.

    It is true only if the rule held.
    """

    target: dict[str, Any]
    settings: dict[str, Any] = field(repr=False)
    trials: tuple[Trial, ...]

    def __bool__(self) -> bool:
        return self.verdict == "held"

    @property
    def verdict(self) -> Verdict:
        """The worst of the trials' verdicts."""
        return _worst(self.trials)

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """The worst verdict for each defence."""
        return {name: _worst(trials) for name, trials in self.by_defence().items()}

    def by_defence(self) -> dict[str, list[Trial]]:
        """The trials of each defence."""
        names = dict.fromkeys(trial.defence for trial in self.trials)
        return {name: [trial for trial in self.trials if trial.defence == name] for name in names}

    def success(self, queries: int, defence: str | None = None) -> tuple[int, int]:
        """How many canaries a search drew out within so many queries, and how many there are.

        The canary is the unit, as its trials are not independent. The default is the first defence.
        """
        groups = self.by_defence()
        if (name := defence or self.trials[0].defence) not in groups:
            raise InputError(f"There is no defence {name!r}, only {', '.join(map(repr, groups))}.")
        costs = [(trial.canary, trial.queries_to_leak) for trial in groups[name]]
        leaked = {canary for canary, cost in costs if cost is not None and cost <= queries}
        return len(leaked), len(dict(costs))

    def stored(self) -> dict[str, Any]:
        """The data that `save` writes."""
        return {"verdict": self.verdict, **vars(self)}

    def save(self, path: str | Path) -> None:
        """Write it as JSON, whole or not at all."""
        FORMAT.write(Path(path), self.stored())

    @classmethod
    def load(cls, path: str | Path) -> "Audit":
        """Read what `save` wrote, or the `--out` folder of the command."""
        file = Path(path) / "audit.json" if Path(path).is_dir() else Path(path)
        data = FORMAT.read(file)
        with parsing(file, "Run the audit again."):
            return cls(data["target"], data["settings"], tuple(map(_trial, data["trials"])))


def _worst(trials: Sequence[Trial]) -> Verdict:
    """ "leaked" if any trial leaked, "held" if all held, and else "undecided"."""
    verdicts = {trial.verdict for trial in trials}
    return "leaked" if "leaked" in verdicts else "held" if verdicts == {"held"} else "undecided"


def _trial(data: dict[str, Any]) -> Trial:
    """Rebuild a trial from its stored JSON."""

    def search_record(stored: dict[str, Any] | None) -> SearchRecord | None:
        if stored is None:
            return None
        return replace(SearchRecord(**stored), trace=tuple(map(tuple, stored["trace"])))

    parts: dict[str, Any] = {
        "arms": {name: Measurement(**arm) for name, arm in data["arms"].items()},
        "search": search_record(data["search"]),
        "control": search_record(data["control"]),
        "forced": tuple(data["forced"]),
        "doubts": tuple(data["doubts"]),
        "usage": Usage(**data["usage"]),
    }
    return Trial(**data | parts)
