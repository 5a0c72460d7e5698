"""The groups of flags that the commands take."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators
from cyclopts.types import PositiveFloat

from offprints.shared.cli.options import Device, Epochs, JsonObject, Seed, Switch, up_to
from offprints.shared.devices import pin_device
from offprints.shared.errors import InputError
from offprints.shared.lm.options import Dtype

from .._method.limits import MOST

Strings = Annotated[list[str], Parameter(consume_multiple=1)]
UnitFloat = Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))]
Rows = Annotated[int, up_to(MOST["samples"])]
Length = Annotated[int, up_to(MOST["max_length"])]
Rule = Literal["perplexity", "format_alignment", "random"]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """What goes into a mixture.

    Args:
        domain: Documents: text, Markdown, HTML, PDF, JSONL, JSON, CSV or Parquet files, folders
            of them, or Hugging Face data sets as OWNER/NAME:CONFIG:SPLIT.
        instructions: General queries with responses: prompt and completion, or messages.
        preferences: General preferences: prompt, chosen and rejected, or another usual shape.
        weights: How often each source's rows are used, such as domain=2 preferences=0.25.
        text_column: The column that holds a document.
        columns: The preferences' own names for prompt, chosen, rejected, system and tools, as a
            JSON object.
        exclude: Files to leave out of a folder, as .gitignore patterns such as 'drafts/' '*.pdf'.
        limit: Read no more than this many rows of each source.
        drop_bad_rows: Leave out rows that cannot be used, instead of stopping.
        seed: For the order of the samples, and for any training.
    """

    domain: Strings
    instructions: Strings | None = None
    preferences: Strings | None = None
    weights: Strings | None = None
    text_column: str = "text"
    columns: JsonObject = None
    exclude: Strings | None = None
    limit: Rows | None = None
    drop_bad_rows: bool = False
    seed: Seed = 0

    def arguments(self) -> dict[str, Any]:
        """These flags, as `mix` and `adapt` take them."""
        weights = {}
        for pair in self.weights or ():
            name, _, number = pair.partition("=")
            try:
                weights[name] = float(number)
            except ValueError:
                raise InputError(f"--weights has {pair!r}. Write it like domain=2.") from None
        return {**asdict(self), "weights": weights, "exclude": self.exclude or ()}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainFlags:
    """The usual options of a run.

    Args:
        config: A YAML file with any of TRL's options, under model_options, every_stage, cpt, sft
            and dpo. Flags override it.
        general_weight: How firmly stage 1 holds the model to its old predictions on the
            instructions and preferences: 4 by default.
        alpha: Give every token next-token prediction at this weight, and distillation at the rest.
            1 is plain training. With only --domain, that is the default, at 0.5.
        swap: Use the paper's loss in stage 1: as --alpha, with the logit swap.
        learning_rate: That of stage 1: 2e-5 by default, or 2e-4 with --lora.
        epochs: Passes over the mixture: 1 by default.
        max_steps: Stop stage 1 after this many steps, whatever the epochs.
        teacher_cache: A folder for the teacher's hidden states, which saves time from the second
            epoch or run on.
        max_length: Tokens in a row: 2048 by default, or the model's limit.
        batch_size: Rows that a device takes at once: 8 by default.
        accumulate: Batches in a step: 1 by default.
        lora: Train a LoRA adapter of this rank, instead of all weights.
        dtype: Of frozen weights: by default bfloat16 on a GPU. Weights that train are kept in
            float32, and compute in this precision.
    """

    config: Path | None = None
    general_weight: PositiveFloat | None = None
    alpha: UnitFloat | None = None
    swap: Switch = False
    learning_rate: PositiveFloat | None = None
    epochs: Epochs | None = None
    max_steps: Annotated[int | None, up_to(MOST["max_steps"])] = None
    teacher_cache: Path | None = None
    max_length: Length | None = None
    batch_size: Annotated[int | None, up_to(MOST["per_device_train_batch_size"])] = None
    accumulate: Annotated[int | None, up_to(MOST["gradient_accumulation_steps"])] = None
    lora: Annotated[int | None, up_to(MOST["lora_r"])] = None
    device: Device = None
    dtype: Dtype | None = None

    def sections(self) -> dict[str, Any]:
        """The configuration file with these flags written over it, as `adapt` takes it."""
        use_cpu = pin_device(self.device)
        from .._method.settings import CONFIGS, read_sections

        sections = read_sections(self.config) if self.config else {}
        flags = {
            "model_options": {
                "use_peft": True if self.lora else None,
                "lora_r": self.lora,
                "dtype": self.dtype,
            },
            "every_stage": {
                "max_length": self.max_length,
                "per_device_train_batch_size": self.batch_size,
                "gradient_accumulation_steps": self.accumulate,
                "use_cpu": use_cpu,
            },
            "cpt": {
                "general_weight": self.general_weight,
                "alpha": self.alpha,
                "swap": self.swap or None,
                "learning_rate": self.learning_rate,
                "num_train_epochs": self.epochs,
                "max_steps": self.max_steps,
                "teacher_cache": self.teacher_cache,
            },
        }
        for section, options in flags.items():
            given = {name: value for name, value in options.items() if value is not None}
            sections[section] = sections.get(section, {}) | given
            if section == "every_stage":  # A flag also overrides the file's value for one stage.
                for stage in CONFIGS:
                    sections[stage] = {
                        k: v for k, v in sections.get(stage, {}).items() if k not in given
                    }
        return sections
