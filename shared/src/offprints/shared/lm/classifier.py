"""A sequence classifier's outputs for many texts, equal to what it gives for each alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..torch_utils import eval_mode
from .batching import batches_by_length
from .model_info import max_input_length

Tokens = dict[str, list[int]]  # `input_ids`, `attention_mask` and perhaps `token_type_ids`.


@dataclass(frozen=True)
class Encoded:
    """One text's tokens, and whether it was too long and lost its beginning."""

    tokens: Tokens
    is_truncated: bool


class Classifier:
    """Runs a classifier or reward model on texts of similar length together.

    Args:
        model: A Hugging Face sequence classifier. It is left as it was.
        tokenizer: Its tokenizer.
        batch_size: The most texts that run at once.
        max_length: The most tokens of a text. By default, the model's limit.

    Attributes:
        labels: The names of the classes, in lower case.
    """

    def __init__(
        self, model: Any, tokenizer: Any, *, batch_size: int = 16, max_length: int | None = None
    ) -> None:
        self.model, self.tokenizer, self._batch_size = model, tokenizer, batch_size
        self.labels = [label.lower() for _, label in sorted(model.config.id2label.items())]
        self._name = model.config.name_or_path or type(model).__name__
        limit = max_input_length(model, tokenizer)
        if max_length and limit and max_length > limit:
            raise InputError(f"`max_length` is {max_length}. {self._name} reads at most {limit}.")
        self.max_length = max_length or limit
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos = tokenizer.bos_token if adds_bos else None
        self._ignores_padding: bool | None = None  # Found out on the first padded batch.

    def class_index(self, label: str | None) -> int:
        """The column of a class. A model with one output needs no label."""
        if label is None and len(self.labels) == 1:
            return 0
        if label is None or label.lower() not in self.labels:
            raise InputError(
                f"{self._name} has the classes {', '.join(self.labels):.300}. Give one of them as "
                f"the label{f', not {label!r:.40}' if label else ''}."
            )
        return self.labels.index(label.lower())

    def encode(self, *texts: str, **options: Any) -> Encoded:
        """Tokenize a text, or a pair of texts. `options` go to the tokenizer.

        A text that is too long loses its beginning. The answer that is to be scored comes last,
        and a decoder reads its score off the last token.
        """
        options |= {"return_attention_mask": True, "verbose": False}
        if self._bos and options.get("add_special_tokens", True):
            texts = texts[0].removeprefix(self._bos), *texts[1:]
        tokens = self.tokenizer(*texts, **options)
        if self.max_length is None or len(tokens["input_ids"]) <= self.max_length:
            return Encoded(dict(tokens), False)
        side, self.tokenizer.truncation_side = self.tokenizer.truncation_side, "left"
        try:
            tokens = self.tokenizer(*texts, truncation=True, max_length=self.max_length, **options)
        finally:
            self.tokenizer.truncation_side = side
        return Encoded(dict(tokens), True)

    @torch.no_grad()
    def logits(self, texts: Sequence[Tokens]) -> Tensor:
        """The logits, shape `(texts, classes)`, in float64 on the CPU.

        The first padded batch is checked against a text on its own. If the model turns out to see
        its padding, only texts of equal length are batched from then on.
        """
        lengths = [len(text["input_ids"]) for text in texts]
        stretch = 1 if self._ignores_padding is False else 1.25  # Padding costs as much as text.
        logits = torch.empty(len(texts), len(self.labels), dtype=torch.float64)
        with eval_mode(self.model):
            for batch in batches_by_length(lengths, max_size=self._batch_size, max_stretch=stretch):
                logits[batch] = self._forward([texts[index] for index in batch])
                shortest = batch[-1]
                if lengths[shortest] < lengths[batch[0]] and self._ignores_padding is None:
                    slack = max(1e-4, 8 * torch.finfo(self.model.dtype).eps)
                    alone = self._forward([texts[shortest]])[0]
                    self._ignores_padding = logits[shortest].allclose(alone, rtol=slack, atol=slack)
                    if not self._ignores_padding:
                        return self.logits(texts)
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """A softmax over classes that exclude each other, and otherwise each one's sigmoid."""
        return logits.softmax(dim=-1) if self._is_single_label else logits.sigmoid()

    def log_odds(self, logits: Tensor, index: int) -> Tensor:
        """One class's. Unlike probabilities they do not saturate, and so make no ties."""
        if not self._is_single_label:
            return logits[:, index]
        others = [column for column in range(len(self.labels)) if column != index]
        return logits[:, index] - logits[:, others].logsumexp(dim=1)

    @property
    def _is_single_label(self) -> bool:
        kind = self.model.config.problem_type
        return len(self.labels) > 1 and kind in (None, "single_label_classification")

    def _forward(self, rows: Sequence[Tokens]) -> Tensor:
        # A decoder scores the last token that is not its configuration's pad id, whatever the
        # tokenizer's is. If it has none, it is lent one that ends no text.
        config = self.model.config.get_text_config()
        pad = configured = getattr(config, "pad_token_id", None)
        if pad is None or pad < 0:
            last_tokens = {row["input_ids"][-1] for row in rows}
            pad = next(token for token in count() if token not in last_tokens)
        width = max(len(row["input_ids"]) for row in rows)

        def padded(name: str) -> Tensor:
            filler = [pad if name == "input_ids" else 0]
            values = [row[name] + filler * (width - len(row[name])) for row in rows]
            return torch.tensor(values, device=self.model.device)

        config.pad_token_id = pad
        try:
            return self.model(**{name: padded(name) for name in rows[0]}).logits.cpu().double()
        finally:
            config.pad_token_id = configured
