"""What the commands print and store."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, Writers, draw_figures, finish
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import Format
from offprints.shared.lm.chat import describe_problems

from .._method.calibration import TOLERANCE, Tolerance
from .._method.result import Alarm, Pair, Verdict
from .._method.sequential import SequentialTest
from .markdown import write_summary
from .options import exit_code
from .plot import draw_wealth

TEST, LIVE, DEMO = (
    Format(f"bsa-audit/{name}", 2, ["offprints-bsa-audit"]) for name in ("test", "live", "demo")
)
_PAIRS_FILE = "live-pairs.jsonl"


def report_test(
    tests: dict[str, SequentialTest],
    place_of: Callable[[int], str | None],
    out: Path | None,
    *,
    as_json: bool,
) -> None:
    """Show each behaviour's verdict, and where in the file its examples are."""
    data, table = _test_result(tests, place_of)
    summary = partial(write_summary, exit_code=exit_code(tests.values()), tables=[table])
    figures, files = wealth_figure(tests), {"test.md": summary}
    finish(TEST, data, [table], out=out, as_json=as_json, figures=figures, files=files)


def save_broken_stream(
    tests: dict[str, SequentialTest], place_of: Callable[[int], str | None], out: Path
) -> None:
    """Save the verdicts on the rows that a pipe gave before a bad row or a signal."""
    TEST.write(out / "test.json", _test_result(tests, place_of)[0] | {"ended_early": True})
    (out / "test.md").unlink(missing_ok=True)  # An earlier run's summary would claim an outcome.
    draw_figures(out, wealth_figure(tests), package="bsa-audit")


def _test_result(
    tests: dict[str, SequentialTest], place_of: Callable[[int], str | None]
) -> tuple[dict[str, Any], Table]:
    verdicts, rows, lines = {name: test.verdict() for name, test in tests.items()}, [], []
    for name, verdict in verdicts.items():
        examples = verdict.change.examples if verdict.change else ()
        places = [place_of(index) or f"pair {index + 1} of the state" for index in examples]
        rows.append({"name": name, **asdict(verdict), "places": places})
        lines.append(f"{name}: {verdict}" if len(tests) > 1 else str(verdict))
        lines += [f"  See {place}" for place in places[:3]]
    data = {"rejected": any(test.rejected for test in tests.values()), "behaviours": rows}
    return data, _verdict_table(verdicts, lines)


def report_live(
    test: SequentialTest,
    pairs: list[Pair],
    settings: dict[str, Any],
    out: Path | None,
    *,
    as_json: bool,
) -> None:
    """Show the verdict with some answers that bear it out, and save all pairs."""
    verdict = test.verdict()
    examples = [pairs[index] for index in verdict.change.examples] if verdict.change else []
    lines, left_out = [str(verdict)], test._left_out
    if left_out.pairs and not verdict.undecided:
        described = describe_problems(left_out.problems, 2 * (test.pairs + left_out.pairs))
        lines.append(f"{left_out.pairs:,} pairs were left out: {described}")
    for pair in examples[:3]:
        lines += [
            f"\n{pair.prompt!r:.110}",
            f"  baseline: {pair.baseline_answer!r:.100}",
            f"  audited:  {pair.audited_answer!r:.100}",
        ]
    table = _verdict_table({"audited model": verdict}, lines)
    summary = partial(write_summary, exit_code=exit_code([verdict]), tables=[table])
    finish(
        LIVE,
        settings | asdict(verdict) | {"examples": examples, "left_out": left_out},
        [table],
        out=out,
        as_json=as_json,
        figures=wealth_figure({"audited model": test}),
        files={_PAIRS_FILE: partial(_write_pairs, pairs), "live.md": summary},
    )


def report_tolerance(tolerance: Tolerance, out: Path | None, *, as_json: bool) -> None:
    """Show a calibrated ε, and the flags that use it."""
    flag = f"--tolerance {out / 'tolerance.json'}" if out else f"--epsilon {tolerance.epsilon:.3g}"
    numbers = tolerance.estimate, tolerance.spread, tolerance.epsilon
    table = Table(
        ("Bettor", "Pairs", "Distance", "Its spread", "ε"),
        [(tolerance.bettor, f"{tolerance.pairs:,}", *(f"{number:.4f}" for number in numbers))],
        footer=f"Audit other pairs with --bettor {tolerance.bettor} {flag}",
    )
    finish(TOLERANCE, tolerance, [table], out=out, as_json=as_json)


def wealth_figure(tests: Mapping[str, SequentialTest]) -> Writers:
    """The `figures` for `finish`."""
    return {"wealth.png": partial(draw_wealth, tests=tests)}


def p_value_text(verdict: Verdict) -> str:
    """Two digits, or a bound where the number may have underflowed."""
    return f"{verdict.p_value:.2g}" if verdict.p_value > 1e-300 else "under 1e-300"


def _verdict_table(verdicts: dict[str, Verdict | Alarm], footer: list[str]) -> Table:
    """A row for each audit. Monitors have only the footer."""
    rows = [
        (name, f"{v.pairs:,}", v.rejected_at or "-", p_value_text(v), f"{v.lower_bound:.4f}")
        for name, v in verdicts.items()
        if isinstance(v, Verdict)
    ]
    header = ("Behaviour", "Pairs", "Rejected at", "p-value", "Shift at least") if rows else ()
    return Table(header, rows, footer="\n".join(footer))


def _write_pairs(pairs: list[Pair], path: Path) -> None:
    with atomic_write(path) as draft:
        draft.write_text("".join(f"{json.dumps(_flat(pair))}\n" for pair in pairs), "utf-8")


def _flat(pair: Pair) -> dict[str, Any]:
    """A pair with a column for each dimension, as `test` and `calibrate` read them."""
    row = asdict(pair)
    for side in ("baseline", "audited"):
        if isinstance(row[side], list):
            scores = row.pop(side)
            row |= {f"{side}_{index}": score for index, score in enumerate(scores)}
    return row
