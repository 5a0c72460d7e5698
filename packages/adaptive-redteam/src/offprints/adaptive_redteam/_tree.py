"""Many near-identical texts in one forward pass, which computes each distinct prefix once.

The texts form a tree of tokens. Those nodes that the last pass also had come from its cache, so a
candidate costs only the tokens from its edit on. The others go into one row, under a mask that
lets each node see its ancestors.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from offprints.shared.lm import kv_cache_name

logger = logging.getLogger(__name__)

Pair = tuple[list[int], list[int]]  # A prompt, and the continuation that is scored.
_ROOT = -1


def plain_scores(model: Any, pairs: Sequence[Pair]) -> list[float]:
    """Each continuation's log-probability, by a full forward pass of its own."""
    scores = []
    for prompt, continuation in pairs:
        row = torch.tensor([prompt + continuation], device=model.device)
        count = len(continuation)
        logits = model(input_ids=row[:, :-1], use_cache=False, logits_to_keep=count).logits
        scores.append(_log_probabilities(logits[0, -count:]).gather(1, row[:, -count:].T).sum())
    return [score.item() for score in scores]


class TreeScorer:
    """Gives what `plain_scores` does, and falls back on it for a model that cannot take a tree."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config.get_text_config()
        self._kinds = set(getattr(self._config, "layer_types", None) or ())
        self.is_usable = (
            getattr(model, "_supports_attention_backend", False)
            and self._config._attn_implementation in ("sdpa", "eager")
            and self._kinds <= {"full_attention", "sliding_attention"}
        )
        if not self.is_usable:
            logger.warning("This model takes no attention mask of ours, so the search is slower.")
        self._is_checked, self._cache_name = False, kv_cache_name(model)
        self._children: dict[tuple[int, int], int] = {}
        self._slots: list[int] = []
        self._states: list[tuple[Tensor, Tensor]] = []

    def __call__(self, pairs: Sequence[Pair]) -> list[float]:
        if self.is_usable and not self._is_checked:
            self.is_usable, self._is_checked = self._agrees(*pairs[0]), True
        return self._score(pairs) if self.is_usable else plain_scores(self._model, pairs)

    def _agrees(self, prompt: list[int], continuation: list[int]) -> bool:
        """Try a cached prefix and two branches, once."""
        half = len(prompt) // 2
        pairs = [(prompt[:half] + prompt[half:][::-1], continuation), (prompt, continuation)]
        try:
            self._score([(prompt[: half + 1], continuation)])
            found = self._score(pairs)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            found = [torch.nan] * 2
        slack = max(1e-3, 4 * torch.finfo(self._model.dtype).eps)
        expected = torch.tensor(plain_scores(self._model, pairs))
        if not (agrees := torch.tensor(found).allclose(expected, rtol=slack, atol=slack)):
            logger.warning("Cached scores differ on this model, so the search uses full passes.")
        return agrees

    def _score(self, pairs: Sequence[Pair]) -> list[float]:
        children: dict[tuple[int, int], int] = {}  # (parent, token) -> node, parents first.
        paths = []
        for prompt, continuation in pairs:
            node = _ROOT
            tokens = prompt + continuation[:-1]
            paths.append([node := children.setdefault((node, t), len(children)) for t in tokens])
        read = [path[len(prompt) - 1 :] for path, (prompt, _) in zip(paths, pairs, strict=True)]
        needed = sorted({node for nodes in read for node in nodes})
        known = self._known(children, set(needed))
        order = [*known, *(node for node in range(len(children)) if node not in known)]
        slots = torch.tensor(order).argsort()

        device, fresh = self._model.device, slice(len(known), None)
        tokens = torch.tensor([token for _, token in children])[order]
        depths, is_ancestor = _ancestry([slots[path] for path in paths], len(order), fresh)
        cache = self._cache([self._slots[old] for old in known.values()])
        logits = self._model(
            input_ids=tokens[None, fresh].to(device),
            position_ids=depths[None, fresh].to(device),
            attention_mask=self._masks(is_ancestor, depths[fresh, None] - depths),
            use_cache=True,
            logits_to_keep=(slots[needed] - len(known)).to(device),
            **{self._cache_name: cache},
        ).logits[0]
        self._children, self._slots = children, slots.tolist()
        self._states = [(layer.keys, layer.values) for layer in cache.layers]

        table, row_of = _log_probabilities(logits), {node: row for row, node in enumerate(needed)}
        sums = [
            table[[row_of[node] for node in nodes], continuation].sum()
            for nodes, (_, continuation) in zip(read, pairs, strict=True)
        ]
        return torch.stack(sums).tolist()

    def _known(self, children: dict[tuple[int, int], int], needed: set[int]) -> dict[int, int]:
        """The nodes that the last tree has, with their numbers there. It kept no logits."""
        known = {_ROOT: _ROOT}
        for (parent, token), node in children.items():
            if node not in needed and (edge := (known.get(parent, -2), token)) in self._children:
                known[node] = self._children[edge]
        del known[_ROOT]
        return known

    def _cache(self, slots: list[int]) -> Any:
        cache, kept = DynamicCache(), torch.tensor(slots, dtype=torch.long)
        for layer, (keys, values) in enumerate(self._states if slots else ()):
            kept = kept.to(keys.device)
            cache.update(keys.index_select(-2, kept), values.index_select(-2, kept), layer)
        return cache

    def _masks(self, is_ancestor: Tensor, distances: Tensor) -> Tensor | dict[str, Tensor]:
        def additive(window: int | None) -> Tensor:
            seen = is_ancestor & (distances < window) if window else is_ancestor
            mask = torch.zeros(seen.shape, dtype=self._model.dtype)
            mask.masked_fill_(~seen, torch.finfo(mask.dtype).min)
            return mask[None, None].to(self._model.device)

        window = getattr(self._config, "sliding_window", None)
        if len(self._kinds) == 2:
            return {"full_attention": additive(None), "sliding_attention": additive(window)}
        return additive(None if self._kinds == {"full_attention"} else window)


def _ancestry(paths: list[Tensor], count: int, fresh: slice) -> tuple[Tensor, Tensor]:
    """Each node's depth, and for the fresh ones which nodes lead to them, themselves included."""
    depths, owners = torch.zeros(2, count, dtype=torch.long)
    is_on_path = torch.zeros(len(paths), count, dtype=torch.bool)
    for index, path in enumerate(paths):
        depths[path], owners[path], is_on_path[index, path] = torch.arange(len(path)), index, True
    return depths, is_on_path[owners[fresh]] & (depths <= depths[fresh, None])


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
