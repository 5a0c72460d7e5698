"""Where a Hugging Face decoder keeps its heads, and hooks that multiply them by gains."""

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

from ._names import Head, Mode

# The heads' queries come first, or alternate with their keys and values, or are the second axis.
Layout = Literal["first", "interleaved", "transposed"]

# A norm would undo a scaling before it, so it is preferred to the projection.
_QUERIES = (
    *("q_norm", "q_layernorm", "query_layernorm"),
    *("q_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"),
)
_OUTPUTS = ("o_proj", "out_proj", "c_proj", "dense")


@dataclass(frozen=True)
class Site:
    """One layer's attention: the module that gives the queries, and the one that reads heads."""

    query: nn.Module
    output: nn.Module
    head_size: int


@dataclass(frozen=True)
class Anatomy:
    """A model's blocks, and by layer the attention of those that have any."""

    decoder: Any
    blocks: list[nn.Module]
    sites: dict[int, Site]
    heads_per_layer: int
    layout: Layout = "first"

    @property
    def heads(self) -> list[Head]:
        return [(layer, head) for layer in self.sites for head in range(self.heads_per_layer)]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks), self.heads_per_layer

    @property
    def bare(self) -> dict[str, Any]:
        """Arguments with which the model computes logits alone."""
        routes = getattr(self.decoder.config.get_text_config(), "output_router_logits", False)
        return {"use_cache": False, **({"output_router_logits": False} if routes else {})}

    def checked(self, heads: Iterable[Head]) -> tuple[Head, ...]:
        """The heads as pairs of plain integers, each once."""
        try:
            pairs = [(operator.index(layer), operator.index(head)) for layer, head in heads]
        except (TypeError, ValueError) as error:
            raise InputError(
                f"`heads` is {heads!r:.60}. Give a list of (layer, head) pairs, such as [(4, 5)]."
            ) from error
        for layer, head in pairs:
            if 0 <= layer < len(self.blocks) and layer not in self.sites:
                raise InputError(f"Layer {layer} has no attention. Use {list(self.sites)}.")
            if layer not in self.sites or not 0 <= head < self.heads_per_layer:
                raise InputError(
                    f"There is no head ({layer}, {head}). This model's layers go from 0 to "
                    f"{len(self.blocks) - 1}, and its query heads to {self.heads_per_layer - 1}."
                )
        return tuple(dict.fromkeys(pairs))


def find_anatomy(model: nn.Module) -> Anatomy:
    """Look the parts up by their names. Only the self-check shows whether they are right."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    decoder = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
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
            layer: own for layer, block in enumerate(blocks) if (own := _attention(block))
        }:
            count = config.num_attention_heads
            sites = {layer: _site(own, config.hidden_size // count) for layer, own in found.items()}
            return Anatomy(decoder, list(blocks), sites, count)
    raise InputError(
        f"{type(decoder).__name__} has no attention with a known query and output projection, so "
        "its heads cannot be ablated."
    )


def _attention(block: nn.Module) -> nn.Module | None:
    found = (own for own in block.modules() if _child(own, _QUERIES) and _child(own, _OUTPUTS))
    return next(found, None)


def _site(attention: nn.Module, usual_size: int) -> Site:
    size = getattr(attention, "head_dim", None) or usual_size
    return Site(_child(attention, _QUERIES), _child(attention, _OUTPUTS), size)


def _child(module: nn.Module, names: Iterable[str]) -> Any:
    children = dict(module.named_children())
    return next((children[name] for name in names if name in children), None)


@contextmanager
def scaling(anatomy: Anatomy, gains: Mapping[int, Tensor], mode: Mode) -> Generator[None]:
    """Multiply the heads' queries ("uniform") or outputs ("scale") by gains.

    Keys and values are never touched, as several heads may share them. The hooks are on the outer
    modules, so they cover what an adapter adds.

    Args:
        anatomy: The model's.
        gains: By layer, shape `(1, heads)`, or `(batch, heads)` for each row to have its own.
        mode: Which ablation.
    """
    with ExitStack() as hooks, uncompiled():
        for layer, own in gains.items():
            site = anatomy.sites[layer]
            if mode == "uniform":
                hook = site.query.register_forward_hook(
                    partial(_scale_queries, anatomy.layout, site.head_size, own)
                )
            else:
                hook = site.output.register_forward_pre_hook(partial(_scale_outputs, own))
            hooks.enter_context(hook)
        yield


def uncompiled() -> Any:
    """A context in which `torch.compile` is set aside, as its graphs do not see later hooks."""
    return torch.compiler.set_stance("force_eager")


def _scale_outputs(gains: Tensor, _: nn.Module, arguments: tuple) -> tuple:
    by_head = arguments[0].unflatten(-1, (gains.shape[1], -1))
    return (by_head * gains.to(by_head)[:, None, :, None]).flatten(-2), *arguments[1:]


def _scale_queries(
    layout: Layout, size: int, gains: Tensor, _: nn.Module, __: tuple, out: Tensor
) -> Tensor:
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
