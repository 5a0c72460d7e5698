"""Queries, keys and values: finding them in an attention layer, and where each head's rows are."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ._partition import POOLED, Partition, Segment
from ._roles import Entry, class_names, is_lora, output_axis

_NAMES = {
    "query": "q_proj query q wq w_q q_lin query_proj to_q q_attn q_b_proj q_proj_weight",
    "key": "k_proj key k wk w_k k_lin key_proj to_k k_proj_weight",
    "value": "v_proj value v wv w_v v_lin value_proj to_v v_proj_weight",
    "qkv": "qkv qkv_proj wqkv w_qkv to_qkv c_attn query_key_value in_proj_weight",
    "kv": "kv kv_proj wkv to_kv key_value kv_b_proj",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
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
    "FalconAttention",
    "GPTBigCodeAttention",
    "GPTNeoXAttention",
    "PersimmonAttention",
}
# Query projections in which each head is followed by as many rows of its output gate.
_GATED = {"Qwen3NextAttention", "Qwen3_5Attention", "Qwen3_5MoeAttention"}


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
    if "qkv" not in roles and not ("query" in roles and roles & {"key", "kv"}):
        return
    for projection in projections:
        try:
            entry = _entry(module, config, projection, projections, single_value_block)
        except ValueError:  # The heads are unknown, or do not fit. Rows are finer, and so safe.
            rule = "one for each output, as its heads were not found"
            entry = Entry(projection.role, rule, projection.cut([(1, 1)]), guessed=True)
        yield projection.weight, entry


def _projections(module: nn.Module) -> Generator[_Projection]:
    if isinstance(module, nn.MultiheadAttention):
        for name, weight in module.named_parameters(recurse=False):
            if name in _ROLES:
                yield _Projection(_ROLES[name], weight, 0)
    for name, child in module.named_children():
        if (role := _ROLES.get(name.lower())) is None:
            continue
        if role == "qkv" and getattr(module, "is_cross_attention", False) and name == "c_attn":
            role = "kv"
        for path, layer in child.named_modules():  # PEFT and others wrap the layer.
            axis, weight = output_axis(layer), getattr(layer, "weight", None)
            is_matrix = isinstance(weight, nn.Parameter) and weight.ndim == 2
            if axis is not None and is_matrix and not is_lora(path):
                yield _Projection(role, weight, axis)


def _entry(
    module: nn.Module,
    config: Any,
    projection: _Projection,
    siblings: Sequence[_Projection],
    single: bool,
) -> Entry:
    role, outputs = projection.role, projection.outputs
    if role == "value":
        rule = "one for the tensor" if single else "one for each output"
        return Entry(role, rule, projection.cut([(outputs, outputs) if single else (1, 1)]))

    size, count = _heads(module, config, siblings)
    if role == "query" and class_names(module) & _GATED:
        rule = "one for each head, and one for each gate"
        return Entry(role, rule, projection.cut([(size, size), (size, 1)]))
    if role in ("query", "key"):
        # A query of another width holds something else too.
        odd = role == "query" and count is not None and outputs != count * size
        return Entry(role, "one for each head", projection.cut([(size, size)]), guessed=odd)

    pattern, known = _fused_layout(module, projection, size, count)
    repeated = sum(length for length, _ in pattern) < outputs
    pattern = [
        (length, span or ((POOLED if repeated else length) if single else 1))
        for length, span in pattern
    ]
    rule = f"one for each head, and one for {'all values' if single else 'each value'}"
    return Entry(role, rule, projection.cut(pattern), guessed=not known)


def _heads(
    module: nn.Module, config: Any, projections: Sequence[_Projection]
) -> tuple[int, int | None]:
    """The size of a head, and the number of query heads if that is given."""
    count = _first_number([module, config], _HEAD_COUNTS)
    # What the layer says of itself comes first: a configuration may be that of another tower.
    own = _first_number([module], _HEAD_COUNTS)
    if size := _first_number([module] if own else [module, config], _HEAD_SIZES):
        return size, count
    for projection in projections:
        parts = {"query": 1, "qkv": 3}.get(projection.role)
        if count and parts and projection.outputs % (parts * count) == 0:
            return projection.outputs // (parts * count), count
    raise ValueError("no head size")


def _first_number(sources: Sequence[Any], names: str) -> int | None:
    values = (getattr(source, name, None) for source in sources for name in names.split())
    return next((value for value in values if type(value) is int and value > 0), None)


def _fused_layout(
    module: Any, projection: _Projection, size: int, count: int | None
) -> tuple[list[tuple[int, int | None]], bool]:
    """One repeat of the rows as (rows, head size or None for values), and whether that is sure."""
    kinds, outputs = class_names(module), projection.outputs
    if projection.role == "kv" and hasattr(module, "qk_nope_head_dim"):  # Latent attention.
        return [(module.qk_nope_head_dim,) * 2, (module.v_head_dim, None)], True
    if "CodeGenAttention" in kinds:
        return [(outputs // 12, size), (outputs // 12, None), (outputs // 12, size)], True

    queries = 0 if projection.role == "kv" else count * size if count else outputs // 3
    keys, left_over = divmod(outputs - queries, 2)
    if left_over or keys < size or keys % size:
        raise ValueError("the heads do not fit")
    repeats = keys // size if kinds & _BY_KEY_HEAD else 1
    pattern = [((queries + keys) // repeats, size), (keys // repeats, None)]
    return pattern, bool(kinds & (_IN_TURN | _BY_KEY_HEAD))
