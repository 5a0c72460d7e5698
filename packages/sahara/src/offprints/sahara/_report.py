"""What the commands print and save."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

from ._board import DISTRIBUTIONS, SCAN, Scan, lack_of
from ._fingerprint import Check
from ._job import Findings
from ._knockout import Knockout, Outcome
from ._names import Score, label
from ._options import Study
from ._overlap import Overlap

FINDINGS, COMPARE, CHECK, DEMO = (
    Format(f"sahara/{name}", 1, DISTRIBUTIONS) for name in ("findings", "compare", "check", "demo")
)


def report_findings(
    model: str, findings: Findings, study: Study, *, top: int, out: Path | None, as_json: bool
) -> None:
    """The best heads, and what ablating them does."""
    board, knockout, search = findings.board, findings.knockout, findings.search
    data = {
        "model": model,
        "score": study.score,
        "top": _ranking(board, study, top),
        "heads": knockout.found[-1].heads,
        "steps": search and [_step(own, study.score, top) for own in search.boards],
        "held_out": findings.held_out,
        "knockout": knockout,
        "halved_at": knockout.halved_at,
    }
    if out:
        _save(findings, data, study.score, out)
    if as_json:
        return print_json(FINDINGS.document(data))
    _print_ranking(data["top"], board, study.score)
    title = f"The top {len(knockout.found) - 1} heads, ablated together:"
    if search:
        scores = ", ".join(f"{value:.3g}" for value in search.scores)
        title = f"Sahara's group, whose {study.score} after each step was {scores}:"
    print_knockout(knockout, title=title, footer=_reading(findings))


def _save(findings: Findings, data: dict[str, Any], score: Score, out: Path) -> None:
    findings.board.save(out / "scan.json")
    for earlier in out.glob("step-[0-9]*.json"):
        with suppress(InputError):  # Only a search's own are removed.
            SCAN.read(earlier)
            earlier.unlink()
    for step, board in enumerate(findings.search.boards[1:] if findings.search else (), 2):
        board.save(out / f"step-{step}.json")
    if findings.fingerprint:
        findings.fingerprint.save(out / "fingerprint.json")
    elif (out / "fingerprint.json").exists():
        note(f"{out / 'fingerprint.json'} is kept, and belongs to an earlier run.")
    FINDINGS.write(out / "findings.json", data)
    if can_plot("sahara"):
        from ._plot import plot_heads

        plot_heads(out / "heads.png", findings.board, score, findings.knockout)


def _ranking(board: Scan, study: Study, top: int) -> list[dict[str, Any]]:
    names = [name for name in get_args(Score) if not lack_of(name, board.probe, board.rank)]
    scores = {name: board.scores(name) for name in names}
    return [
        {
            "head": head,
            "scores": {name: own[head] for name, own in scores.items()},
            "interval": board.interval(head, study.score, seed=study.seed),
        }
        for head in board.top(top, study.score)
    ]


def _step(board: Scan, score: Score, top: int) -> list[dict[str, Any]]:
    scores = board.scores(score)
    return [{"head": head, "score": scores[head]} for head in board.top(top, score)]


def _print_ranking(ranking: list[dict[str, Any]], board: Scan, score: Score) -> None:
    rows = [
        {
            "layer.head": label([own["head"]]),
            score: f"{own['scores'][score]:.3g}",
            "95% interval": own["interval"] and "{:.3g} to {:.3g}".format(*own["interval"]),
            **{name: f"{value:.3g}" for name, value in own["scores"].items()},
        }
        for own in ranking
    ]
    title = (
        f"{len(board.heads)} heads, each ablated alone ({board.mode}) on "
        f"{len(board.probe.prompts)} prompts in the template {board.probe.template!r}:"
    )
    _print_rows(rows, title=title)


def print_knockout(knockout: Knockout, *, title: str, footer: str = "") -> None:
    """A row for each size of group."""
    rows = [
        {
            "ablated": f"+ {label(own.heads[-1:])}" if size else "none",
            "rate": _percent(own.rate),
            "95% interval": own.interval and "{:.0%} to {:.0%}".format(*own.interval),
            "random heads": _percent(knockout.random_mean(size, "rate")),
            "controls": _percent(own.control_rate),
            "kl": _number(own.kl),
            "kl, random heads": _number(knockout.random_mean(size, "kl")),
            "kl, controls": _number(own.control_kl),
        }
        for size, own in enumerate(knockout.found)
    ]
    _print_rows(rows, title=title, footer=footer)


def _reading(findings: Findings) -> str:
    knockout, size = findings.knockout, len(findings.knockout.found) - 1
    if knockout.found[0].rate is None:
        text = (
            "Ships does not say which way the model moved. For a rate, add --target or --phrases."
        )
    elif knockout.found[0].rate == 0:
        text = "The intact model never shows the behaviour. Check the template, target and phrases."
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
    if out:
        COMPARE.write(out / "compare.json", data)
        if can_plot("sahara"):
            from ._plot import plot_overlap

            plot_overlap(out / "compare.png", *scans, score, found)
    if as_json:
        return print_json(COMPARE.document(data))
    row = {
        "shared": f"{len(found.shared)} of {found.top}",
        "by chance": f"{found.expected:.2g}",
        "p": f"{found.p_value:.2g}",
        "Jaccard": f"{found.jaccard:.2f}",
        "rank correlation": _number(found.rank_correlation),
    }
    footer = f"In both: {label(found.shared) or 'none'}."
    _print_rows([row], title=f"The top heads by {score}:", footer=footer)


def report_check(model: str, check: Check, *, out: Path | None, as_json: bool) -> None:
    """Each head's score then and now, and the verdict."""
    data = {"model": model, **asdict(check)}
    if out:
        CHECK.write(out / "check.json", data)
    if as_json:
        return print_json(CHECK.document(data))
    before, after = ([own.intact, *own.each, own.together] for own in (check.before, check.after))
    rows = {was.heads: _change(was, now) for was, now in zip(before, after, strict=True)}
    verdict = f"Passed: together the heads score {check.ratio:.2f} of what they did."
    footer = verdict if check else f"FAILED: {', and '.join(check.faults)}."
    _print_rows(list(rows.values()), footer=footer)


def _change(was: Outcome, now: Outcome) -> dict[str, str | None]:
    return {
        "ablated": label(was.heads) or "none",
        "kl then": _number(was.kl),
        "kl now": _number(now.kl),
        "rate then": _percent(was.rate),
        "rate now": _percent(now.rate),
        "controls then": _percent(was.control_rate),
        "controls now": _percent(now.control_rate),
    }


def _print_rows(rows: list[dict[str, Any]], **paragraphs: str) -> None:
    """A table without the columns that were not measured."""
    header = [name for name, value in rows[0].items() if value is not None]
    print_table(header, [[row[name] for name in header] for row in rows], **paragraphs)


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.3g}"
