"""What the commands print and store."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import Format

from ._calibration import TOLERANCE, Tolerance
from ._live import Pair
from ._sequential import SequentialTest
from ._verdict import Alarm, Verdict

TEST, LIVE, DEMO = (
    Format(f"bsa-audit/{name}", 1, ["offprints-bsa-audit"]) for name in ("test", "live", "demo")
)


def report(
    kind: Format,
    tests: dict[str, SequentialTest],
    data: dict[str, Any],
    out: Path | None,
    *,
    as_json: bool,
) -> None:
    """Store the result and its figure, and print it if it is wanted as JSON."""
    if out:
        kind.write(out / f"{kind.name.split('/')[1]}.json", data)
        if can_plot("bsa-audit"):
            from ._plot import draw_wealth

            draw_wealth(out / "wealth.png", tests)
    if as_json:
        print_json(kind.document(data))


def p_value_text(verdict: Verdict) -> str:
    return f"{verdict.p_value:.2g}" if verdict.p_value > 1e-300 else "under 1e-300"


def _print_verdicts(verdicts: dict[str, Verdict | Alarm], footer: list[str]) -> None:
    audits = {name: own for name, own in verdicts.items() if isinstance(own, Verdict)}
    print_table(
        ("Behaviour", "Pairs", "Rejected at", "p-value", "Shift at least") if audits else (),
        [
            (name, f"{v.pairs:,}", v.rejected_at or "-", p_value_text(v), f"{v.lower_bound:.4f}")
            for name, v in audits.items()
        ],
        footer="\n".join(footer),
    )


def report_test(
    tests: dict[str, SequentialTest], places: dict[int, str], out: Path | None, *, as_json: bool
) -> None:
    verdicts, rows, lines = {name: test.verdict() for name, test in tests.items()}, [], []
    for name, verdict in verdicts.items():
        examples = verdict.change.examples if verdict.change else ()
        where = [places.get(index, f"pair {index + 1} of the state") for index in examples]
        rows.append({"name": name, **asdict(verdict), "places": where})
        lines.append(f"{name}: {verdict}" if len(tests) > 1 else str(verdict))
        lines += [f"  See {place}" for place in where[:3]]
    data = {"rejected": any(test.rejected for test in tests.values()), "behaviours": rows}
    report(TEST, tests, data, out, as_json=as_json)
    if not as_json:
        _print_verdicts(verdicts, lines)


def check_pairs_file(out: Path | None, prompts: Path) -> None:
    if out and (out / "live-pairs.jsonl").resolve() == prompts.resolve():
        raise InputError(f"{prompts} would be replaced. Give another --out.")


def report_live(
    test: SequentialTest,
    pairs: list[Pair],
    settings: dict[str, Any],
    out: Path | None,
    *,
    as_json: bool,
) -> None:
    verdict = test.verdict()
    examples = [pairs[index] for index in verdict.change.examples] if verdict.change else []
    if out:
        with atomic_write(out / "live-pairs.jsonl") as draft:
            draft.write_text("".join(f"{json.dumps(_flat(pair))}\n" for pair in pairs), "utf-8")
    data = settings | asdict(verdict) | {"examples": examples}
    report(LIVE, {"audited model": test}, data, out, as_json=as_json)
    if not as_json:
        lines = [str(verdict)]
        for pair in examples[:3]:
            lines += [
                f"\n{pair.prompt!r:.110}",
                f"  baseline: {pair.baseline_answer!r:.100}",
                f"  audited:  {pair.audited_answer!r:.100}",
            ]
        _print_verdicts({"audited model": verdict}, lines)


def _flat(pair: Pair) -> dict[str, Any]:
    """With a column for each dimension, as `test` and `calibrate` read them."""
    row = asdict(pair)
    for side in ("baseline", "audited"):
        if isinstance(row[side], list):
            scores = row.pop(side)
            row |= {f"{side}_{index}": score for index, score in enumerate(scores)}
    return row


def report_tolerance(tolerance: Tolerance, out: Path | None, *, as_json: bool) -> None:
    if out:
        tolerance.save(out / "tolerance.json")
    if as_json:
        return print_json(TOLERANCE.document(tolerance))
    flag = f"--tolerance {out / 'tolerance.json'}" if out else f"--epsilon {tolerance.epsilon:.3g}"
    numbers = tolerance.estimate, tolerance.spread, tolerance.epsilon
    print_table(
        ("Bettor", "Pairs", "Distance", "Its spread", "ε"),
        [(tolerance.bettor, f"{tolerance.pairs:,}", *(f"{own:.4f}" for own in numbers))],
        footer=f"Audit other pairs with --bettor {tolerance.bettor} {flag}",
    )
