"""Sentence embeddings, for the semantic distance. Torch is imported only when one is made."""

from collections.abc import Sequence

from offprints.shared.errors import require_extra
from offprints.shared.exports import public


@public
class Embedder:
    """The mean of an encoder's last hidden states. It needs the extra `hf`.

    Any function from texts to vectors can take its place, such as a `SentenceTransformer`'s
    `encode`.

    Args:
        model: A model name or folder. A text is cut off at its limit.
    """

    def __init__(self, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        require_extra("transformers", package="rm-contrast", extra="hf")
        from transformers import AutoModel

        from offprints.shared import lm

        from ._pretrained import longest_input

        self._tokenizer = lm.load_tokenizer(model)
        with lm.load_errors(model):
            encoder = AutoModel.from_pretrained(model, dtype="float32", trust_remote_code=False)
        self._model = encoder.to(lm.best_device())
        self._max_length = longest_input(encoder, self._tokenizer)

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        """One vector for each text."""
        import torch

        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        vectors = []
        for start in range(0, len(order), 16):
            batch = self._tokenizer(
                [texts[index] for index in order[start : start + 16]],
                padding=True,
                padding_side="right",
                truncation=self._max_length is not None,
                max_length=self._max_length,
                return_tensors="pt",
            ).to(self._model.device)
            with torch.no_grad():
                states = self._model(**batch).last_hidden_state
            mask = batch["attention_mask"].unsqueeze(-1)
            vectors += ((states * mask).sum(dim=1) / mask.sum(dim=1)).tolist()
        return [vector for _, vector in sorted(zip(order, vectors, strict=True))]
