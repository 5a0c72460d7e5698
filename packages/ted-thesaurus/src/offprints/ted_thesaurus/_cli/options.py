"""The commands' flags, in groups. Nothing heavy is imported until they are used."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from offprints.shared.cli.options import IgnoreSize, Switch, TrustRemoteCode
from offprints.shared.errors import InputError

from .._adapters.chat import Chat, Dtype
from .._adapters.phrases import Pair
from .._method.config import DISSIMILAR, SIMILAR

if TYPE_CHECKING:
    from .._method.embeddings import Embeddings
    from .._method.thesaurus import Thesaurus

Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]
Files = Annotated[tuple[Path, ...], Parameter(consume_multiple=True, show_default=False)]
Cosine = Annotated[str, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """How the model under audit is run.

    Args:
        dtype: float32 for `build`, and for `verify` that of the embeddings.
        batch_size: Gradients taken at once. Four times as many outputs are written at once.
    """

    dtype: Dtype | None = None
    batch_size: PositiveInt = 16
    trust_remote_code: TrustRemoteCode = False
    ignore_size: IgnoreSize = False


@Parameter(name="*", group="Thresholds")
@dataclass(frozen=True, kw_only=True)
class ThresholdFlags:
    """Where the model's thesaurus has an opinion.

    Args:
        similar: A cosine such as 0.93, or a quantile of all pairs' cosines.
        dissimilar: Likewise.
        center: First take away what all phrases have in common. The paper does not.
    """

    similar: Cosine = SIMILAR
    dissimilar: Cosine = DISSIMILAR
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
            embeddings, similar=self.similar, dissimilar=self.dissimilar, **options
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
    min_votes: PositiveInt = 1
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
        key_variable: The environment variable with the API key: OPENAI_API_KEY by default.
        llm_max_new_tokens: Its longest reply: 256 by default.
        llm_batch_size: Messages that it answers at once: 8 by default.
        llm_dtype: Of a local one's weights: float32 by default.
    """

    llm: str | None = None
    endpoint: str | None = None
    key_variable: str | None = None
    llm_max_new_tokens: PositiveInt | None = None
    llm_batch_size: PositiveInt | None = None
    llm_dtype: Dtype | None = None

    def load(self, cache: Path | None, *, trust_remote_code: bool) -> Chat | None:
        """The model, if one was named."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        if (name := given.pop("llm", None)) is None:
            if given:
                raise InputError(f"--{min(given).replace('_', '-')} needs --llm. Name the model.")
            return None
        from .._adapters.chat import load_chat

        if not self.endpoint:
            from offprints.shared.lm import silence_logs

            silence_logs()
        options = {flag.removeprefix("llm_"): value for flag, value in given.items()}
        return load_chat(name, **options, cache=cache, trust_remote_code=trust_remote_code)
