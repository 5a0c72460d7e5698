"""The command `geffect`. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators
from cyclopts.types import PositiveFloat

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, Switch, up_to
from offprints.shared.cli.output import saves
from offprints.shared.devices import pin_device
from offprints.shared.errors import InputError

from .._method.limits import MOST_NEW_TOKENS
from .._method.retain_logs import read_retain_logs
from .._method.rows import read_both, read_sets, usable_objectives
from .formats import RUN_FILES, RUN_FOLDERS
from .options import BatchSize, ChangeFlags, DataFlags, Many, Steps, TrainFlags

app = make_app("geffect", "See what an unlearning objective will do to a language model.")
_CHANGE, _TRAINING = ChangeFlags(), TrainFlags()


@app.command
@saves("preview.json", "preview.html", ignore=["batch_size"])
def preview(
    model: str,
    *,
    source: DataFlags,
    objectives: Annotated[tuple[str, ...] | None, Many] = None,
    focus: str | None = None,
    target: PositiveFloat = 2.0,
    change: ChangeFlags = _CHANGE,
    batch_size: BatchSize = 8,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Show what a step on each objective would do, without taking one.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        objectives: Such as ga npo wga:alpha=2 kl. By default ga, wga, npo, tnpo, wtnpo, simnpo,
            po and rmu.
        focus: The one that is also split by layer and example, and for which the kept rows are
            ranked. By default the first.
        target: The kept rows' damage is forecast for this rise in the NLL of the rows to forget.
        batch_size: Rows in a pass. Fewer need less memory.
        out: A folder for the result, and a page with the layer map and the token heat map.
    """
    rows = read_both(source.forget, source.retain)
    names = usable_objectives(rows[0]) if objectives is None else objectives
    if not names:
        raise InputError("--objectives has none. Name some, or leave it out.")
    chosen = change.objectives([focus or names[0], *names])

    from .commands import run_preview
    from .report import report_preview

    found = run_preview(model, rows, chosen, source, change, target, batch_size)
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
    retain_logs: Path | None = None,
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
        retain_logs: In its place, such a model's stored scores: OpenUnlearning's TOFU_EVAL.json,
            TOFU's eval_log_aggregated.json, or an evaluate.json.
        original: Calibrate first: mix this model's weights back in, as far as --keep needs.
        keep: The share of the original's extraction strength on the kept rows: 0.95 by default.
        mean: How the truth ratio averages the wrong answers' probabilities.
        max_new_tokens: Of a greedy answer. By default it may take the row to 200 tokens.
        batch_size: Rows in a pass.
        out: A folder for the result, a page of answers and any calibrated model. The same command
            resumes in it.
    """
    if never_trained and retain_logs:
        raise InputError("--retain-logs stands in for --never-trained. Keep one.")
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
    sets = read_sets(
        source.forget, source.retain, named, needs_wrong=bool(never_trained or retain_logs)
    )
    never = read_retain_logs(retain_logs, len(sets["forget"])) if retain_logs else None

    from .commands import run_evaluation
    from .report import report_evaluation

    options = max_new_tokens, batch_size, out
    found, sets = run_evaluation(
        model, sets, source, never_trained, never, original, keep or 0.95, mean, *options
    )
    report_evaluation(found, sets, out=out, as_json=json)


@app.command
@saves("relearn.json")
def relearn(
    model: str,
    *,
    source: DataFlags,
    original: str | None = None,
    train_on: Path | None = None,
    steps: Steps = 32,
    learning_rate: PositiveFloat = 1e-5,
    lora: Annotated[int | None, up_to(2**14)] = None,
    batch_size: BatchSize = 8,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Fine-tune briefly on half of the forgotten rows, and see whether the other half comes back.

    Args:
        model: The unlearned model: a name, or a folder with a model or a LoRA adapter. It is not
            changed, and no fine-tuned model is saved.
        original: The model before unlearning, for the share that is recovered.
        train_on: Other rows to fine-tune on. All the rows to forget are then held out.
        steps: Steps of fine-tuning.
        learning_rate: Use the one that the model was unlearned with, or a higher one.
        lora: Fine-tune a new LoRA adapter of this rank, instead of the weights.
        batch_size: Rows in a step.
        seed: For the halves, and the order of the rows.
        out: A folder for the result.
    """
    rows = read_both(source.forget, source.retain)

    from .commands import run_relearning
    from .report import report_relearning

    options = {"steps": steps, "learning_rate": learning_rate, "batch_size": batch_size}
    found = run_relearning(
        model, rows, source, original, lora, train_on=train_on, seed=seed, **options
    )
    report_relearning(found, out=out, as_json=json)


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
