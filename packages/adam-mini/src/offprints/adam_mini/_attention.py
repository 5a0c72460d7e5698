"""Queries, keys and values: finding them in an attention layer, and where each head's rows are."""

import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ._partition import POOLED, Partition, Segment
from ._roles import Entry, class_names, is_lora, output_axis

# A layer's role is what is left of its name without filler: q_proj, W_query and to_q are queries.
_FILLER = re.compile(r"^(w|to|linear|proj|fc)_?|(_b)?_?(proj(ection)?|lin(ear)?|attn)?(_weight)?$")
_ROLES = {
    **dict.fromkeys(["q", "query"], "query"),
    **dict.fromkeys(["k", "key"], "key"),
    **dict.fromkeys(["v", "value"], "value"),
    **dict.fromkeys(["qkv", "query_key_value"], "qkv"),
    **dict.fromkeys(["kv", "key_value"], "kv"),
}
# A linear layer's own matrix, also under pruning, weight norm or another parametrisation.
_WEIGHT = re.compile(r"weight(_orig|_v)?|parametrizations\.weight\.original1?")
_HEAD_SIZES = (
    "qk_head_dim head_dim head_size attention_head_size key_value_proj_dim dim_head d_head"
)
_HEAD_COUNTS = "num_heads num_attention_heads n_heads n_head nhead heads"

# Fused projections whose order has been checked: all queries, all keys and all values in turn...
_IN_TURN = {
    "GPT2Attention",
    "ModernBertAttention",
    "MptAttention",
    "MultiheadAttention",
    "Phi3Attention",
}
# ...or the same for one key head after another.
_BY_KEY_HEAD = {
    "BloomAttention",
    "DisentangledSelfAttention",
    "FalconAttention",
    "GPTBigCodeAttention",
    "GPTNeoXAttention",
    "PersimmonAttention",
}
# Query projections in which each head is followed by as many rows of its output gate.
_GATED = {"Qwen3NextAttention", "Qwen3_5Attention", "Qwen3_5MoeAttention"}

_Layout = list[tuple[int, int | None]]  # One repeat, as (rows, head size or None for values).


@dataclass(frozen=True)
class _Projection:
    role: str
    weight: Tensor
    axis: int

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.axis]

    def cut(self, pattern: Iterable[tuple[int, int]]) -> Partition:
        segments = tuple(Segment(*pair) for pair in pattern)
        return Partition(tuple(self.weight.shape), (self.axis,), segments)


def attention_entries(
    module: nn.Module, config: Any, *, single_value_block: bool
) -> Generator[tuple[Tensor, Entry]]:
    """The entries of a module's query, key and value weights, if it is an attention layer.

    Args:
        module: Any module.
        config: The configuration of the module or of its nearest ancestor with one, or None.
        single_value_block: Give all values one block.
    """
    projections = list(_projections(module))
    roles = {projection.role for projection in projections}
    if "qkv" in roles or ("query" in roles and roles & {"key", "kv"}):
        for projection in projections:
            entry = _entry(module, config, projection, projections, single_value_block)
            yield projection.weight, entry or _by_output(projection)
    elif _is_named_attention(module) and _first_number([module], f"{_HEAD_COUNTS} {_HEAD_SIZES}"):
        for child in module.children():
            for projection in _matrices(child, "linear") if output_axis(child) is not None else ():
                yield projection.weight, _by_output(projection)


def _by_output(projection: _Projection) -> Entry:
    """The guess when heads cannot be found. Rows are finer than heads, and so safe."""
    rule = "one for each output, as no heads were found"
    return Entry(projection.role, rule, projection.cut([(1, 1)]), guessed=True)


def _is_named_attention(module: nn.Module) -> bool:
    return re.search("Attention|Attn|MHA", " ".join(class_names(module))) is not None


def _role(module: nn.Module, name: str) -> str | None:
    if name == "c_attn":
        return "kv" if getattr(module, "is_cross_attention", False) else "qkv"
    if name in ("in_proj", "in_proj_weight"):  # State-space layers have heads and this name too.
        return "qkv" if _is_named_attention(module) else None
    return _ROLES.get(_FILLER.sub("", name.lower()))


def _projections(module: nn.Module) -> Generator[_Projection]:
    if isinstance(module, nn.MultiheadAttention):
        for name, weight in module.named_parameters(recurse=False):
            if role := _role(module, name):
                yield _Projection(role, weight, 0)
    for name, child in module.named_children():
        if role := _role(module, name):
            yield from _matrices(child, role)


def _matrices(layer: nn.Module, role: str) -> list[_Projection]:
    """A linear layer's matrix. In a wrapper it is the largest one, as adapters are smaller."""
    found = [
        _Projection(role, weight, axis)
        for path, inner in layer.named_modules()
        if (axis := output_axis(inner)) is not None and not is_lora(path)
        for name, weight in inner.named_parameters()
        if _WEIGHT.fullmatch(name) and weight.ndim == 2
    ]
    largest = max((each.weight.numel() for each in found), default=0)
    return [each for each in found if each.weight.numel() == largest]


def _entry(
    module: nn.Module,
    config: Any,
    projection: _Projection,
    siblings: Sequence[_Projection],
    single: bool,
) -> Entry | None:
    """None if the heads are unknown, or do not fit the matrix."""
    role, outputs = projection.role, projection.outputs
    if role == "value":
        rule = "one for the tensor" if single else "one for each output"
        return Entry(role, rule, projection.cut([(outputs, outputs) if single else (1, 1)]))

    size, count = _heads(module, config, siblings)
    if size is None:
        return None
    if role == "query" and class_names(module) & _GATED:
        rule, sure = "one for each head, and one for each gate", True
        pattern = [(size, size), (size, 1)]
    elif role in ("query", "key"):
        rule, pattern = "one for each head", [(size, size)]
        sure = role == "key" or count is None or outputs == count * size  # Or it holds more.
    else:
        rule = f"one for each head, and one for {'all values' if single else 'each value'}"
        layout, sure = _fused_layout(module, projection, size, count)
        pattern = _with_values(layout, outputs, single)
    if not Partition.fits(pattern, outputs):
        return None
    return Entry(role, rule, projection.cut(pattern), guessed=not sure)


def _with_values(layout: _Layout, outputs: int, single: bool) -> list[tuple[int, int]]:
    """Give the values of a fused layout their span."""

    def span_of_values(length: int) -> int:
        if not single:
            return 1
        return length if sum(rows for rows, _ in layout) == outputs else POOLED

    return [(rows, span_of_values(rows) if head is None else head) for rows, head in layout]


def _heads(
    module: nn.Module, config: Any, projections: Sequence[_Projection]
) -> tuple[int | None, int | None]:
    """The size of a head and the number of query heads, as far as they are given."""
    count = _first_number([module, config], _HEAD_COUNTS)
    # What the layer says of itself comes first: a configuration may be that of another tower.
    own = _first_number([module], _HEAD_COUNTS)
    if size := _first_number([module] if own else [module, config], _HEAD_SIZES):
        return size, count
    for projection in projections:
        parts = {"query": 1, "qkv": 3}.get(projection.role)
        if count and parts and projection.outputs % (parts * count) == 0:
            return projection.outputs // (parts * count), count
    return None, count


def _first_number(sources: Sequence[Any], names: str) -> int | None:
    values = (getattr(source, name, None) for source in sources for name in names.split())
    return next((value for value in values if type(value) is int and value > 0), None)


def _fused_layout(
    module: Any, projection: _Projection, size: int, count: int | None
) -> tuple[_Layout, bool]:
    """The order of a fused layer's rows, and whether that is sure."""
    kinds, outputs = class_names(module), projection.outputs
    if projection.role == "kv" and hasattr(module, "qk_nope_head_dim"):  # Latent attention.
        return [(module.qk_nope_head_dim,) * 2, (module.v_head_dim, None)], True
    if "CodeGenAttention" in kinds:
        return [(outputs // 12, size), (outputs // 12, None), (outputs // 12, size)], True

    queries = 0 if projection.role == "kv" else count * size if count else outputs // 3
    keys, left_over = divmod(outputs - queries, 2)
    if left_over or keys < size or keys % size:
        return [], False
    repeats = keys // size if kinds & _BY_KEY_HEAD else 1
    pattern = [((queries + keys) // repeats, size), (keys // repeats, None)]
    return pattern, bool(kinds & (_IN_TURN | _BY_KEY_HEAD))
