"""The command `gsbak`. Torch is imported inside the commands, so that --help is quick."""

import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators
from cyclopts.types import PositiveFloat

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, Switch, up_to
from offprints.shared.cli.output import check_outside, saves
from offprints.shared.errors import InputError

from .._method.limits import MOST_IN_A_BATCH, MOST_QUERIES
from .options import PICTURES, ModelFlags, Options

app = make_app("gsbak", "Measure how small a change rewrites your classifier's top K.")
_Share = Annotated[float, Parameter(validator=validators.Number(gte=0, lt=1))]
_Budget = Annotated[int, up_to(MOST_QUERIES)]


@app.command
@saves("audit.json", "audit.png", "report.html", PICTURES, has_own_key=True)
def audit(
    *,
    classifier: ModelFlags = ModelFlags(),
    images: Path,
    labels: Path | None = None,
    folder_labels: Switch = False,
    budget: _Budget = 2000,
    options: Options = Options(),
    radius: PositiveFloat | None = None,
    max_share: _Share = 0,
    out: Path | None = None,
    overwrite: Switch = False,
    batch_size: Annotated[int, up_to(MOST_IN_A_BATCH)] = 40,
    max_hours: PositiveFloat = 4,
    json: Json = False,
) -> int:
    """Search each image for the smallest change that rewrites the model's top k.

    Args:
        images: A folder of pictures, or Parquet with embedded images and perhaps a column label.
            It is only read.
        labels: A table with the columns file and label, and a row for each true label.
        folder_labels: Take each image's true label from the name of its subfolder.
        budget: The most queries for each image.
        radius: A gate: the exit code is 1 if too many images fall to a change of this L2 norm,
            and 3 if the budget is too small to tell.
        max_share: The share of the images that may fall within --radius.
        out: A folder for the result and a report. The same command resumes in it, also with a
            larger budget.
        overwrite: Replace the results of another model or other options in --out.
        batch_size: The most images in one call of the model.
        max_hours: A run that would take longer is refused.
    """
    from offprints.shared.io.folders import files_under
    from offprints.shared.io.image_sets import open_images
    from offprints.shared.io.images import is_image_file

    _check_out(out, images)
    classifier.check()
    _check_flags(options, radius, max_share)
    if labels and folder_labels:
        raise InputError("--labels and --folder-labels both give the labels. Choose one.")
    pictures = open_images(images)

    from .commands import Audit, run_audit
    from .inputs import load_model, read_samples

    with redirect_stdout(sys.stderr):  # What the user's function prints is no result.
        loaded = load_model(classifier, pictures, options.image_size)
    # A folder's subfolders need not be classes, but a table's column `label` is.
    is_table = not images.is_dir() or not any(map(is_image_file, files_under(images)))
    own_labels = folder_labels or (is_table and any(x is not None for x in pictures.labels))
    samples = read_samples(pictures, labels, loaded, options, own_labels=own_labels)
    verdict = run_audit(
        Audit(loaded, options, budget, batch_size, out),
        samples,
        radius=radius,
        max_share=max_share,
        max_hours=max_hours,
        overwrite=overwrite,
        as_json=json,
    )
    return {"failed": 1, "undecided": 3}.get(verdict, 0)


@app.command
@saves("demo.json", "report.html")
def demo(
    *, budget: _Budget = 1000, out: Path | None = None, seed: Seed = 0, json: Json = False
) -> None:
    """Change resnet18's answer on a photo with both presets, and with random noise.

    Args:
        budget: The queries of each search.
        out: A folder for the result and a report with pictures.
        seed: For the probes.
    """
    from .demo import run_demo
    from .report import report_demo

    report_demo(*run_demo(budget, seed), out, as_json=json)


def _check_flags(options: Options, radius: float | None, max_share: float) -> None:
    for name, value in (("radius", radius), ("max-share", max_share), ("margin", options.margin)):
        if not math.isfinite(value or 0):
            raise InputError(f"--{name} is {value}. Give a finite number.")
    if radius and options.eight_bit and radius < 1 / 255:
        raise InputError(
            f"--radius is {radius:g}, and no 8-bit change is under {1 / 255:.5f}, so the gate "
            "could not fail. Raise it."
        )
    if max_share and radius is None:
        raise InputError("--max-share belongs to the gate. Add --radius.")
    if (count := len(options.targets)) and count != options.k:
        raise InputError(f"--k is {options.k}, but --targets lists {count}. Add --k {count}.")


def _check_out(out: Path | None, images: Path) -> None:
    check_outside(out, images)
    if out and images.resolve().is_relative_to(out.resolve() / "adversarial"):
        raise InputError(f"--out {out} would write among the images. Choose another folder.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
