"""Find a Hugging Face decoder's attention heads, and hook them to multiply them by gains."""

import operator
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from offprints.shared.errors import InputError

from .._math.types import Head, Mode

# Where the queries are in the query module's output: in its first columns, interleaved with each
# head's key and value, or by head along the second axis.
QueryLayout = Literal["first", "interleaved", "transposed"]

# Names of modules, by preference. A query norm comes first, as it would undo a scaling before it.
_QUERIES = (
    *("q_norm", "q_layernorm", "query_layernorm"),
    *("q_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"),
)
_OUTPUTS = ("o_proj", "out_proj", "c_proj", "dense")


@dataclass(frozen=True)
class AttentionLayer:
    """One layer's attention.

    Attributes:
        query: The module that gives the queries.
        output: The output projection.
        sinks: Each head's logit for attending to nothing, as in gpt-oss.
        gate: A projection that gives each head's query and then its output gate, as in Qwen3.5.
    """

    query: nn.Module
    output: nn.Module
    head_size: int
    sinks: Tensor | None
    gate: nn.Module | None


@dataclass(frozen=True)
class Architecture:
    """A model's transformer blocks and, by layer number, the attention of those that have any."""

    decoder: Any
    blocks: list[nn.Module]
    attention: dict[int, AttentionLayer]
    heads_per_layer: int
    layout: QueryLayout = "first"

    @property
    def heads(self) -> list[Head]:
        return [(layer, head) for layer in self.attention for head in range(self.heads_per_layer)]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks), self.heads_per_layer

    @property
    def forward_options(self) -> dict[str, Any]:
        """Arguments that switch off the KV cache and a mixture of experts' router logits."""
        routes = getattr(self.decoder.config.get_text_config(), "output_router_logits", False)
        return {"use_cache": False, **({"output_router_logits": False} if routes else {})}

    def check_heads(self, heads: Iterable[Head]) -> tuple[Head, ...]:
        """Refuse heads that the model lacks, and give the others as distinct pairs of integers."""
        try:
            pairs = [(operator.index(layer), operator.index(head)) for layer, head in heads]
        except (TypeError, ValueError) as error:
            raise InputError(
                f"`heads` is {heads!r:.60}. Give a list of (layer, head) pairs, such as [(4, 5)]."
            ) from error
        for layer, head in pairs:
            if 0 <= layer < len(self.blocks) and layer not in self.attention:
                raise InputError(f"Layer {layer} has no attention. Use {list(self.attention)}.")
            if layer not in self.attention or not 0 <= head < self.heads_per_layer:
                raise InputError(
                    f"There is no head ({layer}, {head}). This model's layers go from 0 to "
                    f"{len(self.blocks) - 1}, and its query heads to {self.heads_per_layer - 1}."
                )
        return tuple(dict.fromkeys(pairs))


def find_architecture(model: nn.Module) -> Architecture:
    """Find the modules by their usual names. Only the self-check shows whether they are right."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    decoder = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if decoder is None or decoder.config.is_encoder_decoder:
        raise InputError(
            f"`model` is a {type(model).__name__}. Give a Hugging Face decoder, as loaded by "
            "AutoModelForCausalLM."
        )
    config = decoder.config.get_text_config()
    for blocks in decoder.get_decoder().modules():
        if not isinstance(blocks, nn.ModuleList):
            continue
        if found := {
            layer: attention
            for layer, block in enumerate(blocks)
            if (attention := _find_attention(block))
        }:
            count = config.num_attention_heads
            attention = {
                layer: _attention_layer(attention, count, config.hidden_size // count)
                for layer, attention in found.items()
            }
            return Architecture(decoder, list(blocks), attention, count)
    raise InputError(
        f"{type(decoder).__name__} has no attention with a known query and output projection, so "
        "its heads cannot be ablated."
    )


def _find_attention(block: nn.Module) -> nn.Module | None:
    found = (
        module
        for module in block.modules()
        if _child(module, _QUERIES) and _child(module, _OUTPUTS)
    )
    return next(found, None)


def _attention_layer(attention: nn.Module, heads: int, usual_size: int) -> AttentionLayer:
    size = getattr(attention, "head_dim", None) or usual_size
    projection, sinks = _child(attention, ["q_proj"]), getattr(attention, "sinks", None)
    gate = projection if getattr(projection, "out_features", 0) == 2 * heads * size else None
    return AttentionLayer(
        _child(attention, _QUERIES), _child(attention, _OUTPUTS), size, sinks, gate
    )


def _child(module: nn.Module, names: Iterable[str]) -> Any:
    children = dict(module.named_children())
    return next((children[name] for name in names if name in children), None)


@contextmanager
def scale_heads(
    architecture: Architecture, gains: Mapping[int, Tensor], mode: Mode
) -> Generator[None]:
    """Multiply the heads' queries ("uniform") or outputs ("scale") by gains.

    Keys and values are never touched, as several heads may share them. The hooks are on the outer
    modules, so they cover what an adapter adds.

    Args:
        architecture: The model's attention modules.
        gains: By layer, shape `(1, heads)`, or `(batch, heads)` for each row to have its own.
        mode: Which ablation.
    """
    with ExitStack() as hooks, uncompiled():
        for layer, layer_gains in gains.items():
            attention = architecture.attention[layer]
            if mode == "uniform":
                hook = attention.query.register_forward_hook(
                    partial(_scale_queries, architecture.layout, attention.head_size, layer_gains)
                )
            else:
                hook = attention.output.register_forward_pre_hook(
                    partial(_scale_outputs, layer_gains)
                )
            hooks.enter_context(hook)
        yield


def uncompiled() -> Any:
    """A context in which `torch.compile` is set aside, as its graphs do not see later hooks."""
    return torch.compiler.set_stance("force_eager")


def _scale_outputs(gains: Tensor, _: nn.Module, arguments: tuple) -> tuple:
    """A forward pre-hook on an output projection, whose input is the heads' outputs."""
    by_head = arguments[0].unflatten(-1, (gains.shape[1], -1))
    return (by_head * gains.to(by_head)[:, None, :, None]).flatten(-2), *arguments[1:]


def _scale_queries(
    layout: QueryLayout, size: int, gains: Tensor, _: nn.Module, __: tuple, out: Tensor
) -> Tensor:
    """A forward hook on a query module, which leaves the keys and values of a fused one alone."""
    gains = gains.to(out)
    if layout == "transposed":
        return out * gains[:, :, None, None]
    if layout == "interleaved":
        gains = torch.stack([gains, *[torch.ones_like(gains)] * 2], dim=-1).flatten(1)
    columns, flat = gains.repeat_interleave(size, dim=1), out.flatten(2)
    columns = nn.functional.pad(columns, (0, flat.shape[-1] - columns.shape[1]), value=1.0)
    return (flat * columns[:, None]).view(out.shape)


def replace_input(block: nn.Module, change: Callable[[Tensor], Tensor]) -> Any:
    """Hook a function in between a block and its hidden states. The handle is a context manager."""

    def hook(_: nn.Module, arguments: tuple, named: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if arguments:
            return (change(arguments[0]), *arguments[1:]), named
        return arguments, {**named, "hidden_states": change(named["hidden_states"])}

    return block.register_forward_pre_hook(hook, with_kwargs=True)
