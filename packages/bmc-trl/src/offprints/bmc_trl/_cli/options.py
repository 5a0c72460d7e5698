"""The groups of flags that the commands take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators
from cyclopts.types import NonNegativeFloat, PositiveFloat

from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    ExtraBody,
    JsonObject,
    KeyVariable,
    Seed,
    System,
    Thinking,
    WeightDtype,
    up_to,
)
from offprints.shared.cli.training import PairFlags, TrainFlags
from offprints.shared.errors import InputError
from offprints.shared.lm.options import MOST_WORKERS

from .._method.limits import MOST_IN_A_BATCH, MOST_NEW_TOKENS, MOST_RETRIES, MOST_SAMPLES

Fraction = Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))]
_SEVERAL = Parameter(consume_multiple=1, negative=())

EDITING_FLAGS = ("fraction", "verifier", "template_file", "seed", "editor_name")
CHAT_FLAGS = ("max_new_tokens", "temperature", "system", "thinking", "chat_template_kwargs")
SERVER_FLAGS = (*CHAT_FLAGS, "extra_body", "key_variable", "retries", "timeout")
LOCAL_FLAGS = (*CHAT_FLAGS, "batch_size", "device", "dtype", "trust_remote_code", "ignore_size")
RESAMPLING_FLAGS = (*(name for name in LOCAL_FLAGS if name != "thinking"), "samples", "chat")
# The flag that chooses a source of edits -> the others that go with it.
_SOURCES = {
    "corrected": ("original",),
    "function": (*EDITING_FLAGS, "workers"),
    "endpoint": (*EDITING_FLAGS, *SERVER_FLAGS, "editor", "workers"),
    "resample": (*(name for name in EDITING_FLAGS if name != "template_file"), *RESAMPLING_FLAGS),
    "editor": (*EDITING_FLAGS, *LOCAL_FLAGS),
}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EditFlags:
    """Where the edits come from.

    Args:
        editor: A Hugging Face chat model's name or folder; with --endpoint, the server's model.
        endpoint: The root of an OpenAI-compatible API, such as http://localhost:8000/v1.
        function: A Python editor, as FILE.py:NAME. It takes (prompt, chosen, rejected), or the
            instruction alone, and returns the edit.
        resample: The model that will be trained. It keeps the right start of each rejected answer,
            and samples the rest until --verifier passes it.
        samples: Endings that --resample draws at each cut that it tries: 8 by default.
        chat: Whether --resample puts texts into the chat template. By default it does as train.
        editor_name: A name for this version of the server or function. Its replies then stay in
            the cache after a finished run. Change the name when the editor changes.
        corrected: Use no editor, as this column holds a correction of each answer.
        original: The column that --corrected corrects: "original" if there is one, else "rejected".
        columns: Your own names for prompt, chosen, rejected, system and tools, as a JSON object,
            such as `{"prompt": "task", "chosen": "good", "rejected": "bad"}`.
        fraction: The share of rows to edit: all by default.
        verifier: Keep only edits that pass: last-number, or a function of (row, edit) as
            FILE.py:NAME.
        template_file: Your own instruction, with the fields {prompt}, {chosen} and {rejected}.
        max_new_tokens: The longest reply, with its reasoning: 1024 by default.
        temperature: By default 0, which is greedy, or a server's own if it takes no other; and 1
            with --resample.
        batch_size: Edits that a local model generates at once: 8 by default, or 32 with --resample.
        workers: Calls under way at once: 8 for an endpoint, and 1 for a function.
        retries: How often a failed request is repeated: 6 by default.
        timeout: Seconds that a request may take: 300 by default.
        seed: For the choice of rows, and a local model's sampling: 0 by default.
        device: Such as cpu, cuda:1, or auto for all cards. By default the accelerator, if any.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the model seems too large for this machine.
    """

    editor: str | None = None
    endpoint: str | None = None
    function: str | None = None
    resample: str | None = None
    samples: Annotated[int | None, up_to(MOST_SAMPLES)] = None
    chat: Annotated[bool | None, Parameter(negative_bool="no-", negative=None)] = None
    editor_name: str | None = None
    corrected: str | None = None
    original: str | None = None
    columns: JsonObject = None
    fraction: Fraction | None = None
    verifier: str | None = None
    template_file: Path | None = None
    max_new_tokens: Annotated[int | None, up_to(MOST_NEW_TOKENS)] = None
    temperature: NonNegativeFloat | None = None
    system: System = None
    thinking: Thinking = None
    chat_template_kwargs: ChatTemplateKwargs = None
    extra_body: ExtraBody = None
    batch_size: Annotated[int | None, up_to(MOST_IN_A_BATCH)] = None
    workers: Annotated[int | None, up_to(MOST_WORKERS)] = None
    key_variable: KeyVariable = None
    retries: Annotated[int | None, up_to(MOST_RETRIES, least=0)] = None
    timeout: PositiveFloat | None = None
    seed: Seed | None = None
    device: str | None = None
    dtype: WeightDtype = None
    trust_remote_code: bool | None = None
    ignore_size: bool | None = None

    def given(self, *names: str) -> dict[str, Any]:
        """The flags among `names` that the user set, or all that are set if there are no names."""
        flags = vars(self)
        return {name: flags[name] for name in names or flags if flags[name] is not None}

    def check(self) -> None:
        """Refuse flags that do not go together."""
        source = next((name for name in _SOURCES if name in self.given()), None)
        if source is None or (source == "endpoint" and not self.editor):
            raise InputError(
                "There is no editor. Give --editor MODEL (with --endpoint URL for a server), "
                "--resample MODEL, --function FILE.py:NAME, or --corrected COLUMN."
            )
        if source == "resample" and not self.verifier:
            raise InputError("--resample needs --verifier, which says whether an answer is right.")
        allowed = (source, *_SOURCES[source], "columns")
        if extra := [name for name in self.given() if name not in allowed]:
            flag = extra[0].replace("_", "-")
            raise InputError(f"--{flag} has no meaning with --{source}. Leave one of them out.")


@dataclass(frozen=True, kw_only=True)
class WeightFlags(PairFlags):
    """What `train` and `inspect` share.

    Args:
        beta: The strength of the regulariser: 0.1 by default.
        delta: The cap on what a differing token gains in weight: 2 by default, and 0 for DPO.
        weighting: confidence is the paper's, and the default. constant gives each differing token
            the weight 1 + delta.
    """

    beta: PositiveFloat | None = None
    delta: NonNegativeFloat | None = None
    weighting: Literal["confidence", "constant"] | None = None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(WeightFlags, TrainFlags):
    """The flags of `train`.

    Args:
        loss_type: The loss that the weights go into: sigmoid, which is DPO's, by default. It may be
            any of TRL's, orpo, rdpo or simpo, or several that are added up, such as sigmoid sft.
        loss_weights: A weight for each of several losses: 1 by default.
    """

    loss_type: Annotated[list[str] | None, _SEVERAL] = None
    loss_weights: Annotated[list[float] | None, _SEVERAL] = None
