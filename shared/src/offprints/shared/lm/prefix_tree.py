"""Many sequences in one row of tokens, in which a prefix that they share stands once.

    sequences   a b c d        row         a b c d e f
                a b e f        positions   0 1 2 3 2 3

A mask lets each token attend only to its ancestors, and it keeps the position that it has in its
own sequence. A causal model then gives every token the hidden state that it would have alone.
Not every model follows such a mask and positions: ask `tree_obstacle` and `tree_limits` first.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..torch_utils import eval_mode
from .model_info import unwrap_model
from .scoring import log_probs

ROOT = -1
# What a model raises when it cannot take a mask of this shape, or position ids.
MISFITS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class PrefixTree:
    """A trie of token sequences. Nodes are numbered as they are added, ancestors first.

    Attributes:
        tokens: Each node's token.
        positions: Each node's position in its sequences.
        parents: Each node's parent. That of a sequence's first token is negative.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._branch_starts: list[int] = []  # A branch is the run of nodes that one `add` made.

    def __len__(self) -> int:
        return len(self.tokens)

    def find(self, tokens: Iterable[int], *, after: int = ROOT) -> list[int]:
        """The nodes of the longest prefix of `tokens` that the tree holds."""
        path = []
        for token in tokens:
            if (after := self._children.get((after, token), ROOT)) == ROOT:
                break
            path.append(after)
        return path

    def add(self, tokens: Sequence[int], *, after: int = ROOT) -> list[int]:
        """Add a sequence, and give the node of each of its tokens.

        Args:
            tokens: The sequence, or its continuation from the node `after`.
            after: A node, or a root. Any negative number is a root, and sequences under
                different roots share nothing.
        """
        path = self.find(tokens, after=after)
        if not (rest := tokens[len(path) :]):
            return path
        parent = path[-1] if path else after
        start = self.positions[parent] + 1 if parent >= 0 else 0
        nodes = range(len(self), len(self) + len(rest))
        parents = [parent, *nodes[:-1]]
        self._branch_starts.append(nodes.start)
        self._children.update(zip(zip(parents, rest, strict=True), nodes, strict=True))
        self.tokens += rest
        self.parents += parents
        self.positions += range(start, start + len(rest))
        return [*path, *nodes]

    def visibility(self, *, start: int = 0, device: torch.device | str = "cpu") -> Tensor:
        """Which nodes each node attends to: itself and its ancestors.

        Args:
            start: Leave out the rows of the nodes before this one, which a KV cache holds.
            device: Of the result.

        Returns:
            Booleans of shape `(nodes - start, nodes)`.
        """
        starts = self._branch_starts
        # Only the branches from the one that holds `start` on get a row.
        bounds = [*starts[max(bisect_right(starts, start) - 1, 0) :], len(self)]
        on_path = np.zeros((len(bounds) - 1, len(self)), dtype=bool)  # To each branch's last node.
        for row, end in zip(on_path, bounds[1:], strict=True):
            node = end - 1
            while node >= 0:  # Up to the root, a branch at a time.
                first = starts[bisect_right(starts, node) - 1]
                row[first : node + 1] = True
                node = self.parents[first]
        branch_of = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))[start - bounds[0] :]
        rows = torch.from_numpy(branch_of).to(device)
        return torch.from_numpy(on_path).to(device).index_select(0, rows).tril_(start)

    def inputs(
        self, dtype: torch.dtype, device: torch.device | str, *, start: int = 0
    ) -> dict[str, Tensor]:
        """A model's arguments for one row, of the nodes from `start` on."""
        return {
            "input_ids": torch.tensor([self.tokens[start:]], device=device),
            "position_ids": torch.tensor([self.positions[start:]], device=device),
            "attention_mask": additive_mask(self.visibility(start=start, device=device), dtype),
        }


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """From booleans, `(queries, keys)` or `(rows, queries, keys)`, Transformers' 4D mask."""
    mask = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return mask.masked_fill_(visible, 0).view(-1, 1, *visible.shape[-2:])


@dataclass(frozen=True)
class TreeLimits:
    """The most tokens for which a tree is exact on a model.

    Attributes:
        row: In the whole row. GPT-Neo's window counts along the row, and some models keep a
            causal mask of a fixed size.
        rotary: In one sequence, because of LongRoPE. It picks its factors by the row's largest
            position, so a long sequence would change the rotation of the short ones beside it.
        window: In one sequence, because a custom mask replaces a sliding window. A caller that
            puts the window into its mask need not heed this.
    """

    row: int
    rotary: int
    window: int

    @property
    def sequence(self) -> int:
        """In one sequence, for any of these reasons."""
        return min(self.row, self.rotary, self.window)


def tree_limits(model: Any) -> TreeLimits:
    """Read the limits from a model's configuration. Where there is none it is `sys.maxsize`."""
    config = unwrap_model(model).config.get_text_config()

    def smallest(*limits: object) -> int:
        return min((n for n in limits if isinstance(n, int) and n > 0), default=sys.maxsize)

    def setting(name: str) -> object:
        return getattr(config, name, None)

    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]  # By layer type.
    original = "original_max_position_embeddings"
    long_ropes = [parameters for parameters in ropes if parameters.get("rope_type") == "longrope"]
    return TreeLimits(
        row=smallest(setting("window_size"), setting("max_position_embeddings")),
        rotary=smallest(*(rope.get(original, setting(original)) for rope in long_ropes)),
        window=smallest(setting("sliding_window"), setting("attention_chunk_size")),
    )


def tree_obstacle(model: Any, *, device: torch.device | None = None, **options: Any) -> str | None:
    """Why a decoder would misread a tree, or None if it reads one exactly.

    The model is tried on a small tree, against plain passes. The tokens are fixed, so all ranks
    of a distributed run make the same calls and reach the same verdict.

    Args:
        model: What to call, with any wrappers.
        device: Of its inputs, if not the model's own.
        options: More arguments for each forward pass.
    """
    if obstacle := _known_obstacle(unwrap_model(model)):
        return obstacle
    with torch.no_grad(), eval_mode(model):
        try:
            follows = _follows_tree(model, device or unwrap_model(model).device, options)
        except torch.OutOfMemoryError:
            raise
        except MISFITS:
            follows = False
    return None if follows else "the model does not follow a custom mask and position ids"


def is_exact(
    found: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
    *,
    controls: Callable[[], Iterable[Tensor]] = tuple,
) -> bool:
    """Whether a fast path's values differ from a plain pass's by rounding alone.

    In half precision, rounding can be as large as the error of a wrong mask. So there the values
    must also be clearly nearer to the expected ones than those of wrong layouts are.

    Args:
        found: Log-probabilities or hidden states from the fast path.
        expected: The same from plain passes. Errors are measured against their spread.
        dtype: That of the model's weights.
        controls: Gives the same values from layouts that are wrong on purpose. It is called only
            if they are needed.
    """
    is_finite = expected.isfinite()  # Some models rule tokens out with -inf.
    if not is_finite.any():
        return False

    def error(values: Tensor) -> float:
        return (values[is_finite] - expected[is_finite]).abs().mean().item()

    spread, found_error = expected[is_finite].std().item(), error(found)
    if found_error <= 1e-4 * spread:
        return True
    is_half = dtype.itemsize < 4 or torch.is_autocast_enabled(found.device.type)
    if not found_error <= (0.1 if is_half else 2e-3) * spread:
        return False
    return all(found_error < error(wrong) / 2 for wrong in controls())


def _known_obstacle(bare: Any) -> str | None:
    """What rules a tree out, though rounding could hide it from a short trial."""
    config = bare.config.get_text_config()
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"{config._attn_implementation} takes no custom mask"
    layers = set(getattr(config, "layer_types", None) or ())
    has_convolutions = any(isinstance(part, nn.Conv1d) for part in bare.get_decoder().modules())
    if getattr(bare, "_is_stateful", False) or layers - _PLAIN_LAYERS or has_convolutions:
        return "the model has recurrent or other special layers"
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        return "ALiBi ignores position ids"
    adapters = getattr(bare, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return "activated LoRA needs one sequence a row"
    if any(getattr(adapter, "is_prompt_learning", False) for adapter in adapters):
        return "prompt tuning adds tokens of its own"
    return None


def _follows_tree(model: Any, device: torch.device, options: dict[str, Any]) -> bool:
    """Put two sequences with a shared prefix into a tree, and compare the second one's branch."""
    bare, limits = unwrap_model(model), tree_limits(model)
    length, shared = min(8, limits.sequence, limits.row // 2), 2
    vocabulary = bare.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randint(vocabulary // 2, (2, length), generator=generator).tolist()
    second[: shared + 1] = [*first[:shared], first[shared] + 1]
    tree = PrefixTree()
    tree.add(first)
    tree.add(second)
    inputs = tree.inputs(bare.dtype, device)

    def branch(**inputs: Tensor) -> Tensor:
        logits = model(**inputs, **{"use_cache": False, **options}).logits
        return log_probs(logits[0, shared - length :])

    def controls() -> Iterable[Tensor]:
        causal = torch.ones(len(tree), len(tree), dtype=torch.bool, device=device).tril()
        yield branch(**inputs | {"attention_mask": additive_mask(causal, bare.dtype)})
        yield branch(**inputs | {"position_ids": torch.arange(len(tree), device=device)[None]})

    alone = torch.tensor([second], device=device)
    expected = branch(input_ids=alone, attention_mask=torch.ones_like(alone))
    return is_exact(branch(**inputs), expected, bare.dtype, controls=controls)
