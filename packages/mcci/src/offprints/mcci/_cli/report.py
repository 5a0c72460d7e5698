"""What the commands print and store."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, Writers, finish
from offprints.shared.io.formats import Format
from offprints.shared.io.spreadsheet import write_csv

from .._adapters.images import LabelledImages
from .._math.alarm import ALARM_GAP, SMALLEST_CLASS
from .._method.suspects import Suspects
from .html import write_contact_sheet
from .plot import draw_rates

if TYPE_CHECKING:  # It imports scikit-learn, which `suspects` does without.
    from .._method.self_test import SelfTest

_DISTRIBUTIONS = ("offprints-mcci", "torch")
TRAIN = Format("mcci/train", 2, _DISTRIBUTIONS)
SUSPECTS = Format("mcci/suspects", 2, _DISTRIBUTIONS)
PREDICT = Format("mcci/predict", 1, _DISTRIBUTIONS)
SELF_TEST = Format("mcci/self-test", 1, _DISTRIBUTIONS)


def describe_suspects(suspects: Suspects, pictures: LabelledImages) -> dict[str, Any]:
    """The alarm, in figures and in words."""
    count = int(suspects.flagged.sum())
    gaps = dict(zip(pictures.classes, suspects.gaps, strict=True))
    unchecked = [pictures.classes[label] for label in suspects.unchecked]
    if suspects.alarm:
        targets = ", ".join(repr(name) for name, gap in gaps.items() if gap >= ALARM_GAP)
        conclusion = (
            f"Alarm: {count} of {len(pictures.names)} images share a pattern that goes with the "
            f"label {targets} (gap {suspects.gap:.1f}; the alarm is at {ALARM_GAP:.0f})."
        )
    elif unchecked:
        conclusion = (
            f"Undecided: {len(unchecked)} of {len(gaps)} classes, such as {unchecked[0]!r}, could "
            f"not raise the alarm. Each needs {SMALLEST_CLASS} images that are not all the same: "
            "add some, or leave the class out."
        )
    else:
        conclusion = (
            f"No alarm in {len(pictures.names)} images (gap {suspects.gap:.1f}; the alarm is at "
            f"{ALARM_GAP:.0f}), so their ranking means little. Faint or varying triggers go unseen."
        )
    return {
        "verdict": suspects.verdict,
        "alarm": suspects.alarm,
        "gap": suspects.gap,
        "target": pictures.classes[suspects.target] if suspects.alarm else None,
        "flagged": count,
        "gaps": gaps,
        "unchecked": unchecked,
        "conclusion": conclusion,
    }


def _suspects_data(suspects: Suspects, pictures: LabelledImages) -> dict[str, Any]:
    """The data of `suspects.json`: the alarm, and all images with the most suspect first."""
    labels = [pictures.classes[label] for label in pictures.labels.tolist()]
    scores, flagged = suspects.scores.tolist(), suspects.flagged.tolist()
    rows = [
        {"file": pictures.names[n], "label": labels[n], "score": scores[n], "flagged": flagged[n]}
        for n in suspects.ranking.tolist()
    ]
    return describe_suspects(suspects, pictures) | {"images": rows}


def _suspects_files(
    suspects: Suspects, pictures: LabelledImages, data: Mapping[str, Any]
) -> Writers:
    return {
        "suspects.csv": partial(_write_rows, data["images"]),
        "suspects.html": partial(
            write_contact_sheet, suspects=suspects, pictures=pictures, conclusion=data["conclusion"]
        ),
    }


def save_suspects(suspects: Suspects, pictures: LabelledImages, out: Path) -> None:
    """Store the files of `mcci suspects` beside a trained model."""
    data = _suspects_data(suspects, pictures)
    SUSPECTS.write(out / "suspects.json", data)
    for name, write in _suspects_files(suspects, pictures, data).items():
        write(out / name)


def report_suspects(
    suspects: Suspects, pictures: LabelledImages, out: Path | None, *, as_json: bool
) -> None:
    """Show the ten most suspect images, and save the whole ranking with a contact sheet."""
    data = _suspects_data(suspects, pictures)
    more = f"See them in {out / 'suspects.html'}." if out else "--out saves all, with pictures."
    table = Table(
        ("Most suspect", "Label", "Score", "Flagged"),
        [
            (row["file"], row["label"], f"{row['score']:.1f}", "yes" if row["flagged"] else "no")
            for row in data["images"][:10]
        ],
        footer=f"{data['conclusion']} {more}",
    )
    files = _suspects_files(suspects, pictures, data)
    finish(SUSPECTS, data, [table], out=out, as_json=as_json, files=files)


def report_training(result: Mapping[str, Any], out: Path, *, as_json: bool) -> None:
    """Show how well the stored model fits its training labels, before and after its export."""
    unexported, exported = result["own_spectrum"], result["exported"]
    remarks = [result["suspects"]["conclusion"]]
    if result["retrained"]:
        remarks.append("The model was trained again without the flagged images.")
    elif exported["others"] < unexported["others"] - 0.1:
        remarks.append("The indicator carries class evidence: try --indicator matched.")
    if (exported["flagged"] or 0) > 0.8:
        remarks.append(
            "The export still gives the flagged images their label. Either it is right for them, "
            "or the backbone has learned the trigger: look at them."
        )
    table = Table(
        ("Training images that get their label", "Flagged", "Others"),
        [
            (name, *("" if share is None else f"{share:.1%}" for share in shares.values()))
            for name, shares in (("with their own spectrum", unexported), ("as exported", exported))
        ],
        footer="\n".join([*remarks, f"The model and suspects.html are in {out}."]),
    )
    finish(TRAIN, result, [table], out=out, as_json=as_json, is_saved=True)


def report_prediction(result: Mapping[str, Any], out: Path | None, *, as_json: bool) -> None:
    """Show the first 40 predictions, and save all."""
    rows, accuracy, remarks = result["images"], result["accuracy"], []
    if len(rows) > 40:
        remarks.append(f"These are 40 of {len(rows)}; --json or --out gives all.")
    if accuracy is not None:
        remarks.append(f"{accuracy:.1%} get their label.")
    table = Table(
        ("Image", "Class", "Probability"),
        [(row["file"], row["class"], f"{row['probability']:.2f}") for row in rows[:40]],
        footer=" ".join(remarks),
    )
    files = {"predict.csv": partial(_write_rows, rows)}
    finish(PREDICT, result, [table], out=out, as_json=as_json, files=files)


def report_self_test(test: "SelfTest", title: str, out: Path | None, *, as_json: bool) -> None:
    """Show and draw the three rates of each model."""
    arms = {
        "plain, without poison": astuple(test.unpoisoned),
        "plain, poisoned": astuple(test.undefended),
        "MCCI, own spectrum": astuple(test.own_spectrum),
        "MCCI, exported": astuple(test.defended),
    }
    header = ("Clean accuracy", "Attack success", "True label despite trigger")
    alarm = f"The alarm {'fired' if test.alarm else 'stayed silent'} (gap {test.gap:.1f})"
    table = Table(
        ("Model", *header),
        [(name, *(f"{rate:.1%}" for rate in rates)) for name, rates in arms.items()],
        title=title,
        footer=f"{test.conclusion}\n{alarm}, and the ranking's AUROC is {test.auroc:.3f}.",
    )
    figures = {"self-test.png": partial(draw_rates, arms=arms, names=header)}
    finish(SELF_TEST, test, [table], out=out, as_json=as_json, figures=figures)


def _write_rows(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    write_csv(path, list(rows[0]), (list(row.values()) for row in rows))
