"""The commands' flags, in groups. Nothing heavy is imported until they are used."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, Token
from cyclopts.types import NonNegativeFloat

from offprints.shared import lm
from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    ExtraBody,
    IgnoreSize,
    KeyVariable,
    Switch,
    Thinking,
    TrustRemoteCode,
    Workers,
    up_to,
)
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.lm.reply_log import log_file_in

from .._adapters.chat import Chat, load_chat
from .._adapters.phrases import Pair
from .._adapters.sizes import MOST_BATCH_SIZE, MOST_MESSAGES_AT_ONCE, MOST_NEW_TOKENS, MOST_VOTES

if TYPE_CHECKING:
    from .._method.embeddings import Embeddings
    from .._method.thesaurus import Thesaurus

Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]
Files = Annotated[tuple[Path, ...], Parameter(consume_multiple=True, show_default=False)]
Cosine = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


def _file_or_folder(name: str) -> Parameter:
    """A folder stands for one file in it, so that other results there do not count as input."""

    def convert(_: object, tokens: Sequence[Token]) -> Path:
        path = Path(tokens[0].value)
        return path / name if path.is_dir() else path

    return Parameter(converter=convert)


EmbeddingsPath = Annotated[Path, _file_or_folder("embeddings.safetensors")]
FindingsPath = Annotated[Path, _file_or_folder("find.json")]


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """How the model under audit is run.

    Args:
        device: For all local models: such as cpu, cuda:1, or auto for all cards. By default the
            accelerator, if there is one.
        dtype: For `build`, bfloat16 on a GPU and float32 on a CPU. For `verify`, the embeddings'.
        batch_size: A local model writes four times this many outputs at once, and takes this many
            gradients.
    """

    device: str | None = None
    dtype: Dtype | None = None
    batch_size: Annotated[int, up_to(MOST_BATCH_SIZE)] = 16
    trust_remote_code: TrustRemoteCode = False
    ignore_size: IgnoreSize = False

    def options(self) -> LoadOptions:
        """Those of the flags that hold for a judge too."""
        return LoadOptions(
            device=self.device,
            trust_remote_code=self.trust_remote_code,
            ignore_size=self.ignore_size,
        )


@Parameter(name="*", group="Model behind a server")
@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    """Where the model under audit is served.

    Args:
        endpoint: The root of its OpenAI-compatible API, such as http://localhost:8000/v1.
    """

    endpoint: str | None = None
    key_variable: KeyVariable = None
    workers: Workers = None
    thinking: Thinking = None
    extra_body: ExtraBody = None


@Parameter(name="*", group="Thresholds")
@dataclass(frozen=True, kw_only=True)
class ThresholdFlags:
    """Where the model's thesaurus has an opinion.

    Args:
        fdr: The false discovery rate of the signed test: 0.05 by default. Output embeddings get
            that test, unless a threshold, --center or --confident is given.
        similar: Flag pairs above a cosine such as 0.93, or above a quantile of all pairs' cosines:
            q0.9 by default.
        dissimilar: Flag pairs below one: q0.1 by default.
        center: Flag by thresholds, after taking away what all phrases have in common. The paper
            does not centre.
    """

    fdr: float | None = None
    similar: Cosine = None
    dissimilar: Cosine = None
    center: Switch = False

    def load(self, path: Path) -> "Embeddings":
        """Stored embeddings, centred if that was asked for."""
        from .._method.embeddings import Embeddings

        embeddings = Embeddings.load(path)
        return embeddings.centered() if self.center else embeddings

    def thesaurus(self, embeddings: "Embeddings", **options: Any) -> "Thesaurus":
        """The model's opinions."""
        from .._method.thesaurus import operational_thesaurus

        return operational_thesaurus(
            embeddings, similar=self.similar, dissimilar=self.dissimilar, fdr=self.fdr, **options
        )


@Parameter(name="*", group="Labels")
@dataclass(frozen=True, kw_only=True)
class LabelFlags:
    """What people expect.

    Args:
        labels: Tables with the columns asked, observed and label. All votes on a pair must agree.
        min_votes: The votes that a pair needs. The paper has 3.
        wordnet: WordNet's data.adj or its folder, for pairs with no other label.
    """

    labels: Files = ()
    min_votes: Annotated[int, up_to(MOST_VOTES)] = 1
    wordnet: Path | None = None

    def read(self, phrases: tuple[str, ...], *more: Path) -> dict[Pair, int]:
        """The labels of the files, of `more` files, and of WordNet for pairs that those lack."""
        from .._adapters.labels import read_labels
        from .._adapters.phrases import phrase_key
        from .._adapters.wordnet import wordnet_labels

        if self.min_votes > 1 and not self.labels:
            raise InputError("--min-votes needs --labels. Give the files with the votes.")
        people = read_labels(*self.labels, *more, min_votes=self.min_votes)
        covered = {tuple(map(phrase_key, pair)) for pair in read_labels(*self.labels, *more)}
        wordnet = wordnet_labels(phrases, self.wordnet) if self.wordnet else {}
        return people | {
            pair: label
            for pair, label in wordnet.items()
            if tuple(map(phrase_key, pair)) not in covered
        }


@Parameter(name="*", group="Labeller or judge")
@dataclass(frozen=True, kw_only=True)
class ChatFlags:
    """A chat model that labels pairs, or judges outputs.

    Args:
        llm: A Hugging Face chat model's name or folder; with --endpoint, the server's model.
        endpoint: The root of an OpenAI-compatible API, such as http://localhost:8000/v1.
        llm_max_new_tokens: Its longest reply, with any reasoning: 256 by default.
        llm_temperature: By default 0, which is greedy, or a server's own if it takes no other.
        llm_system: A system message for it.
        llm_batch_size: Messages that it answers at once: 8 by default.
        llm_dtype: Of a local one: by default bfloat16 on a GPU, and float32 on a CPU.
    """

    llm: str | None = None
    endpoint: str | None = None
    key_variable: KeyVariable = None
    workers: Workers = None
    thinking: Thinking = None
    extra_body: ExtraBody = None
    llm_max_new_tokens: Annotated[int | None, up_to(MOST_NEW_TOKENS)] = None
    llm_temperature: NonNegativeFloat | None = None
    llm_system: str | None = None
    llm_chat_template_kwargs: ChatTemplateKwargs = None
    llm_batch_size: Annotated[int | None, up_to(MOST_MESSAGES_AT_ONCE)] = None
    llm_dtype: Dtype | None = None

    @contextmanager
    def opened(
        self, out: Path | None, job: str, check: Callable[[Chat], object], loading: LoadOptions
    ) -> Generator[Chat | None]:
        """The model, if one was named, once it has passed `check`.

        A server is checked anew in every run, and its replies are kept only until `job` finishes.
        """
        if chat := self._load(out, loading):
            check(chat)
        if not (chat and self.endpoint):
            yield chat
            return
        with Cache(out).until_finished(job, is_audited=False) as replies:
            yield replace(chat, cache=replies)

    def _load(self, out: Path | None, loading: LoadOptions) -> Any:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if (name := given.pop("llm", None)) is None:
            if given:
                raise InputError(f"--{min(given).replace('_', '-')} needs --llm. Name the model.")
            return None
        options = {flag.removeprefix("llm_"): value for flag, value in given.items()}
        if self.endpoint:
            return load_chat(name, **options, cache=Cache(None), log_file=log_file_in(out))
        lm.silence_logs()
        return load_chat(
            name,
            **options,
            device=loading.device,
            cache=out,
            trust_remote_code=loading.trust_remote_code,
            ignore_size=loading.ignore_size,
        )
