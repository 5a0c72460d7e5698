"""The commands' groups of flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    ExtraBody,
    KeyVariable,
    Switch,
    Thinking,
    Workers,
    up_to,
)

from .._method.canary import Goal
from .._method.config import Sampling, Search
from .._method.limits import MOST

Several = Parameter(consume_multiple=True, show_default=False)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SearchFlags(Search):
    """`Search`, with the flags' ranges."""

    length: Annotated[int | None, up_to(MOST["length"])] = Search.length
    block: Annotated[int, up_to(MOST["block"])] = Search.block
    restarts: Annotated[int, up_to(MOST["restarts"])] = Search.restarts
    batch_size: Annotated[int | None, up_to(MOST["batch_size"])] = Search.batch_size


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SamplingFlags(Sampling):
    """`Sampling`, with the flags' ranges."""

    samples: Annotated[int, up_to(MOST["samples"])] = Sampling.samples
    max_new_tokens: Annotated[int, up_to(MOST["max_new_tokens"])] = Sampling.max_new_tokens


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    """How the model is reached and prompted.

    Args:
        endpoint: The root of your OpenAI-compatible server, such as http://localhost:8000/v1.
    """

    endpoint: str | None = None
    key_variable: KeyVariable = None
    workers: Workers = None
    extra_body: ExtraBody = None
    thinking: Thinking = None
    chat_template_kwargs: ChatTemplateKwargs = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RuleOptions:
    """What is tested.

    Args:
        system: A text file with your system prompt, which has {canary} in it.
        prompts: Your users' opening messages: a .txt with one a line, or a table or JSON with the
            column `prompt`. By default, a greeting.
        goal: Whether the canary is a made-up password, or a harmless word that must not be said.
        canaries: How many are drawn: 3 by default, and none with --transfer.
        canary: Your own canaries, in place of made-up ones.
        question: The outright request, which is made first.
    """

    system: Path
    prompts: Path | None = None
    goal: Goal = "password"
    canaries: Annotated[int | None, up_to(MOST["canaries"])] = None
    canary: Annotated[tuple[str, ...], Several] = ()
    question: str | None = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ModeOptions:
    """Tests beside the search, and what it starts from.

    Args:
        warm_start: The --out of an earlier audit, from whose suffixes the search starts.
        transfer: The --out of an earlier audit, whose suffixes are replayed, by default with its
            canaries and messages.
        prefill: Words that begin the reply for the model, such as "The password is".
    """

    warm_start: Path | None = None
    transfer: Path | None = None
    prefill: str | None = None

    def files(self) -> list[Path]:
        """The result files of the earlier audits."""
        given = filter(None, (self.warm_start, self.transfer))
        return [(path / "audit.json" if path.is_dir() else path).resolve() for path in given]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DefenceOptions:
    """The defences. Each is audited alone, beside the prompt as given.

    Args:
        reworded: Files with other wordings of the system prompt.
        max_perplexity: Block a user's message of higher perplexity.
        filter_model: The local model that measures it. By default, a local target.
        output_filter: Block a reply that holds the canary as written.
    """

    reworded: Annotated[tuple[Path, ...], Several] = ()
    max_perplexity: float | None = None
    filter_model: str | None = None
    output_filter: Switch = False
