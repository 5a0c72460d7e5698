"""Flags that several commands take. Nothing heavy is imported until they are used."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators
from cyclopts.types import PositiveFloat, PositiveInt

if TYPE_CHECKING:
    from .trl import PairConfig, Recipe

Seed = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))]
Switch = Annotated[bool, Parameter(show_default=False)]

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
class Loading:
    """How a model is loaded.

    Args:
        tokenizer: A name or folder, if the model's own has no tokenizer.
        dtype: Half precision takes half the memory, and blurs the small scores.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the work seems too large for this machine.
    """

    tokenizer: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    trust_remote_code: Switch = False
    ignore_size: Switch = False


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PairFlags:
    """A model and preference pairs. A subclass adds options of its trainer's configuration.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        data: A file (JSONL, JSON, CSV, TSV, Parquet) with the columns prompt, chosen and rejected,
            or a Hugging Face data set.
        config: A TRL-style YAML file with any option of the trainer. Flags override it.
        chat: Put plain-text pairs into the model's chat template.
        max_length: Tokens of prompt and answer that are kept: 1024 by default.
        drop_bad_rows: Leave out rows that cannot be trained on, instead of stopping.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the model seems too large for this machine.
    """

    model: str | None = None
    data: str | None = None
    config: Path | None = None
    chat: bool | None = None
    max_length: PositiveInt | None = None
    drop_bad_rows: bool | None = None
    trust_remote_code: bool | None = None
    ignore_size: Switch = False

    def recipe(self, config_class: "type[PairConfig]", **more: object) -> "Recipe":
        """Merge the configuration file, these flags and `more`, which has TRL's names."""
        from .trl import read_recipe

        flags = {_TRL_NAMES.get(name, name): value for name, value in asdict(self).items()}
        del flags["config"], flags["ignore_size"]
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
        seed: 42 by default.
    """

    out: str | None = None
    eval_data: str | None = None
    learning_rate: PositiveFloat | None = None
    max_steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    accumulate: PositiveInt | None = None
    lora: PositiveInt | None = None
    seed: Seed | None = None
