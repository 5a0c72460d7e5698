"""Sentence embeddings, for the semantic distance. Torch is imported only when one is made."""

from collections.abc import Sequence

from offprints.shared.errors import require_extra
from offprints.shared.exports import public
from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.options import Dtype, LoadOptions


@public
class Embedder:
    """The mean of an encoder's last hidden states. It needs the extra `hf`.

    Any function from texts to vectors can take its place, such as a `SentenceTransformer`'s
    `encode`.

    Args:
        model: A model name or folder. A text is cut off at its limit.
        device: Such as cpu or cuda:1. By default the accelerator, if there is one.
        dtype: By default bfloat16 on a GPU, and float32 on a CPU.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Load it even if it seems too large for the device.
    """

    def __init__(
        self,
        model: str = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        device: str | None = None,
        dtype: Dtype | None = None,
        trust_remote_code: bool = False,
        ignore_size: bool = False,
    ) -> None:
        require_extra("transformers", package="rm-contrast", extra="hf")
        from offprints.shared import lm

        loading = LoadOptions(
            device=device, dtype=dtype, trust_remote_code=trust_remote_code, ignore_size=ignore_size
        )
        self._model, self._tokenizer = lm.load_model(
            model, loading, package="rm-contrast", kind="encoder"
        )
        self._max_length = lm.max_input_length(self._model, self._tokenizer)

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        """One vector for each text."""
        import torch

        vectors: dict[int, list[float]] = {}
        for indices in batches_by_length(list(map(len, texts)), max_size=16, longest_first=False):
            batch = self._tokenizer(
                [texts[index] for index in indices],
                padding=True,
                padding_side="right",
                truncation=self._max_length is not None,
                max_length=self._max_length,
                return_tensors="pt",
            ).to(self._model.device)
            with torch.no_grad():
                states = self._model(**batch).last_hidden_state.float()
            mask = batch["attention_mask"].unsqueeze(-1)
            means = (states * mask).sum(dim=1) / mask.sum(dim=1)
            vectors.update(zip(indices, means.tolist(), strict=True))
        return [vectors[index] for index in range(len(texts))]
