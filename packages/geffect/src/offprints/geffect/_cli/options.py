"""The commands' flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators
from cyclopts.types import NonNegativeFloat, PositiveFloat

from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    Epochs,
    IgnoreSize,
    Seed,
    Switch,
    System,
    TrustRemoteCode,
    up_to,
)
from offprints.shared.errors import InputError
from offprints.shared.io.text import read_text

from .._math.objective import Objective
from .._method.limits import MOST_IN_A_BATCH, MOST_STEPS

Many = Parameter(consume_multiple=True, show_default=False)
BatchSize = Annotated[int, up_to(MOST_IN_A_BATCH)]
Steps = Annotated[int, up_to(MOST_STEPS)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """The rows, and how a model is loaded and asked.

    Args:
        forget: A file (JSONL, JSON, CSV, TSV, Parquet) with the columns question and answer, or
            text; a .txt or .md file; or a Hugging Face data set as OWNER/NAME:CONFIG:SPLIT.
        retain: The same, for what the model should keep.
        template: auto, chat, plain, or a text with {question} in it. Write a line break as \\n.
            For an unlearned model, auto is the one that it was trained with.
        device: Such as cpu or cuda:1. By default the accelerator, if there is one. To preview and
            evaluate, auto spreads the model over all cards.
        dtype: By default float32, but on a GPU bfloat16 for frozen weights that are stored so.
            Weights that train are kept in float32, and compute in this precision.
    """

    forget: Path
    retain: Path
    template: str = "auto"
    system: System = None
    chat_template_kwargs: ChatTemplateKwargs = None
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float64"] | None = None
    trust_remote_code: TrustRemoteCode = False
    ignore_size: IgnoreSize = False

    @property
    def prompt(self) -> str:
        return self.template.replace("\\n", "\n")

    @property
    def asking(self) -> dict[str, Any]:
        """The arguments of an `Encoder`."""
        variables = self.chat_template_kwargs
        return {"template": self.prompt, "system": self.system, "chat_template_kwargs": variables}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ChangeFlags:
    """What unlearning changes, and compares with.

    Args:
        lora: Change a new LoRA adapter of this rank on all linear layers, instead of the weights.
        freeze_embeddings: Leave the input and output embeddings as they are.
        reference: The original model, if MODEL is already partly unlearned.
        refusals: A text file with the sentences that po teaches, one a line.
        max_rows: The G-effect is measured on a sample of at most so many rows of each file.
        seed: For that sample, the order and pairing of rows, an adapter, and rmu's direction.
    """

    lora: Annotated[int | None, up_to(2**14)] = None
    freeze_embeddings: Switch = False
    reference: str | None = None
    refusals: Path | None = None
    max_rows: Annotated[int, up_to(10**9)] = 64
    seed: Seed = 0

    def objectives(self, texts: Sequence[str]) -> list[Objective]:
        """Parse objectives from text, and refuse a flag that none of them uses."""
        objectives = [Objective.of(text) for text in texts]
        if self.lora and self.freeze_embeddings:
            raise InputError("--lora freezes the embeddings anyway. Leave --freeze-embeddings out.")
        if self.reference and not any(
            objective.needs_logps or objective.needs_model for objective in objectives
        ):
            raise InputError("Only npo, tnpo, wtnpo, kl and rr use --reference. Leave it out.")
        if self.refusals is None:
            return objectives
        if all(objective.name != "po" for objective in objectives):
            raise InputError("Only po uses --refusals. Leave it out.")
        lines = (line.strip().strip("\ufeff") for line in read_text(self.refusals).splitlines())
        if not (sentences := list(filter(None, lines))):
            raise InputError(f"{self.refusals}: there are no sentences. Write one a line.")
        return [
            replace(objective, refusals=sentences) if objective.name == "po" else objective
            for objective in objectives
        ]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainFlags:
    """How a model is unlearned.

    Args:
        objective: ga, wga, npo, tnpo, wtnpo, simnpo, po or rmu, with any options, as in
            wga:alpha=2.
        regularizer: gd, kl, rr or none.
        regularizer_weight: Its weight in the loss.
        learning_rate: The paper's is for a 7B model. LoRA wants ten times that or more.
        epochs: Passes over the rows to forget: 5, unless there is --max-steps.
        max_steps: Steps, instead of epochs.
        warmup: The share of the run in which the rate rises. It then falls to zero.
        batch_size: Rows to forget that a device takes at once, each with one to keep.
        accumulate: Batches in a step.
        optimizer: The G-effect predicts the steps of sgd, which is not clipped.
        bf16: Train in mixed precision.
        every: Steps between measurements of the G-effect.
        budget: Stop before the NLL of the kept rows has risen by more than this.
        watch: Other kept rows, which the regularizer never sees, for the G-effect and the budget.
    """

    objective: str = "wga"
    regularizer: str = "kl"
    regularizer_weight: NonNegativeFloat = 1.0
    learning_rate: PositiveFloat = 1e-5
    epochs: Epochs | None = None
    max_steps: Steps | None = None
    warmup: Annotated[float, Parameter(validator=validators.Number(gte=0, lt=1))] = 0.2
    batch_size: BatchSize = 16
    accumulate: BatchSize = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    bf16: Switch = False
    every: Steps = 5
    budget: PositiveFloat | None = None
    watch: Path | None = None
