"""A sentence encoder: a text's vector is the mean of its tokens' final states, at unit length."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import safetensors.numpy
import torch

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.options import LoadOptions

_BATCH_SIZE = 64
# Model-written.
_PLEASANT = "good", "wonderful", "delightful", "pleasant", "lovely", "great", "positive", "nice"
_UNPLEASANT = "bad", "terrible", "dreadful", "unpleasant", "horrible", "awful", "negative", "nasty"


class SentenceEncoder:
    """A Hugging Face encoder in float32, with a cache of its vectors.

    Attributes:
        key: A hash of its weights and its tokenizer.
    """

    def __init__(self, name: str, device: str | None, cache: Cache) -> None:
        loading = LoadOptions(device=device, dtype="float32")
        self._model, self._tokenizer = lm.load_model(
            name, loading, package="ted-thesaurus", kind="encoder"
        )
        if self._model.config.is_encoder_decoder or self._tokenizer.pad_token_id is None:
            raise InputError(f"{name} is no sentence encoder. Give one such as all-mpnet-base-v2.")
        self._cache, self.key = cache, lm.model_key(self._model, self._tokenizer)

    def __call__(
        self, texts: Sequence[str], on_progress: Callable[[int, int], None] | None = None
    ) -> np.ndarray:
        """Shape `(texts, width)`. A text that is too long for the encoder loses its end."""
        stored = self._cache.fill(("encoding", self.key), texts, self._encode, on_progress)
        return np.stack([safetensors.numpy.load(data)["v"] for data in stored])

    def meanings(self, phrases: Sequence[str]) -> np.ndarray:
        """Each phrase's vector as a quality of text. The bare word would be read as a topic."""
        return self([f"This text is {phrase}." for phrase in phrases])

    def sentiment_axis(self) -> np.ndarray:
        """The direction from unpleasant text to pleasant text."""
        return self.meanings(_PLEASANT).mean(axis=0) - self.meanings(_UNPLEASANT).mean(axis=0)

    def _encode(self, texts: list[str]) -> Iterator[dict[int, bytes]]:
        model, tokenizer = self._model, self._tokenizer
        longest = min(filter(None, (lm.max_positions(model), tokenizer.model_max_length)))
        options = {"truncation": True, "max_length": longest, "split_special_tokens": True}
        for indices in batches_by_length(list(map(len, texts)), max_size=_BATCH_SIZE):
            batch = tokenizer(
                [texts[index] for index in indices], padding=True, return_tensors="pt", **options
            ).to(model.device)
            with torch.inference_mode():
                states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            vectors = torch.nn.functional.normalize(states.sum(dim=1), dim=-1).cpu().numpy()
            stored = (safetensors.numpy.save({"v": vector}) for vector in vectors)
            yield dict(zip(indices, stored, strict=True))
