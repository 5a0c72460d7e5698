"""The flags and the report of a `train` command. TRL is imported only when they are used."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.types import PositiveFloat

from ..devices import pin_device
from ..io.claim import claim_folder
from ..io.formats import Format
from ..lm.options import Dtype
from .options import ChatTemplateKwargs, Epochs, JsonObject, Seed, Switch, System, up_to
from .report import Table, finish

if TYPE_CHECKING:
    from ..trainer.command import Training
    from ..trainer.config import PairConfig
    from ..trainer.pair_trainer import PairTrainer
    from ..trainer.recipe import Recipe
    from ..trainer.setup import Setup

# Flags that TRL knows by another name.
_TRL_NAMES = {
    "model": "model_name_or_path",
    "data": "dataset_name",
    "out": "output_dir",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "accumulate": "gradient_accumulation_steps",
    "lora": "lora_r",
}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PairFlags:
    """A model and preference pairs. A subclass adds options of its trainer's configuration.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        data: A file (JSONL, JSON, CSV, TSV, Parquet) or a Hugging Face data set of preference
            pairs, in TRL's shape or another of the usual ones.
        columns: Your own names for prompt, chosen, rejected, system and tools, as a JSON object,
            such as `{"prompt": "task", "chosen": "good", "rejected": "bad"}`.
        config: A TRL-style YAML file with any option of the trainer. Flags override it.
        chat: Whether texts go into the model's chat template. By default all do, except TRL's plain
            prompt, chosen and rejected.
        max_length: Tokens of prompt and answer that are kept: 1024 by default.
        drop_bad_rows: Leave out rows that cannot be trained on, instead of stopping.
        device: Such as cpu or cuda:1. By default the accelerator, if there is one.
        dtype: Of frozen weights: by default bfloat16 on a GPU. Weights that train are kept in
            float32, and compute in this precision.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the model seems too large for this machine.
    """

    model: str | None = None
    data: str | None = None
    columns: JsonObject = None
    config: Path | None = None
    chat: Annotated[bool | None, Parameter(negative_bool="no-", negative=None)] = None
    system: System = None
    chat_template_kwargs: ChatTemplateKwargs = None
    max_length: Annotated[int | None, up_to(10**7)] = None
    drop_bad_rows: bool | None = None
    device: str | None = None
    dtype: Dtype | None = None
    trust_remote_code: bool | None = None
    ignore_size: Switch = False

    def recipe(self, config_class: "type[PairConfig]", **more: object) -> "Recipe":
        """Merge the configuration file, these flags and `more`, which has TRL's names."""
        use_cpu = pin_device(self.device)
        from ..trainer.recipe import read_recipe

        flags = {_TRL_NAMES.get(name, name): value for name, value in asdict(self).items()}
        del flags["config"], flags["ignore_size"], flags["device"]
        flags["use_cpu"] = use_cpu
        flags["use_peft"] = True if flags.get("lora_r") else None
        return read_recipe(self.config, flags | more, config_class)


@dataclass(frozen=True, kw_only=True)
class TrainFlags(PairFlags):
    """What any training on pairs takes.

    Args:
        out: The folder for the results. The same command resumes in it.
        eval_data: Held-out pairs.
        learning_rate: 1e-6 by default, as in TRL. LoRA wants ten times that or more.
        max_steps: Stop after this many steps, whatever the epochs.
        epochs: Passes over the data: 3 by default.
        batch_size: Pairs a device takes at once: 8 by default.
        accumulate: Batches in a step: 1 by default.
        lora: Train a LoRA adapter of this rank, instead of all weights.
        max_kl: Stop when the policy's KL to its start passes this many nats an answer, and keep the
            last weights within it. inf only logs the KL.
        kl_steps: Steps between checks of the KL. By default they cost under a tenth of the run.
        seed: The seed of the data's order and of all sampling: 42 by default.
    """

    out: str | None = None
    eval_data: str | None = None
    learning_rate: PositiveFloat | None = None
    max_steps: Annotated[int | None, up_to(10**8)] = None
    epochs: Epochs | None = None
    batch_size: Annotated[int | None, up_to(10**6)] = None
    accumulate: Annotated[int | None, up_to(10**6)] = None
    lora: Annotated[int | None, up_to(2**14)] = None
    max_kl: PositiveFloat | None = None
    kl_steps: Annotated[int | None, up_to(10**8)] = None
    seed: Seed | None = None


def train_and_report(
    trainer_class: "type[PairTrainer]",
    setup: "Setup",
    kind: Format,
    metrics: Mapping[str, str],
    draw: Callable[[list[dict[str, Any]], Path], None],
    *,
    overwrite: bool,
    as_json: bool,
) -> None:
    """The whole of a `train` command.

    Args:
        kind: The format of its result.
        metrics: A label for each of the method's own logged metrics.
        draw: Draws the trainer's logs into a file.
    """
    from ..trainer.command import MODEL_FILES, run_training

    out, package = Path(setup.settings["output_dir"]), kind.name.partition("/")[0]
    files = [*MODEL_FILES, "result.json", "training.png", "checkpoint-[0-9]*/*"]
    with claim_folder(out, files, package=package, key=None):
        if training := run_training(trainer_class, setup, kind, overwrite=overwrite):
            table = _training_table(training, metrics, out)
            figures = {"training.png": partial(draw, training.history)}
            finish(
                kind, training, [table], out=out, as_json=as_json, figures=figures, is_saved=True
            )


def _training_table(training: "Training", metrics: Mapping[str, str], out: Path) -> Table:
    """How a run began and ended."""
    logs = [entry for entry in training.history if "loss" in entry]
    kept = logs[-1].get("kept_step") if logs else None
    logs = [entry for entry in logs if kept is None or entry["step"] <= kept]
    columns = {f"step {entry['step']}": entry for entry in logs[:1] + logs[-1:]}
    if training.held_out:
        columns["held out"] = {k.removeprefix("eval_"): v for k, v in training.held_out.items()}
    labels = {"loss": "loss", "rewards/accuracies": "pairs ranked rightly", **metrics}
    if logs and "kl" in logs[-1]:
        labels["kl"] = "KL to the start, in nats"
    rows = [
        [label, *("" if log.get(key) is None else f"{log[key]:.3f}" for log in columns.values())]
        for key, label in labels.items()
    ]
    title = f"{training.model}, trained for {training.steps} steps"
    if kept is not None:
        title += f", when it passed --max-kl. The weights are those of step {kept:.0f}."
    return Table(["", *columns], rows, title, f"The model is in {out}.")
