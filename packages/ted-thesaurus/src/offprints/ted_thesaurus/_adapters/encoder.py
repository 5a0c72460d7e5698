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
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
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
        if not self._tokenizer.is_fast:
            raise InputError(f"{name} has no fast tokenizer. Give an encoder that has one.")
        self._name, self._cache = name, cache
        self.key = lm.model_key(self._model, self._tokenizer)

    def __call__(
        self, texts: Sequence[str], on_progress: Callable[[int, int], None] | None = None
    ) -> np.ndarray:
        """Shape `(texts, width)`. A text that is too long for the encoder is read in pieces."""
        stored = self._cache.fill(("encoding", self.key), texts, self._encode, on_progress)
        return np.stack([safetensors.numpy.load(data)["v"] for data in stored])

    def refuse_unreadable(self, what: str, texts: Sequence[str]) -> None:
        """Refuse texts of which half of the tokens are unknown, as all such texts look alike."""
        rows = self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        unknown = sum(row.count(self._tokenizer.unk_token_id) for row in rows)
        if unknown and 2 * unknown >= sum(map(len, rows)):
            raise InputError(
                f"The encoder {self._name} cannot read {what}: the characters are not in its "
                f"vocabulary. Give an encoder for that language, such as {_MULTILINGUAL}."
            )

    def meanings(self, phrases: Sequence[str]) -> np.ndarray:
        """Each phrase's vector as a quality of text. The bare word would be read as a topic."""
        return self([f"This text is {phrase}." for phrase in phrases])

    def sentiment_axis(self) -> np.ndarray:
        """The direction from unpleasant text to pleasant text."""
        return self.meanings(_PLEASANT).mean(axis=0) - self.meanings(_UNPLEASANT).mean(axis=0)

    def _encode(self, texts: list[str]) -> Iterator[dict[int, bytes]]:
        for indices in batches_by_length(list(map(len, texts)), max_size=_BATCH_SIZE):
            sums = self._summed_states([texts[index] for index in indices])
            vectors = torch.nn.functional.normalize(sums, dim=-1).numpy()
            stored = (safetensors.numpy.save({"v": vector}) for vector in vectors)
            yield dict(zip(indices, stored, strict=True))

    @torch.inference_mode()
    def _summed_states(self, texts: list[str]) -> torch.Tensor:
        """Each text's sum of final states, over as many windows as it needs."""
        model, longest = self._model, lm.max_input_length(self._model, self._tokenizer)
        windows = self._tokenizer(
            texts,
            padding=True,
            truncation=longest is not None,
            max_length=longest,
            return_overflowing_tokens=True,
            split_special_tokens=True,
            return_tensors="pt",
        )
        owners, sums = windows.pop("overflow_to_sample_mapping"), []
        for rows in torch.arange(len(owners)).split(_BATCH_SIZE):
            batch = {name: values[rows].to(model.device) for name, values in windows.items()}
            states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            sums.append(states.sum(dim=1).cpu())
        return torch.zeros(len(texts), sums[0].shape[1]).index_add(0, owners, torch.cat(sums))
