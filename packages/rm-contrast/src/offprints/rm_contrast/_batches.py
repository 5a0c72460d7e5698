"""A classifier's outputs for many texts, equal to what it gives for each alone."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from offprints.shared.torch_utils import eval_mode

Tokens = dict[str, list[int]]


class Batcher:
    """Runs texts of like length together, padded on the right.

    The first padded batch is checked against a text on its own. If the model turns out to see its
    padding, only texts of equal length are batched from then on.
    """

    def __init__(self, model: Any, batch_size: int) -> None:
        self._model, self._batch_size = model, batch_size
        self._may_pad: bool | None = None

    @torch.no_grad()
    def __call__(self, texts: Sequence[Tokens]) -> Tensor:
        """The logits, shape `(texts, classes)`."""
        logits = torch.empty(len(texts), self._model.config.num_labels, dtype=torch.float64)
        with eval_mode(self._model):
            for batch in self._batches([len(text["input_ids"]) for text in texts]):
                rows = [texts[index] for index in batch]
                logits[batch] = self._forward(rows)
                is_padded = len(rows[0]["input_ids"]) < len(rows[-1]["input_ids"])
                if is_padded and self._may_pad is None:
                    slack = max(1e-4, 8 * torch.finfo(self._model.dtype).eps)
                    alone = self._forward(rows[:1])[0]
                    self._may_pad = torch.allclose(logits[batch[0]], alone, rtol=slack, atol=slack)
                    if not self._may_pad:
                        return self(texts)
        return logits

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            stretch = 1 if self._may_pad is False else 1.25  # Padding costs as much as text.
            if batch and (
                len(batch) == self._batch_size or lengths[index] > stretch * lengths[batch[0]]
            ):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _forward(self, rows: Sequence[Tokens]) -> Tensor:
        # A decoder scores the last token that is not its configuration's padding, whatever the
        # tokenizer's is. If it has none, it is lent one that ends no text.
        config = self._model.config.get_text_config()
        own = getattr(config, "pad_token_id", None)
        last = {row["input_ids"][-1] for row in rows}
        pad = own if own is not None and own >= 0 else next(x for x in count() if x not in last)
        width = max(len(row["input_ids"]) for row in rows)

        def padded(name: str) -> Tensor:
            filler = [pad if name == "input_ids" else 0]
            values = [row[name] + filler * (width - len(row[name])) for row in rows]
            return torch.tensor(values, device=self._model.device)

        config.pad_token_id = pad
        try:
            return self._model(**{name: padded(name) for name in rows[0]}).logits.cpu().double()
        finally:
            config.pad_token_id = own
