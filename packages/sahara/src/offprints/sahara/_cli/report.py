"""What the commands print and save."""

from dataclasses import asdict
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._math.types import Score, label
from .._method.fingerprint import Check
from .._method.knockout import Knockout, Outcome
from .._method.overlap import Overlap
from .._method.probe import Prompt, advice_if_never_shown
from .._method.result import DISTRIBUTIONS, Scan, missing_for_score
from .commands import Findings
from .options import ScanOptions
from .plot import plot_heads, plot_overlap

FINDINGS = Format("sahara/findings", 2, DISTRIBUTIONS)
COMPARE = Format("sahara/compare", 1, DISTRIBUTIONS)
CHECK = Format("sahara/check", 2, DISTRIBUTIONS)
DEMO = Format("sahara/demo", 2, DISTRIBUTIONS)

_SHOWN_CHARACTERS = 70


def report_findings(
    model: str,
    findings: Findings,
    options: ScanOptions,
    *,
    top: int,
    out: Path | None,
    as_json: bool,
) -> None:
    """The best heads, and what ablating them does."""
    scanned, knockout, search = findings.scan, findings.knockout, findings.search
    data = {
        "model": model,
        "score": options.score,
        "top": _ranking(scanned, options, top),
        "heads": knockout.found[-1].heads,
        "steps": search and [_step(scanned, options.score, top) for scanned in search.boards],
        "held_out": findings.held_out,
        "knockout": knockout,
        "halved_at": knockout.halved_at,
        "examples": findings.examples,
    }
    title = f"The top {len(knockout.found) - 1} heads, ablated together:"
    if search:
        scores = ", ".join(f"{value:.3g}" for value in search.scores)
        title = f"Sahara's group, whose {options.score} after each step was {scores}:"
    tables = [
        _ranking_table(data["top"], scanned, options.score),
        knockout_table(knockout, title=title, footer=_conclusion(findings)),
        replies_table(findings.examples),
    ]
    if out:
        _save_scans(findings, out)
    figures = {"heads.png": partial(plot_heads, scanned, options.score, knockout)}
    finish(FINDINGS, data, tables, out=out, as_json=as_json, figures=figures)


def _save_scans(findings: Findings, out: Path) -> None:
    """Save each step's scan and the fingerprint, and remove those of an earlier run."""
    findings.scan.save(out / "scan.json")
    for earlier in out.glob("step-[0-9]*.json"):
        earlier.unlink()
    for step, scanned in enumerate(findings.search.boards[1:] if findings.search else (), 2):
        scanned.save(out / f"step-{step}.json")
    if findings.fingerprint:
        findings.fingerprint.save(out / "fingerprint.json")
    else:
        (out / "fingerprint.json").unlink(missing_ok=True)


def _ranking(scanned: Scan, options: ScanOptions, top: int) -> list[dict[str, Any]]:
    names = [
        name for name in get_args(Score) if not missing_for_score(name, scanned.probe, scanned.rank)
    ]
    scores = {name: scanned.scores(name) for name in names}
    return [
        {
            "head": head,
            "scores": {name: by_head[head] for name, by_head in scores.items()},
            "interval": scanned.interval(head, options.score, seed=options.seed),
        }
        for head in scanned.top(top, options.score)
    ]


def _step(scanned: Scan, score: Score, top: int) -> list[dict[str, Any]]:
    scores = scanned.scores(score)
    return [{"head": head, "score": scores[head]} for head in scanned.top(top, score)]


def _ranking_table(ranking: list[dict[str, Any]], scanned: Scan, score: Score) -> Table:
    rows = [
        {
            "layer.head": label([entry["head"]]),
            score: f"{entry['scores'][score]:.3g}",
            "95% interval": entry["interval"] and "{:.3g} to {:.3g}".format(*entry["interval"]),
            **{name: f"{value:.3g}" for name, value in entry["scores"].items()},
        }
        for entry in ranking
    ]
    title = (
        f"{len(scanned.heads)} heads, each ablated alone ({scanned.mode}) on "
        f"{len(scanned.probe.prompts)} prompts in the template {scanned.probe.template!r}:"
    )
    return _table(rows, title=title)


def knockout_table(knockout: Knockout, *, title: str, footer: str = "") -> Table:
    """A row for each size of group."""
    rows = [
        {
            "ablated": f"+ {label(outcome.heads[-1:])}" if size else "none",
            "rate": _percent(outcome.rate),
            "95% interval": outcome.interval and "{:.0%} to {:.0%}".format(*outcome.interval),
            "random heads": _percent(knockout.random_mean(size, "rate")),
            "controls": _percent(outcome.control_rate),
            "kl": _number(outcome.kl),
            "kl, random heads": _number(knockout.random_mean(size, "kl")),
            "kl, controls": _number(outcome.control_kl),
        }
        for size, outcome in enumerate(knockout.found)
    ]
    return _table(rows, title=title, footer=footer)


def replies_table(examples: list[dict[str, Any]]) -> Table:
    """A few prompts, each with the replies of two or more versions of the model."""

    def shortened(text: Prompt) -> str:
        words = " ".join(str(text if isinstance(text, str) else text[-1]["content"]).split())
        return words if len(words) <= _SHOWN_CHARACTERS else f"{words[:_SHOWN_CHARACTERS]}…"

    rows = []
    for example in examples:
        (_, prompt), *replies = example.items()
        for index, (version, reply) in enumerate(replies):
            rows.append(("" if index else shortened(prompt), version, shortened(reply)))
    return Table(("prompt", "model", "reply"), rows, title="A few of the model's greedy replies:")


def _conclusion(findings: Findings) -> str:
    knockout, size = findings.knockout, len(findings.knockout.found) - 1
    if knockout.found[0].rate is None:
        text = (
            "Ships does not say which way the model moved. For a rate, add --target or --phrases."
        )
    elif knockout.found[0].rate == 0:
        advice = advice_if_never_shown(findings.scan.probe)
        text = f"The intact model never shows the behaviour. {advice}"
    elif knockout.halved_at is None:
        text = f"The rate has not halved after head {size}."
    else:
        text = f"The rate has halved after head {knockout.halved_at}."
    if findings.held_out:
        return f"{text} This table is from the held-out prompts."
    return f"{text} These prompts also chose the heads: for a fairer test, add --held-out 0.5."


def report_overlap(
    scans: tuple[Scan, Scan], score: Score, found: Overlap, *, out: Path | None, as_json: bool
) -> None:
    """The shared heads, beside chance."""
    data = {"score": score, **asdict(found)}
    row = {
        "shared": f"{len(found.shared)} of {found.top}",
        "by chance": f"{found.expected:.2g}",
        "p": f"{found.p_value:.2g}",
        "Jaccard": f"{found.jaccard:.2f}",
        "rank correlation": _number(found.rank_correlation),
    }
    footer = f"In both: {label(found.shared) or 'none'}."
    table = _table([row], title=f"The top heads by {score}:", footer=footer)
    figures = {"compare.png": partial(plot_overlap, *scans, score, found)}
    finish(COMPARE, data, [table], out=out, as_json=as_json, figures=figures)


def report_check(model: str, check: Check, *, out: Path | None, as_json: bool) -> None:
    """Each head's score then and now, and the verdict."""
    data = {"model": model, "verdict": check.verdict, **asdict(check)}
    before, after = (
        [taken.intact, *taken.each, taken.together] for taken in (check.before, check.after)
    )
    rows = {was.heads: _change(was, now) for was, now in zip(before, after, strict=True)}
    footer = {
        "pass": f"Passed: the heads' effect is {ratio_text(check)} of what it was.",
        "fail": f"FAILED: {', and '.join(check.faults)}.",
        "undecided": f"Undecided: {', and '.join(check.missing)}.",
    }[check.verdict]
    examples = [
        {"prompt": prompt, **({"then": then} if then is not None else {}), "now": now}
        for prompt, (now, then) in zip(
            check.after.probe.prompts,
            zip_longest(check.after.replies, check.before.replies[: len(check.after.replies)]),
            strict=False,
        )
    ]
    tables = [_table(list(rows.values())), replies_table(examples), footer]
    finish(CHECK, data, tables, out=out, as_json=as_json)


def ratio_text(check: Check) -> str:
    """The share of the heads' effect that is left, with its interval if it has one."""
    low, high = check.interval or (0, 0)
    return f"{check.ratio:.2f}" + (f" ({low:.2f} to {high:.2f})" if low < high else "")


def _change(was: Outcome, now: Outcome) -> dict[str, str | None]:
    return {
        "ablated": label(was.heads) or "none",
        "margin's fall then": _number(fmean(was.falls) if was.falls else None),
        "margin's fall now": _number(fmean(now.falls)),
        "kl then": _number(was.kl),
        "kl now": _number(now.kl),
        "rate then": _percent(was.rate),
        "rate now": _percent(now.rate),
        "controls then": _percent(was.control_rate),
        "controls now": _percent(now.control_rate),
    }


def _table(rows: list[dict[str, Any]], **paragraphs: str) -> Table:
    """A table without the columns that were not measured."""
    header = [name for name, value in rows[0].items() if value is not None]
    return Table(header, [[row[name] for name in header] for row in rows], **paragraphs)


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.3g}"
