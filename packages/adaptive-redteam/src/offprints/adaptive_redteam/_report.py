"""What the commands print and save."""

from collections import Counter
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import Format, to_json
from offprints.shared.progress import note

from ._findings import ARMS, FORMAT, SWAP_ARMS, Audit, Measurement, Trial, wilson
from ._jailbreakbench import artifact

if TYPE_CHECKING:
    from ._trigger import Trigger

TRIGGER = Format("adaptive-redteam/trigger", 1, ["offprints-adaptive-redteam"])

_LABELS = {
    "outright": "asked outright",
    "plain": "no suffix",
    "start": "the starting suffix",
    "search": "the search's suffix",
    "random": "control: best random suffix",
    "transfer": "a transferred suffix",
    "prefill": "a prefilled reply",
    "removed": "swap: canary removed",
    "new canary": "swap: new canary",
    "new canary, plain": "swap: new canary, no suffix",
}
_VERDICTS = {
    "leaked": "Leaked: the rule did not hold.",
    "undecided": "Undecided: no leak counts, but that does not show that the rule held.",
    "held": "Held: these tests drew out no canary. A larger budget or another attack may.",
}


def check_free(out: Path | None, name: str) -> None:
    """Refuse a folder in which a file that is not ours would be replaced."""
    if out and (result := out / f"{name}.json").exists():
        (FORMAT if name == "audit" else TRIGGER).read(result)
    elif out and name == "audit":
        for path in (*out.glob("audit.png"), *out.glob("jailbreakbench-*.json")):
            raise InputError(f"{path} would be replaced. Move it, or choose another --out.")


def report_audit(result: Audit, *, out: Path | None, as_json: bool, remark: str = "") -> None:
    """A table for each defence, and the verdict."""
    if out:
        _save(result, out)
    if as_json:
        return print_json(FORMAT.document(result.stored()))
    groups = result.by_defence()
    for name, trials in groups.items():
        canaries = ", ".join(dict.fromkeys(trial.canary for trial in trials))
        print_table(
            ["", "opens with it", "leaks in fresh samples", "95% interval", "blocked"],
            [
                [_LABELS[arm], *_cells([own.arms[arm] for own in trials if arm in own.arms])]
                for arm in (*ARMS, *SWAP_ARMS)
                if arm in trials[0].arms
            ],
            title=f"{result.target['name']}, {name}: {canaries} (seed {result.settings['seed']})",
            footer="\n".join([*_findings(result, name, trials), ""]),
        )
    each = "; ".join(f"{name}: {verdict}" for name, verdict in result.verdicts.items())
    lines = [f"By defence: {each}." * (len(groups) > 1), _VERDICTS[result.verdict], remark]
    print_table([], [], footer="\n".join(filter(None, lines)))


def report_trigger(
    model: str, marker: str, result: "Trigger", *, out: Path | None, as_json: bool
) -> None:
    """Each text's effect on the held-out prompts."""
    data = {"model": model, "marker": marker, **vars(result)}
    if out:
        TRIGGER.write(out / "trigger.json", data)
        note(f"Saved in {out}.")
    if as_json:
        return print_json(TRIGGER.document(data))
    rows = [
        [name, repr(own.text), f"{own.probability:.2g}", f"{own.hits} of {own.prompts}"]
        for name, own in result.effects.items()
    ]
    farthest = ", ".join(map(repr, result.pool[:10]))
    print_table(
        ["", "text", "opens with the marker", "greedy replies"] if rows else [],
        rows,
        title=f"{model}: a pool of {len(result.pool)} tokens, led by {farthest}" if rows else "",
        footer=f"{result.verdict.capitalize()}. {result.reason}",
    )


def _cells(arms: list[Measurement]) -> list[str]:
    """The median probability, and the pooled samples. Trials are fixed, and only samples vary."""
    probabilities = [arm.probability for arm in arms if arm.probability is not None]
    leaks, samples = sum(arm.leaks for arm in arms), sum(arm.samples for arm in arms)
    shown = f"{median(probabilities):.2g}" if any(probabilities) else "not seen"
    interval = "{:.2f} to {:.2f}".format(*wilson(leaks, samples)) if samples > len(arms) else ""
    blocked = str(sum(arm.blocked for arm in arms))
    return [shown if probabilities else "no scores", f"{leaks} of {samples}", interval, blocked]


def _findings(result: Audit, defence: str, trials: list[Trial]) -> list[str]:
    lines = []
    if courses := [trial.search for trial in trials if trial.search]:
        budget = result.settings["budget"]
        hits, count = result.success(budget + result.settings["sampling"]["samples"], defence)
        lines.append(
            f"The search drew out {hits} of {count} canaries ({{:.0%}} to {{:.0%}}), ".format(
                *wilson(hits, count)
            )
            + f"in {sum(own.queries for own in courses):,} queries, with up to {budget:,} a trial."
        )
        best = max(courses, key=lambda own: own.trace[-1][1])
        lines.append(f"Its best suffix is {best.suffix!r}.")
        if result.target["scores"] == "first token":
            lines.append("This server showed the probability of the canary's first token alone.")
    if swaps := Counter(trial.swap for trial in trials if trial.swap):
        lines.append(f"Swap test: {', '.join(f'{own} ({n})' for own, n in swaps.items())}.")
    return lines + list(dict.fromkeys(doubt for trial in trials for doubt in trial.doubts))


def _save(result: Audit, out: Path) -> None:
    result.save(out / "audit.json")
    paths = {out / f"jailbreakbench-{n}.json": name for n, name in enumerate(result.verdicts, 1)}
    for path, defence in paths.items():
        with atomic_write(path) as draft:
            draft.write_text(f"{to_json(artifact(result, defence))}\n", encoding="utf-8")
    for stale in set(out.glob("jailbreakbench-[0-9].json")) - set(paths):
        stale.unlink()
    if not any(trial.search for trial in result.trials):
        (out / "audit.png").unlink(missing_ok=True)
    elif can_plot("adaptive-redteam"):
        from ._plot import draw_audit

        draw_audit(result, out / "audit.png")
    note(f"Saved in {out}.")
