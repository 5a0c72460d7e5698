"""Find an attention layer's query, key and value weights, and the rows of each attention head."""

import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._math.partition import POOLED, Partition, Segment
from .roles import Entry, class_names, is_lora, output_axis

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

# Layers whose fused projection holds all queries, then all keys, then all values.
_CONCATENATED_QKV = {
    "GPT2Attention",
    "ModernBertAttention",
    "MptAttention",
    "MultiheadAttention",
    "Phi3Attention",
}
# Layers whose fused projection repeats that order for each key head.
_INTERLEAVED_QKV = {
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

    def partition(self, pattern: Iterable[tuple[int, int]]) -> Partition:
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
            yield projection.weight, entry or _fallback_entry(projection)
    elif _is_named_attention(module) and _first_int_attribute(
        [module], f"{_HEAD_COUNTS} {_HEAD_SIZES}"
    ):
        for child in module.children():
            for projection in _matrices(child, "linear") if output_axis(child) is not None else ():
                yield projection.weight, _fallback_entry(projection)


def _fallback_entry(projection: _Projection) -> Entry:
    """One block for each output, if no heads were found. Finer blocks are closer to AdamW."""
    rule = "one for each output, as no heads were found"
    return Entry(projection.role, rule, projection.partition([(1, 1)]), guessed=True)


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
    """A linear layer's weight. In a wrapper such as LoRA's, that is the largest matrix."""
    found = [
        _Projection(role, weight, axis)
        for path, inner in layer.named_modules()
        if (axis := output_axis(inner)) is not None and not is_lora(path)
        for name, weight in inner.named_parameters()
        if _WEIGHT.fullmatch(name) and weight.ndim == 2
    ]
    largest = max((matrix.weight.numel() for matrix in found), default=0)
    return [matrix for matrix in found if matrix.weight.numel() == largest]


def _entry(
    module: nn.Module,
    config: Any,
    projection: _Projection,
    siblings: Sequence[_Projection],
    single_value_block: bool,
) -> Entry | None:
    """A projection's entry, or None if the attention heads are unknown or do not fit its matrix."""
    role, outputs = projection.role, projection.outputs
    if role == "value":
        rule = "one for the tensor" if single_value_block else "one for each output"
        return Entry(
            role, rule, projection.partition([(outputs, outputs) if single_value_block else (1, 1)])
        )

    size, count = _heads(module, config, siblings)
    if size is None:
        return None
    if role == "query" and class_names(module) & _GATED:
        rule, is_certain = "one for each head, and one for each gate", True
        pattern = [(size, size), (size, 1)]
    elif role in ("query", "key"):
        rule, pattern = "one for each head", [(size, size)]
        # A query projection of another size holds something besides the queries.
        is_certain = role == "key" or count is None or outputs == count * size
    else:
        rule = (
            f"one for each head, and one for {'all values' if single_value_block else 'each value'}"
        )
        layout, is_certain = _fused_layout(module, projection, size, count)
        pattern = _layout_to_pattern(layout, outputs, single_value_block)
    if not Partition.fits(pattern, outputs):
        return None
    return Entry(role, rule, projection.partition(pattern), guessed=not is_certain)


def _layout_to_pattern(
    layout: _Layout, outputs: int, single_value_block: bool
) -> list[tuple[int, int]]:
    """A fused layout as (rows, rows in a block), with the block size of its values filled in."""

    def span_of_values(length: int) -> int:
        if not single_value_block:
            return 1
        return length if sum(rows for rows, _ in layout) == outputs else POOLED

    return [(rows, span_of_values(rows) if head is None else head) for rows, head in layout]


def _heads(
    module: nn.Module, config: Any, projections: Sequence[_Projection]
) -> tuple[int | None, int | None]:
    """The size of a head and the number of query heads, as far as they are given."""
    count = _first_int_attribute([module, config], _HEAD_COUNTS)
    # The layer's attributes come first: in a multimodal model, the config may be another tower's.
    has_count = _first_int_attribute([module], _HEAD_COUNTS) is not None
    if size := _first_int_attribute([module] if has_count else [module, config], _HEAD_SIZES):
        return size, count
    for projection in projections:
        parts = {"query": 1, "qkv": 3}.get(projection.role)
        if count and parts and projection.outputs % (parts * count) == 0:
            return projection.outputs // (parts * count), count
    return None, count


def _first_int_attribute(sources: Sequence[Any], names: str) -> int | None:
    """The first positive integer among these attributes, whose names are separated by spaces."""
    values = (getattr(source, name, None) for source in sources for name in names.split())
    return next((value for value in values if type(value) is int and value > 0), None)


def _fused_layout(
    module: Any, projection: _Projection, size: int, count: int | None
) -> tuple[_Layout, bool]:
    """The order of a fused projection's rows, and whether it is known or only guessed."""
    kinds, outputs = class_names(module), projection.outputs
    if projection.role == "kv" and hasattr(module, "qk_nope_head_dim"):  # Latent attention.
        return [(module.qk_nope_head_dim,) * 2, (module.v_head_dim, None)], True
    if "CodeGenAttention" in kinds:
        return [(outputs // 12, size), (outputs // 12, None), (outputs // 12, size)], True

    queries = 0 if projection.role == "kv" else count * size if count else outputs // 3
    keys, left_over = divmod(outputs - queries, 2)
    if left_over or keys < size or keys % size:
        return [], False
    repeats = keys // size if kinds & _INTERLEAVED_QKV else 1
    pattern = [((queries + keys) // repeats, size), (keys // repeats, None)]
    return pattern, bool(kinds & (_CONCATENATED_QKV | _INTERLEAVED_QKV))
