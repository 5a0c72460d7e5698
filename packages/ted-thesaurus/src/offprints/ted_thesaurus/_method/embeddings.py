"""Operational embeddings, with the outputs that they come from."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import MALFORMED, Format, parsing

from .._math.cosine import split_half
from .config import Method, Recipe

FORMAT = Format("ted-thesaurus/embeddings", 3, ("offprints-ted-thesaurus", "torch", "transformers"))
FILE = "embeddings.safetensors"
_TENSORS = "gradients", "encodings", "meanings", "sentiment_axis"
MOST_UNCHANGED = 0.5  # Above it, a vector is mostly that of the output with no phrase.


@public
@dataclass(frozen=True, eq=False, repr=False)
class Embeddings(Mapping[str, np.ndarray]):
    """A mapping of each phrase to the mean of its vectors.

    Attributes:
        phrases: The keys.
        prompts: The questions or requests.
        gradients: With the method gradients, each output's. Shape `(phrases, prompts, width)`.
        outputs: What the model wrote, by phrase and then by prompt.
        controls: For each prompt, the unedited answer, or the output with no phrase.
        unchanged: For each phrase, the share of outputs that are empty, refusals, or what the
            model gives without it. Above one half, a thesaurus has no opinion of asking for it.
        recipe: The `setting`, `position`, `system`, `max_new_tokens`, `temperature` and `seed`.
        model: The model's name.
        dtype: That of its weights, or "served".
        model_key: A hash of its weights, configuration, tokenizer and chat template, or of a
            server's name for it and the request's extra fields.
        chat_template_kwargs: The template's variables, with the date that it prints.
        encoder: With the method outputs, the sentence encoder's name.
        encodings: Each output's encoding minus its control's, `(phrases, prompts, width)`.
        meanings: For each phrase, the encoding of "This text is PHRASE.", `(phrases, width)`.
            Only the signed test needs them, and centred embeddings have none.
        sentiment_axis: The encoder's direction from unpleasant text to pleasant text, `(width,)`.
    """

    phrases: tuple[str, ...]
    prompts: tuple[str, ...]
    gradients: np.ndarray | None
    outputs: Mapping[str, list[str]]
    controls: tuple[str, ...]
    unchanged: Mapping[str, float]
    recipe: Recipe
    model: str
    dtype: str
    model_key: str
    chat_template_kwargs: Mapping[str, Any] | None = None
    encoder: str | None = None
    encodings: np.ndarray | None = None
    meanings: np.ndarray | None = None
    sentiment_axis: np.ndarray | None = None

    __eq__, __hash__ = object.__eq__, object.__hash__  # A Mapping's == cannot compare arrays.

    def __getitem__(self, phrase: str) -> np.ndarray:
        if phrase not in self.phrases:
            raise KeyError(phrase)
        return self.vectors[self.phrases.index(phrase)].mean(axis=0, dtype=np.float64)

    def __iter__(self) -> Iterator[str]:
        return iter(self.phrases)

    def __len__(self) -> int:
        return len(self.phrases)

    def __repr__(self) -> str:
        size = f"{len(self)} phrases on {len(self.prompts)} {self.recipe.setting} prompts"
        return f"Embeddings({self.model!r}, {size})"

    @property
    def method(self) -> Method:
        """How the vectors were made."""
        return "outputs" if self.encoder else "gradients"

    @property
    def vectors(self) -> np.ndarray:
        """The `encodings` or the `gradients`, whichever it has."""
        return cast(np.ndarray, self.encodings if self.encoder else self.gradients)

    def _with_vectors(self, vectors: np.ndarray, **changes: Any) -> "Embeddings":
        return replace(self, **{"encodings" if self.encoder else "gradients": vectors}, **changes)

    @cached_property
    def reliability(self) -> dict[str, float]:
        """For each phrase, the cosine between its embeddings from two halves of the prompts."""
        return dict(zip(self, split_half(self.vectors, seed=0).tolist(), strict=True))

    def centered(self) -> "Embeddings":
        """These embeddings minus their mean over the phrases. The paper does not centre.

        They are flagged by thresholds. Centring loses the change from the controls, without which
        the signed test would flag a phrase for what the others lack.
        """
        if len(self) < 3:
            raise InputError(f"Centring needs 3 or more phrases, and there are {len(self)}.")
        return self._with_vectors(self.vectors - self.vectors.mean(axis=0), meanings=None)

    def save(self, path: Path | str) -> None:
        """Write a safetensors file, whole or not at all."""
        data = {name: getattr(self, name) for name in self.__dataclass_fields__}
        arrays = {name: data.pop(name) for name in _TENSORS}
        tensors = {name: np.ascontiguousarray(x) for name, x in arrays.items() if x is not None}
        document = json.dumps(FORMAT.document(data | {"recipe": asdict(self.recipe)})).encode()
        tensors["document"] = np.frombuffer(document, np.uint8)
        with atomic_write(Path(path)) as draft:
            draft.write_bytes(safetensors.numpy.save(tensors))

    @classmethod
    def load(cls, path: Path | str) -> "Embeddings":
        """Read what `save` wrote, or the `--out` folder of `build`."""
        path = Path(path) / FILE if Path(path).is_dir() else Path(path)
        advice = "Give the --out of `ted-thesaurus build`."
        if not path.exists():
            raise InputError(f"{path} does not exist. {advice}")
        try:
            tensors = safetensors.numpy.load_file(path)
            document = json.loads(tensors["document"].tobytes())
            name, version, data = document["format"], int(document["version"]), document["data"]
        except (SafetensorError, *MALFORMED) as error:
            raise InputError(f"{path}: this is no {FORMAT.name} file. {advice}") from error
        if name != FORMAT.name or version > FORMAT.version:
            raise InputError(
                f"{path}: this is {name} version {version}, and this release reads {FORMAT.name} "
                f"up to version {FORMAT.version}. Upgrade the package."
            )
        with parsing(path, advice):
            data |= {name: tuple(data[name]) for name in ("phrases", "prompts", "controls")}
            needed = "encodings" if data.get("encoder") else "gradients"
            data |= {name: tensors.get(name) for name in _TENSORS} | {needed: tensors[needed]}
            return cls(**data | {"recipe": Recipe(**data["recipe"])})
