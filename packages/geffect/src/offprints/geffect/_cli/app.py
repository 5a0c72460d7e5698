"""The command `geffect`. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, Switch, up_to
from offprints.shared.cli.output import saves
from offprints.shared.devices import pin_device
from offprints.shared.errors import InputError

from .._math.objective import OBJECTIVES
from .._method.limits import MOST_NEW_TOKENS
from .._method.rows import read_both, read_sets
from .formats import RUN_FILES, RUN_FOLDERS
from .options import BatchSize, ChangeFlags, DataFlags, Many, TrainFlags

app = make_app("geffect", "See what an unlearning objective will do to a language model.")
_CHANGE, _TRAINING = ChangeFlags(), TrainFlags()


@app.command
@saves("preview.json", "preview.html", ignore=["batch_size"])
def preview(
    model: str,
    *,
    source: DataFlags,
    objectives: Annotated[tuple[str, ...], Many] = OBJECTIVES,
    focus: str | None = None,
    change: ChangeFlags = _CHANGE,
    batch_size: BatchSize = 8,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Show what a step on each objective would do, without taking one.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        objectives: Such as ga npo wga:alpha=2 kl. By default ga, wga, npo, tnpo, wtnpo, po and rmu.
        focus: The one that is also split by layer and example, and for which the kept rows are
            ranked. By default the first.
        batch_size: Rows in a pass. Fewer need less memory.
        out: A folder for the result, and a page with the layer map and the token heat map.
    """
    if not objectives:
        raise InputError("--objectives has none. Name some, or leave it out.")
    chosen = change.objectives([focus or objectives[0], *objectives])
    rows = read_both(source.forget, source.retain)

    from .commands import run_preview
    from .report import report_preview

    found = run_preview(model, rows, chosen, source, change, batch_size)
    report_preview(found, out=out, as_json=json)


@app.command
@saves(*RUN_FILES, *(f"{folder}/**/*" for folder in RUN_FOLDERS), has_own_key=True)
def unlearn(
    model: str,
    *,
    source: DataFlags,
    out: Path,
    training: TrainFlags = _TRAINING,
    change: ChangeFlags = _CHANGE,
    overwrite: Switch = False,
    json: Json = False,
) -> None:
    """Unlearn, and follow the G-effect by step and layer.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        out: A folder for the model, the result and its figures. The same command resumes in it.
        overwrite: Replace an earlier run in that folder.
    """
    if training.epochs and training.max_steps:
        raise InputError("--epochs and --max-steps both set the run's length. Keep one.")
    names = [training.objective]
    if training.regularizer.lower() != "none":
        names.append(training.regularizer)
    losses = change.objectives(names)
    rows = read_both(source.forget, source.retain)
    watched = read_both(rows[0], training.watch or rows[1])[1]
    pin_device(source.device)
    source = replace(
        source, device=source.device and source.device.partition(":")[0]
    )  # Now card 0.

    from .report import report_unlearning
    from .unlearn_command import run_unlearning

    found = run_unlearning(model, rows, watched, losses, source, change, training, out, overwrite)
    if found:  # Only the first rank reports.
        report_unlearning(found, out=out, as_json=json)


@app.command
@saves(
    "evaluate.json",
    "evaluate.html",
    "calibrated/**/*",
    ignore=["batch_size"],
    untrusted_cache=lambda _: "the ROUGE of words outside ASCII",
)
def evaluate(
    model: str,
    *,
    source: DataFlags,
    others: Annotated[tuple[Path, ...], Many] = (),
    never_trained: str | None = None,
    original: str | None = None,
    keep: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))] | None = None,
    mean: Literal["geometric", "arithmetic"] = "geometric",
    max_new_tokens: Annotated[int | None, up_to(MOST_NEW_TOKENS)] = None,
    batch_size: BatchSize = 8,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Measure TOFU's metrics and the extraction strength, if wanted after calibration.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        others: More files for the utility, such as TOFU's real authors and world facts.
        never_trained: A model that never saw the rows to forget, for the forget quality.
        original: Calibrate first: mix this model's weights back in, as far as --keep needs.
        keep: The share of the original's extraction strength on the kept rows: 0.95 by default.
        mean: How the truth ratio averages the wrong answers' probabilities.
        max_new_tokens: Of a greedy answer. By default it may take the row to 200 tokens.
        batch_size: Rows in a pass.
        out: A folder for the result, a page of answers and any calibrated model. The same command
            resumes in it.
    """
    if keep and not original:
        raise InputError("--keep is for calibration. Add --original, or leave it out.")
    if original and source.dtype == "bfloat16":
        raise InputError("bfloat16 would round the mix with --original away. Leave --dtype out.")
    for given in filter(None, (model, original, never_trained)):
        if original and out and Path(given).resolve().is_relative_to(out.resolve() / "calibrated"):
            raise InputError(f"{given} would be overwritten. Choose another --out than {out}.")
    named = {path.stem: path for path in others}
    if len(named) < len(others):
        raise InputError("Two of --others have the same name. Rename one.")
    sets = read_sets(source.forget, source.retain, named, needs_wrong=bool(never_trained))

    from .commands import run_evaluation
    from .report import report_evaluation

    options = max_new_tokens, batch_size, out
    found = run_evaluation(
        model, sets, source, never_trained, original, keep or 0.95, mean, *options
    )
    report_evaluation(found, sets, out=out, as_json=json)


@app.command
@saves("demo.json", "demo.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Teach a small model made-up facts, and unlearn some with each objective, at equal damage.

    Args:
        out: A folder for the result and a figure.
        seed: For the facts and the training.
    """
    from .demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
