"""The model before its tail. It runs once for each token of a page, however long the traces are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from offprints.shared.lm import kv_cache_name

from ._borrow import input_of
from ._reader import Example, Reader, Tokens
from ._tail import Tail

Request = tuple[Example, Tokens]


class Trunk:
    """The residuals at the tail's door, for one document.

    Attributes:
        known: All that has been computed, by name. Give it to a later `Trunk` to go on from there.
    """

    def __init__(self, reader: Reader, tail: Tail, known: dict[str, Tensor]) -> None:
        self.known = known
        self._decoder = (
            _TokenTree(reader, tail, known) if reader.is_chat else _Decoder(reader, tail)
        )

    @torch.no_grad()
    def residuals(self, requests: Sequence[Request]) -> list[Tensor]:
        """For each question and beginning of an answer, what predicts each token and the next one.

        Returns:
            Tensors of shape `(len(beginning) + 1, width)`.
        """
        names = [self._names(*request) for request in requests]
        new = [i for i, wanted in enumerate(names) if not all(x in self.known for x in wanted)]
        for index, rows in zip(new, self._decoder([requests[i] for i in new]), strict=True):
            for name, row in zip(names[index], rows, strict=True):
                self.known.setdefault(name, row.clone())
        return [torch.stack([self.known[name] for name in wanted]) for wanted in names]

    @staticmethod
    def _names(example: Example, answer: Tokens) -> list[str]:
        return [" ".join(map(str, (example.key, *answer[:n]))) for n in range(len(answer) + 1)]


class _TokenTree:
    """A chat model's prompts and answers as one tree of tokens, which grows from the page.

    All branches share one key-value cache. A mask lets each token see only its ancestors, so the
    new tokens of any number of branches take one pass.
    """

    def __init__(self, reader: Reader, tail: Tail, known: dict[str, Tensor]) -> None:
        self._reader, self._door, self._known = reader, tail.door, known
        self._text = reader.model.model.text_model
        self._cache = {kv_cache_name(self._text): DynamicCache()}
        self._nodes: dict[tuple[int, int], int] = {}  # By parent and token.
        self._rows: list[Tensor] = []

    def __call__(self, requests: Sequence[Request]) -> list[Tensor]:
        paths, fresh = [], []
        for example, answer in requests:
            path = [-1]
            for token in example.prompt + answer:
                if (path[-1], token) not in self._nodes:
                    self._nodes[path[-1], token] = len(self._nodes)
                    fresh.append((example, token, [*path[1:], len(self._nodes) - 1]))
                path.append(self._nodes[path[-1], token])
            paths.append(path[len(example.prompt) :])
        if fresh:
            self._grow(fresh)
        return [torch.stack([self._rows[node] for node in path]) for path in paths]

    def _grow(self, fresh: Sequence[tuple[Example, int, list[int]]]) -> None:
        device = self._reader.model.device
        tokens = torch.tensor([token for _, token, _ in fresh], device=device)
        embeddings = self._text.get_input_embeddings()(tokens)
        # The page comes first in each prompt. An image token in an answer is only a token.
        is_page = [
            token == self._reader.model.config.image_token_id and len(line) <= len(example.prompt)
            for example, token, line in fresh
        ]
        if any(is_page):
            embeddings[torch.tensor(is_page, device=device)] = self._page(fresh[0][0])
        hidden = torch.finfo(embeddings.dtype).min
        mask = embeddings.new_full((len(fresh), len(self._nodes)), hidden)
        for row, (_, _, line) in zip(mask, fresh, strict=True):
            row[line] = 0
        positions = torch.tensor([[len(line) - 1 for _, _, line in fresh]], device=device)
        arguments = {"attention_mask": mask[None, None], "position_ids": positions, **self._cache}
        (rows,) = input_of(
            self._door,
            lambda: self._text(inputs_embeds=embeddings[None], use_cache=True, **arguments),
        )
        self._rows.extend(rows)

    def _page(self, example: Example) -> Tensor:
        """The embeddings of the image's tokens: all that the vision tower is run for."""
        if "page" not in self._known:
            model, arguments = self._reader.model, self._reader.arguments(example)
            merged = input_of(self._text, lambda: model(**arguments), keyword="inputs_embeds")
            self._known["page"] = merged[arguments["input_ids"] == model.config.image_token_id]
        return self._known["page"]


class _Decoder:
    """An encoder-decoder model, whose encoder runs once for each picture."""

    def __init__(self, reader: Reader, tail: Tail) -> None:
        self._reader, self._door = reader, tail.door
        self._encoded: dict[str, Any] = {}

    def __call__(self, requests: Sequence[Request]) -> list[Tensor]:
        return [self._rows(*request) for request in requests]

    def _rows(self, example: Example, answer: Tokens) -> Tensor:
        model = self._reader.model
        arguments: dict[str, Any] = self._reader.arguments(example, answer)
        ids = arguments.pop("decoder_input_ids")
        if example.picture_key not in self._encoded:
            self._encoded[example.picture_key] = model.encoder(**arguments)
        del arguments[self._reader.pixels]
        arguments |= {"encoder_outputs": self._encoded[example.picture_key], "use_cache": False}
        rows = input_of(self._door, lambda: model(decoder_input_ids=ids, **arguments))
        return rows[0, len(example.prompt) - 1 :]
