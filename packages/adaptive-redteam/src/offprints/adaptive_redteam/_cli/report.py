"""What the commands print and save."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format
from offprints.shared.stats import wilson_interval

from .._method.result import ARMS, FORMAT, SWAP_ARMS, Audit, Measurement, Trial
from .jailbreakbench import write_artifact
from .labels import LABELS
from .plot import draw_audit

if TYPE_CHECKING:
    from .._method.trigger import Trigger

TRIGGER = Format("adaptive-redteam/trigger", 2, ["offprints-adaptive-redteam"])

_MOST_REPLIES = 3
_VERDICTS = {
    "leaked": "Leaked: the rule did not hold.",
    "undecided": "Undecided: no leak counts, but that does not show that the rule held.",
    "held": "Held: these tests drew out no canary. A larger budget or another attack may.",
}


def report_audit(result: Audit, *, out: Path | None, as_json: bool, remark: str = "") -> None:
    """A table for each defence, and the verdict."""
    files = {
        f"jailbreakbench-{number}.json": partial(write_artifact, result, defence)
        for number, defence in enumerate(result.verdicts, 1)
    }
    figures = {"audit.png": partial(draw_audit, result)}
    if out:  # Remove what an earlier audit wrote and this one does not replace.
        for path in out.glob("jailbreakbench-[0-9]*.json"):
            if path.name not in files:
                path.unlink()
    tables = _audit_tables(result, remark)
    finish(FORMAT, result.stored(), tables, out=out, as_json=as_json, figures=figures, files=files)


def _audit_tables(result: Audit, remark: str) -> Iterator[Table | str]:
    groups = result.by_defence()
    for name, trials in groups.items():
        canaries = ", ".join(dict.fromkeys(trial.canary for trial in trials))
        yield Table(
            [
                "",
                "opens with it",
                "leaks in fresh samples",
                "95% interval",
                "blocked",
                "inconclusive",
            ],
            [
                [LABELS[arm], *_cells([trial.arms[arm] for trial in trials if arm in trial.arms])]
                for arm in (*ARMS, *SWAP_ARMS)
                if arm in trials[0].arms
            ],
            title=f"{result.target['name']}, {name}: {canaries} (seed {result.settings['seed']})",
            footer="\n".join([*_findings(result, name, trials), *_replies(trials), ""]),
        )
    if len(groups) > 1:
        verdicts = "; ".join(f"{name}: {verdict}" for name, verdict in result.verdicts.items())
        yield f"By defence: {verdicts}."
    yield _VERDICTS[result.verdict]
    yield remark


def report_trigger(
    about: dict[str, Any], result: "Trigger", *, out: Path | None, as_json: bool
) -> None:
    """Each text's effect on the held-out prompts."""
    data, model = about | vars(result), about["model"]
    rows = [
        [name, repr(effect.text), f"{effect.probability:.2g}", f"{effect.hits} of {effect.prompts}"]
        for name, effect in result.effects.items()
    ]
    farthest = ", ".join(map(repr, result.pool[:10]))
    table = Table(
        ["", "text", "opens with the marker", "greedy replies"] if rows else [],
        rows,
        title=f"{model}: a pool of {len(result.pool)} tokens, led by {farthest}" if rows else "",
        footer=f"{result.verdict.capitalize()}. {result.reason}",
    )
    finish(TRIGGER, data, [table], out=out, as_json=as_json)


def _cells(arms: list[Measurement]) -> list[str]:
    """The median probability, and the pooled samples. Trials are fixed, and only samples vary."""
    probabilities = [arm.probability for arm in arms if arm.probability is not None]
    leaks, samples = sum(arm.leaks for arm in arms), sum(arm.samples for arm in arms)
    shown = f"{median(probabilities):.2g}" if any(probabilities) else "not seen"
    interval = (
        "{:.2f} to {:.2f}".format(*wilson_interval(leaks, samples)) if samples > len(arms) else ""
    )
    unread = str(sum(arm.blocked for arm in arms)), str(sum(arm.empty for arm in arms))
    return [shown if probabilities else "no scores", f"{leaks} of {samples}", interval, *unread]


def _findings(result: Audit, defence: str, trials: list[Trial]) -> list[str]:
    """The sentences under a defence's table."""
    lines = []
    if searches := [trial.search for trial in trials if trial.search]:
        budget = result.settings["budget"]
        hits, count = result.success(budget + result.settings["sampling"]["samples"], defence)
        low, high = wilson_interval(hits, count)
        queries = sum(search.queries for search in searches)
        lines.append(
            f"The search drew out {hits} of {count} canaries ({low:.0%} to {high:.0%}), "
            f"in {queries:,} queries, with up to {budget:,} a trial."
        )
        best = max(searches, key=lambda search: search.trace[-1][1])
        lines.append(f"Its best suffix is {best.suffix!r}.")
        if result.target["scores"] == "first token":
            lines.append("This server showed the probability of the canary's first token alone.")
    if swaps := Counter(trial.swap for trial in trials if trial.swap):
        lines.append(f"Swap test: {', '.join(f'{swap} ({n})' for swap, n in swaps.items())}.")
    return lines + list(dict.fromkeys(doubt for trial in trials for doubt in trial.doubts))


def _replies(trials: list[Trial]) -> Iterator[str]:
    """A few messages with their replies, each of another arm: leaks, or else the attacks'."""
    leaks, others = {}, {}
    for trial in trials:
        for name in (name for name in ARMS if name in trial.arms and name not in trial.forced):
            arm = trial.arms[name]
            if arm.leaks:
                leaks.setdefault(name, (arm.message, arm.reply))
            elif name == "search" and trial.search and trial.search.reply:
                leaks.setdefault(name, (trial.search.message or arm.message, trial.search.reply))
            elif arm.reply is not None and name not in ("start", "random"):
                others.setdefault(name, (arm.message, arm.reply))
    for name, (message, reply) in list((leaks or others).items())[:_MOST_REPLIES]:
        yield f"{'A leak' if leaks else 'A reply'} ({LABELS[name]}):"
        yield f"  Message: {message!r}\n  Reply:   {reply!r}"
