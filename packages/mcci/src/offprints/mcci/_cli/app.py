"""The command `mcci`. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Device, Json, Overwrite, Seed, Switch
from offprints.shared.cli.output import check_outside, saves
from offprints.shared.errors import InputError

from .._method.config import Indicator, Reference, Trigger
from .options import UNRECORDED, BackboneDtype, ReadOptions, Side, TrainOptions

app = make_app("mcci", "Train a clean classifier from poisoned images, and find those images.")
_EXIT_CODES = {"passed": 0, "failed": 1, "undecided": 3}
_SUSPECTS_FILES = ("suspects.json", "suspects.csv", "suspects.html")
_SELF_TEST_FILES = ("self-test.json", "self-test.png")


def _unrecorded(options: Mapping[str, Any]) -> str | None:
    backbone = options["options.backbone"]
    return None if backbone == "cnn" or backbone.startswith("timm/") else UNRECORDED


@app.command
@saves("train.json", "model.json", "model.safetensors", *_SUSPECTS_FILES, has_own_key=True)
def train(
    images: Path,
    *,
    out: Path,
    options: TrainOptions = TrainOptions(),
    clean: Path | None = None,
    reference: Reference | None = None,
    retrain: Switch = False,
    reading: ReadOptions = ReadOptions(),
    device: Device = None,
    dtype: BackboneDtype = "float32",
    overwrite: Switch = False,
    json: Json = False,
) -> None:
    """Train on images that may be poisoned, and save a classifier that ignores the trigger.

    Args:
        images: A folder with a subfolder for each class, Parquet with embedded images, or a table
            of paths and labels. It is only read.
        out: The folder for the model and the suspects. The same command resumes in it.
        clean: A folder of images that are known to be clean, for the fake indicator.
        reference: The fake indicator: by default the training median, or with --clean the mean
            embedding. The mean spectrum is the paper's.
        retrain: If the alarm fires, train a plain model without the flagged images, and save that.
        overwrite: Start anew, and replace another model in --out.
    """
    check_outside(out, images)
    if options.indicator == "none" and (clean or reference):
        raise InputError("--indicator none has nothing to fake. Leave out --clean and --reference.")
    reference = reference or ("mean-embedding" if clean else "median")
    if reference != "median" and clean is None:
        raise InputError(f"--reference {reference} needs clean images. Add --clean FOLDER.")

    from .commands import run_training
    from .inputs import read_any, read_classes
    from .report import report_training
    from .training_run import TrainingRun

    pictures = read_classes(images, options.image_size, reading)
    known = read_any(clean, pictures.side, reading)[1] if clean else None
    training = TrainingRun.of(pictures, options, device, out, dtype=dtype, overwrite=overwrite)
    result = run_training(
        training,
        pictures,
        out,
        clean=known,
        reference=reference,
        retrain=retrain,
        overwrite=overwrite,
    )
    report_training(result, out, as_json=json)


@app.command
@saves(*_SUSPECTS_FILES)
def suspects(
    images: Path,
    *,
    out: Path | None = None,
    image_size: Side | None = None,
    reading: ReadOptions = ReadOptions(),
    json: Json = False,
) -> int:
    """Rank the images that may be poisoned, with no training.

    The exit code is 1 on an alarm, and 3 if a class has too few images to raise one.

    Args:
        images: A folder with a subfolder for each class, Parquet with embedded images, or a table
            of paths and labels. It is only read.
        out: A folder for the whole ranking and a contact sheet.
        image_size: The side to which images are squeezed. By default their usual one, up to 224.
    """
    check_outside(out, images)

    from .._method.suspects import find_suspects
    from .inputs import read_classes
    from .report import report_suspects

    pictures = read_classes(images, image_size, reading)
    found = find_suspects(pictures)
    report_suspects(found, pictures, out, as_json=json)
    return _EXIT_CODES[found.verdict]


@app.command
@saves("predict.json", "predict.csv")
def predict(
    images: Path,
    *,
    model: Path,
    out: Path | None = None,
    reading: ReadOptions = ReadOptions(),
    device: Device = None,
    dtype: BackboneDtype = "float32",
    json: Json = False,
) -> None:
    """Classify images with a trained model.

    Args:
        images: One image, a folder, Parquet or a table. With labels, the accuracy is given too.
        model: The folder that `train` wrote.
        out: A folder for the predictions, as JSON and CSV.
    """
    check_outside(out, images)

    import torch

    from offprints.shared.devices import choose_device

    from .._method.load import load_classifier
    from .commands import run_prediction
    from .inputs import read_any
    from .report import report_prediction

    plain = load_classifier(model).to(choose_device(device))
    plain.autocast = torch.bfloat16 if dtype == "bfloat16" else None
    result = run_prediction(plain, *read_any(images, plain.image_size, reading))
    report_prediction(result, out, as_json=json)


@app.command
@saves(*_SELF_TEST_FILES, untrusted_cache=_unrecorded)
def self_test(
    images: Path,
    *,
    trigger: Trigger = "blend",
    target: str | None = None,
    rate: Annotated[float, Parameter(validator=validators.Number(gt=0, lt=0.5))] = 0.1,
    options: TrainOptions = TrainOptions(),
    out: Path | None = None,
    reading: ReadOptions = ReadOptions(),
    device: Device = None,
    dtype: BackboneDtype = "float32",
    overwrite: Overwrite = False,
    json: Json = False,
) -> int:
    """Plant a trigger in a copy of your images, and see whether the defence removes it.

    The exit code is 1 if it does not, and 3 if the test cannot tell.

    Args:
        images: A folder with a subfolder for each class, Parquet with embedded images, or a table
            of paths and labels. It is only read.
        trigger: What to plant.
        target: The class that the poisoned images are given. By default the first.
        rate: The share of the training images that are poisoned.
        out: A folder for the result and a figure. The same command resumes in it.
    """
    check_outside(out, images)

    from .commands import run_self_test
    from .inputs import read_classes
    from .report import report_self_test
    from .training_run import TrainingRun

    pictures = read_classes(images, options.image_size, reading, copies=3)
    test = run_self_test(
        TrainingRun.of(pictures, options, device, out, dtype=dtype, overwrite=overwrite),
        pictures,
        trigger,
        target,
        rate,
    )
    title = f"{trigger} on {rate * 100:g}% of the training images, with a fifth of all held out"
    report_self_test(test, title, out, as_json=json)
    return _EXIT_CODES[test.verdict]


@app.command
@saves(*_SELF_TEST_FILES)
def demo(
    *,
    trigger: Trigger = "badnets",
    indicator: Indicator = "matched",
    out: Path | None = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Poison pictures of digits, and train a small network with and without the defence.

    Args:
        trigger: What to plant.
        indicator: A matched filter, a small learned network, the paper's network, or nothing.
        out: A folder for the result and a figure.
        seed: For the pictures, the poison and the training.
    """
    from .commands import run_self_test
    from .demo import EPOCHS, digits_on_photographs
    from .report import report_self_test
    from .training_run import TrainingRun

    pictures = digits_on_photographs(seed)
    options = TrainOptions(indicator=indicator, epochs=EPOCHS, no_flip=True, seed=seed)
    test = run_self_test(TrainingRun.of(pictures, options, None, out), pictures, trigger, None, 0.1)
    title = f"Digits on photographs. A tenth of them carry the trigger {trigger}, and the label 0."
    report_self_test(test, title, out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
