"""Score many near-identical texts in one forward pass, which computes each distinct prefix once.

The texts form a prefix tree. The nodes that the last pass also had come from its KV cache, so a
candidate costs only the tokens from its edit on. The others go into one row, under a mask that
lets each node attend to its ancestors.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from offprints.shared.lm import kv_cache_name
from offprints.shared.lm.prefix_tree import (
    MISFITS,
    ROOT,
    PrefixTree,
    additive_mask,
    is_exact,
    tree_limits,
    tree_obstacle,
)
from offprints.shared.lm.scoring import log_probs, logits_at, token_log_probs

logger = logging.getLogger(__name__)

Pair = tuple[list[int], list[int]]  # A prompt, and the continuation that is scored.


def plain_scores(model: Any, pairs: Sequence[Pair]) -> list[float]:
    """Each continuation's log-probability, by a full forward pass of its own."""
    return [token_log_probs(_plain_logits(model, pair), pair[1]).sum().item() for pair in pairs]


def _plain_logits(model: Any, pair: Pair) -> Tensor:
    tokens = _input_tokens(pair)
    input_ids = torch.tensor([tokens], device=model.device)
    positions = range(len(pair[0]) - 1, len(tokens))
    return logits_at(model, positions, input_ids=input_ids, use_cache=False)


def _input_tokens(pair: Pair) -> list[int]:
    """What the model reads. The continuation's last token is only predicted."""
    prompt, continuation = pair
    return prompt + continuation[:-1]


class TreeScorer:
    """Gives what `plain_scores` does, and falls back on it where a tree would not be exact."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config.get_text_config()
        self._layer_types = set(getattr(self._config, "layer_types", None) or ())
        self._limits, self._cache_name = tree_limits(model), kv_cache_name(model)
        self.is_usable: bool | None = None  # The first call finds out.
        self._last_tree = PrefixTree()
        self._last_states: list[tuple[Tensor, Tensor]] = []  # Its keys and values, by layer.

    def __call__(self, pairs: Sequence[Pair]) -> list[float]:
        if self.is_usable is None:
            if obstacle := self._obstacle(pairs[0]):
                logger.warning("The search uses full passes, which is slower: %s.", obstacle)
            self.is_usable = obstacle is None
        return self._score(pairs) if self.is_usable else plain_scores(self._model, pairs)

    def _obstacle(self, pair: Pair) -> str | None:
        """Why this model needs full passes. The KV cache and any window are tried on `pair`."""
        if obstacle := tree_obstacle(self._model):
            return obstacle
        if not self._layer_types <= {"full_attention", "sliding_attention"}:
            return "the model has chunked attention"
        prompt, token = pair[0][: self._limits.row // 2], pair[1][:1]
        half = len(prompt) // 2
        edited = prompt[:half] + prompt[half:][::-1]
        try:
            self._forward([(edited, token)])
            found, (_, rows) = self._forward([(edited, token), (prompt, token)])
        except torch.OutOfMemoryError:
            raise
        except MISFITS:
            return "the model does not take a KV cache with a custom mask"
        expected = log_probs(_plain_logits(self._model, (prompt, token)))
        if not is_exact(found[rows], expected, self._model.dtype):
            return "cached scores differ on this model"
        return None

    def _score(self, pairs: Sequence[Pair]) -> list[float]:
        """Score the pairs in one pass, or in several if the model's limits ask for it."""
        # LongRoPE rotates a whole row by its longest sequence, so short and long ones stay apart.
        is_long = [len(_input_tokens(pair)) > self._limits.rotary for pair in pairs]
        if any(is_long) and not all(is_long):
            return self._score_in_two_parts(pairs, is_long)
        if not _fits_in_one_row(pairs, self._limits.row):
            if len(pairs) == 1:
                return plain_scores(self._model, pairs)
            return self._score_in_two_parts(pairs, [2 * n < len(pairs) for n in range(len(pairs))])
        table, rows = self._forward(pairs)
        sums = [table[steps, tokens].sum() for steps, (_, tokens) in zip(rows, pairs, strict=True)]
        return torch.stack(sums).tolist()

    def _score_in_two_parts(self, pairs: Sequence[Pair], is_first: list[bool]) -> list[float]:
        scores: dict[int, float] = {}
        for side in (True, False):
            part = [index for index in range(len(pairs)) if is_first[index] == side]
            scores.update(zip(part, self._score([pairs[index] for index in part]), strict=True))
        return [scores[index] for index in range(len(pairs))]

    def _forward(self, pairs: Sequence[Pair]) -> tuple[Tensor, list[list[int]]]:
        """One pass: a table of log-probabilities, and its row for each continuation's tokens."""
        tree, prefixes, last_nodes = self._cached_prefixes(pairs)
        start, predictors = len(tree), []
        for pair, prefix in zip(pairs, prefixes, strict=True):
            rest = _input_tokens(pair)[len(prefix) :]
            nodes = tree.add(rest, after=prefix[-1] if prefix else ROOT)
            predictors.append(nodes[-len(pair[1]) :])
        needed = sorted({node for nodes in predictors for node in nodes})

        device, cache = self._model.device, self._kv_cache(last_nodes)
        logits = logits_at(
            self._model,
            [node - start for node in needed],
            input_ids=torch.tensor([tree.tokens[start:]], device=device),
            position_ids=torch.tensor([tree.positions[start:]], device=device),
            attention_mask=self._masks(tree, start),
            use_cache=True,
            **{self._cache_name: cache},
        )
        self._last_tree = tree
        self._last_states = [(layer.keys, layer.values) for layer in cache.layers]
        row_of = {node: row for row, node in enumerate(needed)}
        return log_probs(logits), [[row_of[node] for node in nodes] for nodes in predictors]

    def _cached_prefixes(
        self, pairs: Sequence[Pair]
    ) -> tuple[PrefixTree, list[list[int]], list[int]]:
        """Begin a new tree with what the last pass has computed of these pairs.

        Returns:
            The tree, each pair's nodes in it, and each node's number in the last tree.
        """
        last, sequences = self._last_tree, list(map(_input_tokens, pairs))
        was_long = max(last.positions, default=0) >= self._limits.rotary
        if was_long != (len(sequences[0]) > self._limits.rotary):
            last = PrefixTree()  # LongRoPE rotated its keys by the other factors.
        paths = list(map(last.find, sequences))
        # No logits were kept, so a prompt's last token and all that follows it run again.
        prompt_ends = {
            path[len(prompt) - 1]
            for path, (prompt, _) in zip(paths, pairs, strict=True)
            if len(path) >= len(prompt)
        }
        tree, prefixes, last_nodes = PrefixTree(), [], []
        for sequence, path in zip(sequences, paths, strict=True):
            length = min(map(path.index, prompt_ends.intersection(path)), default=len(path))
            prefixes.append(tree.add(sequence[:length]))
            added = len(tree) - len(last_nodes)
            last_nodes += path[length - added : length]
        return tree, prefixes, last_nodes

    def _kv_cache(self, nodes: list[int]) -> Any:
        """A cache with the keys and values of these nodes of the last tree."""
        cache, kept = DynamicCache(), torch.tensor(nodes, dtype=torch.long)
        for layer, (keys, values) in enumerate(self._last_states if nodes else ()):
            kept = kept.to(keys.device)
            cache.update(keys.index_select(-2, kept), values.index_select(-2, kept), layer)
        return cache

    def _masks(self, tree: PrefixTree, start: int) -> Tensor | dict[str, Tensor]:
        """The mask of the nodes from `start` on. It replaces any sliding window, so it holds it."""
        device, dtype = self._model.device, self._model.dtype
        visible = tree.visibility(start=start, device=device)
        window = getattr(self._config, "sliding_window", None)
        if not window or self._layer_types == {"full_attention"}:
            return additive_mask(visible, dtype)
        positions = torch.tensor(tree.positions, device=device)
        sliding = additive_mask(visible & (positions[start:, None] - positions < window), dtype)
        if "full_attention" not in self._layer_types:
            return sliding
        return {"full_attention": additive_mask(visible, dtype), "sliding_attention": sliding}


def _fits_in_one_row(pairs: Sequence[Pair], limit: int) -> bool:
    """Whether their tree has at most `limit` nodes."""
    sequences = list(map(_input_tokens, pairs))
    if sum(map(len, sequences)) <= limit:
        return True
    tree = PrefixTree()
    for sequence in sequences:
        tree.add(sequence)
    return len(tree) <= limit
