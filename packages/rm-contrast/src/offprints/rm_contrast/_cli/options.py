"""The flags of `rm-contrast explain`, in groups. Nothing heavy is imported until they are used."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.types import NonNegativeFloat, PositiveFloat

from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    ExtraBody,
    KeyVariable,
    Thinking,
    Workers,
    up_to,
)
from offprints.shared.cli.user_code import load_function, names_function
from offprints.shared.errors import InputError, require_extra
from offprints.shared.lm.options import Dtype
from offprints.shared.lm.reply_log import log_file_in

from .._adapters.limits import MOST
from .._adapters.reward_model import Frame
from .._adapters.served_reward import ServedRewardModel
from .._method.config import Mode

if TYPE_CHECKING:
    from .._method.bank import Bank


_BANK_FLAGS = ("bank", "one_way", "rewriter_name")
_CHAT_FLAGS = (
    *("mode", "show_scores", "max_new_tokens", "temperature", "thinking"),
    *("rewriter_system", "rewriter_chat_template_kwargs"),
)
_SERVER_FLAGS = (*_CHAT_FLAGS, "extra_body", "workers", "key_variable", "retries", "timeout")
_LOCAL_FLAGS = (*_CHAT_FLAGS, "rewriter_batch_size", "rewriter_dtype")
# The flag that chooses a source of rewrites -> the others that go with it.
_SOURCES = {
    "rules": _BANK_FLAGS,
    "function": (*_BANK_FLAGS, "rewriter_batch_size"),
    "endpoint": (*_BANK_FLAGS, *_SERVER_FLAGS, "rewriter"),
    "rewriter": (*_BANK_FLAGS, *_LOCAL_FLAGS),
    "bank": (),
}


def _given(flags: object, *names: str) -> dict[str, Any]:
    """The flags that were given, of those in `names` or else of all."""
    values = vars(flags)
    return {name: values[name] for name in names or values if values[name] is not None}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def silence_transformers() -> None:
    """Keep Transformers' advice out of the output."""
    require_extra("transformers", package="rm-contrast", extra="hf")
    from offprints.shared import lm

    lm.silence_logs()


@Parameter(name="*", group="Reward model")
@dataclass(frozen=True, kw_only=True)
class ScoringFlags:
    """How the reward model is reached and scored.

    Args:
        frame: How a prompt and a response are put to it: by its chat template, as two texts, joined
            as RewardTrainer joins plain text, or the response alone. By default it is worked out.
        label: The class whose log-odds are the reward. Of two, the second by default.
        max_length: A text with more tokens loses its beginning. By default, the model's limit.
        batch_size: Texts that are scored at once: 16 by default.
        system: A system message for the reward model.
        dtype: float32 by default, on a GPU too: in half precision close rewards tie or swap.
        reward_endpoint: The vLLM server that serves it, such as http://localhost:8000.
        reward_key_variable: The environment variable with that server's API key.
    """

    frame: Frame | None = None
    label: str | None = None
    max_length: Annotated[int | None, up_to(MOST["max_length"])] = None
    batch_size: Annotated[int | None, up_to(MOST["batch_size"])] = None
    system: str | None = None
    chat_template_kwargs: ChatTemplateKwargs = None
    dtype: Dtype | None = None
    reward_endpoint: str | None = None
    reward_key_variable: str | None = None

    def load(self, model: str, **loading: Any) -> Any:
        """The reward function or model that the argument MODEL names."""
        if names_function(model):
            if extra := [name for name in _given(self) if name != "batch_size"]:
                raise InputError(f"{_flag(extra[0])} has no meaning for a function. Leave it out.")
            return load_function(model, "The reward")
        if self.reward_endpoint is not None:
            if extra := _given(self, "frame", "label", "max_length", "dtype"):
                raise InputError(f"{_flag(min(extra))} is for a local reward model. Leave it out.")
            return ServedRewardModel(
                self.reward_endpoint,
                model,
                system=self.system,
                chat_template_kwargs=self.chat_template_kwargs,
                workers=min(self.batch_size or 16, MOST["workers"]),
                key_variable=self.reward_key_variable,
            )
        if self.reward_key_variable:
            raise InputError("--reward-key-variable is for a server. Add --reward-endpoint.")
        from .._adapters.reward_model import RewardModel

        silence_transformers()
        return RewardModel(model, **_given(self), **loading)


@Parameter(name="*", group="Rewrites")
@dataclass(frozen=True, kw_only=True)
class RewritingFlags:
    """Where the rewrites come from.

    Args:
        rules: Make fixed edits, with no language model.
        rewriter: A Hugging Face chat model's name or folder; with --endpoint, the server's model.
        endpoint: The root of an OpenAI-compatible API, such as http://localhost:8000/v1.
        function: A Python rewriter, as FILE.py:NAME. It takes requests and gives texts.
        bank: A file of rewrites. Alone, it is only read. With a rewriter, it is filled; by default
            that is bank.jsonl in --out.
        one_way: Make only the rewrites that this model's preferences need: half the work, but
            another model finds none for the comparisons on which it disagrees.
        rewriter_name: What the bank calls its rewriter, to go on in another one's bank, or with
            a server that never words a reply the same way twice.
        mode: two-step, the paper's method, by default. Small models need one-step.
        show_scores: Tell the chat model both rewards.
        max_new_tokens: The longest reply: 2048 for an endpoint, or else about twice the response.
        temperature: The chat model's: 0 by default, and 1 in the mode random.
        rewriter_batch_size: Rewrites that a local model or a function makes at once: 16 by default.
        rewriter_system: A system message for the chat model.
        rewriter_dtype: Of a local one: by default bfloat16 on a GPU, and float32 on a CPU.
        retries: How often a failed request is repeated: 6 by default.
        timeout: Seconds that a request may take: 300 by default.
    """

    rules: bool | None = None
    rewriter: str | None = None
    endpoint: str | None = None
    function: str | None = None
    bank: Path | None = None
    one_way: bool | None = None
    rewriter_name: str | None = None
    mode: Mode | None = None
    show_scores: bool | None = None
    max_new_tokens: Annotated[int | None, up_to(MOST["max_new_tokens"])] = None
    temperature: NonNegativeFloat | None = None
    rewriter_batch_size: Annotated[int | None, up_to(MOST["batch_size"])] = None
    rewriter_system: str | None = None
    rewriter_chat_template_kwargs: ChatTemplateKwargs = None
    rewriter_dtype: Dtype | None = None
    thinking: Thinking = None
    extra_body: ExtraBody = None
    workers: Workers = None
    key_variable: KeyVariable = None
    retries: Annotated[int | None, up_to(MOST["retries"], least=0)] = None
    timeout: PositiveFloat | None = None

    def check(self) -> None:
        """Refuse flags that do not go together."""
        source = next((name for name in _SOURCES if getattr(self, name)), None)
        if self.endpoint and not self.rewriter:
            raise InputError(
                "--endpoint is a rewriter's server, and needs --rewriter MODEL. For a reward "
                "model's server, give --reward-endpoint."
            )
        if source is None:
            raise InputError(
                "There is no rewriter. Give --rules, --rewriter MODEL (with --endpoint URL for a "
                "server), --function FILE.py:NAME, or --bank FILE."
            )
        if extra := [name for name in _given(self) if name not in (source, *_SOURCES[source])]:
            raise InputError(f"{_flag(extra[0])} has no meaning with --{source}. Leave one out.")

    def path(self, out: Path | None) -> Path | None:
        """The bank's file, if there is to be one."""
        return self.bank or (out and out / "bank.jsonl")

    def load(self, out: Path | None, *, seed: int, **loading: Any) -> "Bank":
        """The bank, with the rewriter that fills it."""
        from .._method.bank import Bank
        from .._method.endpoint import EndpointRewriter
        from .._method.local_model import LocalRewriter
        from .._method.rules import Rules

        given = _given(self, *(_SERVER_FLAGS if self.endpoint else _LOCAL_FLAGS))
        options = {flag.removeprefix("rewriter_"): value for flag, value in given.items()}
        size, name, rewriter = self.rewriter_batch_size or 16, self.rewriter_name, None
        if self.rules:
            rewriter = Rules(seed=seed)
        elif self.function:
            rewriter = load_function(self.function, "--function")
        elif self.endpoint:
            options["log_file"] = log_file_in(out)
            rewriter = EndpointRewriter(self.endpoint, str(self.rewriter), **options)
        elif self.rewriter:
            silence_transformers()
            rewriter = LocalRewriter(self.rewriter, seed=seed, **options, **loading)
        path = self.path(out)
        if self.rewriter_name and path is None:
            raise InputError("--rewriter-name has no meaning without --bank or --out. Give one.")
        both_ways = path is not None and not self.one_way
        return Bank(path, rewriter, both_ways=both_ways, name=name, batch_size=size)
