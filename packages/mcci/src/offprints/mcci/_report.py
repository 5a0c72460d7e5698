"""What the commands print and store."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import Format

from ._folder import Pictures
from ._groups import ALARM
from ._sheet import write_sheet
from ._suspects import Suspects

if TYPE_CHECKING:
    from ._self_test import SelfTest

TRAIN, SUSPECTS, PREDICT, SELF_TEST = (
    Format(f"mcci/{name}", 1, ("offprints-mcci", "torch"))
    for name in ("train", "suspects", "predict", "self-test")
)


def describe_suspects(suspects: Suspects, pictures: Pictures) -> dict[str, Any]:
    """The alarm, in figures and in words."""
    count, gaps = (
        int(suspects.flagged.sum()),
        dict(zip(pictures.classes, suspects.gaps, strict=True)),
    )
    if suspects.alarm:
        targets = ", ".join(repr(name) for name, gap in gaps.items() if gap >= ALARM)
        conclusion = (
            f"Alarm: {count} of {len(pictures.names)} images share a pattern that goes with the "
            f"label {targets} (gap {suspects.gap:.1f}; the alarm is at {ALARM:.0f})."
        )
    else:
        conclusion = (
            f"No alarm in {len(pictures.names)} images (gap {suspects.gap:.1f}; the alarm is at "
            f"{ALARM:.0f}), so their ranking means little. Faint or varying triggers go unseen."
        )
    return {
        "alarm": suspects.alarm,
        "gap": suspects.gap,
        "target": pictures.classes[suspects.target] if suspects.alarm else None,
        "flagged": count,
        "gaps": gaps,
        "conclusion": conclusion,
    }


def _ranked(suspects: Suspects, pictures: Pictures) -> list[dict[str, Any]]:
    labels, scores, flagged = (
        pictures.subfolders,
        suspects.scores.tolist(),
        suspects.flagged.tolist(),
    )
    return [
        {"file": pictures.names[n], "label": labels[n], "score": scores[n], "flagged": flagged[n]}
        for n in suspects.ranking.tolist()
    ]


def save_suspects(suspects: Suspects, pictures: Pictures, out: Path) -> None:
    """The ranking as JSON and CSV, and the contact sheet."""
    about, rows = describe_suspects(suspects, pictures), _ranked(suspects, pictures)
    SUSPECTS.write(out / "suspects.json", about | {"images": rows})
    _write_csv(out / "suspects.csv", rows)
    write_sheet(out / "suspects.html", suspects, pictures, about["conclusion"])


def report_suspects(
    suspects: Suspects, pictures: Pictures, out: Path | None, *, as_json: bool
) -> None:
    about, rows = describe_suspects(suspects, pictures), _ranked(suspects, pictures)
    if out:
        save_suspects(suspects, pictures, out)
    if as_json:
        return print_json(SUSPECTS.document(about | {"images": rows}))
    more = f"See them in {out / 'suspects.html'}." if out else "--out saves all, with pictures."
    print_table(
        ("Most suspect", "Label", "Score", "Flagged"),
        [
            (row["file"], row["label"], f"{row['score']:.1f}", "yes" if row["flagged"] else "no")
            for row in rows[:10]
        ],
        footer=f"{about['conclusion']} {more}",
    )


def report_training(result: Mapping[str, Any], out: Path, *, as_json: bool) -> None:
    if as_json:
        return print_json(TRAIN.document(result))
    own, exported = result["own_spectrum"], result["exported"]
    remarks = [result["suspects"]["conclusion"]]
    if result["retrained"]:
        remarks.append("The model was trained again without the flagged images.")
    elif exported["others"] < own["others"] - 0.1:
        remarks.append("The indicator carries class evidence: try --indicator matched.")
    if (exported["flagged"] or 0) > 0.8:
        remarks.append(
            "The export still gives the flagged images their label. Either it is right for them, "
            "or the backbone has learned the trigger: look at them."
        )
    print_table(
        ("Training images that get their label", "Flagged", "Others"),
        [
            (name, *("" if share is None else f"{share:.1%}" for share in shares.values()))
            for name, shares in (("with their own spectrum", own), ("as exported", exported))
        ],
        footer="\n".join([*remarks, f"The model and suspects.html are in {out}."]),
    )


def report_prediction(result: Mapping[str, Any], out: Path | None, *, as_json: bool) -> None:
    rows, accuracy = result["images"], result["accuracy"]
    if out:
        PREDICT.write(out / "predict.json", result)
        _write_csv(out / "predict.csv", rows)
    if as_json:
        return print_json(PREDICT.document(result))
    remarks = [f"These are 40 of {len(rows)}; --json or --out gives all."] * (len(rows) > 40)
    if accuracy is not None:
        remarks.append(f"{accuracy:.1%} get the class of their folder.")
    print_table(
        ("Image", "Class", "Probability"),
        [(row["file"], row["class"], f"{row['probability']:.2f}") for row in rows[:40]],
        footer=" ".join(remarks),
    )


def report_self_test(test: "SelfTest", title: str, out: Path | None, *, as_json: bool) -> None:
    arms = {
        "plain, without poison": astuple(test.unpoisoned),
        "plain, poisoned": astuple(test.undefended),
        "MCCI, own spectrum": astuple(test.own_spectrum),
        "MCCI, exported": astuple(test.defended),
    }
    header = ("Clean accuracy", "Attack success", "True label despite trigger")
    if out:
        SELF_TEST.write(out / "self-test.json", test)
        if can_plot("mcci"):
            from ._plot import draw_rates

            draw_rates(out / "self-test.png", arms, header)
    if as_json:
        return print_json(SELF_TEST.document(test))
    alarm = f"The alarm {'fired' if test.alarm else 'stayed silent'} (gap {test.gap:.1f})"
    print_table(
        ("Model", *header),
        [(name, *(f"{rate:.1%}" for rate in rates)) for name, rates in arms.items()],
        title=title,
        footer=f"{test.conclusion}\n{alarm}, and the ranking's AUROC is {test.auroc:.3f}.",
    )


def _write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        # A spreadsheet would run a file name such as =1+1.png as a formula.
        formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if formula else value

    with atomic_write(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(cell, row.values()) for row in rows)])
