"""A decoder's tail: its last feed-forward block, its final norm and its head.

Nothing before the tail depends on its weights, and nothing in it mixes positions. So the residual
stream at its door is all that a trace of one of its layers needs from the rest of the model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Tail:
    """The logits are `head(norm(r + block(r)))`, for the residual r that `door` is given.

    Attributes:
        block: The feed-forward block's steps, of which the first is the door.
        norm: The final norm.
        head: The output layer.
    """

    block: tuple[nn.Module, ...]
    norm: nn.Module
    head: nn.Module

    @property
    def door(self) -> nn.Module:
        return self.block[0]

    def parameters(self) -> list[nn.Parameter]:
        """All but the head's, which may be the embeddings too."""
        return [each for part in (*self.block, self.norm) for each in part.parameters()]

    def holds(self, layer: nn.Module) -> bool:
        return any(layer in part.modules() for part in (*self.block, self.norm))

    def hidden(self, residual: Tensor) -> Tensor:
        """What the head is given."""
        update = residual
        for part in self.block:
            update = part(update)
        return self.norm(residual + update)


def tail_of(model: Any) -> Tail | None:
    """The tail of an architecture for which the cached path is known to be exact."""
    decoder = model.config.get_text_config(decoder=True)
    build = _KNOWN.get((model.config.model_type, decoder.model_type))
    return build(model) if build else None


def _smolvlm(model: Any) -> Tail | None:
    text = model.model.text_model
    if text.config._attn_implementation not in ("sdpa", "eager"):  # Others take no tree mask.
        return None
    last = text.layers[-1]
    block = (last.post_attention_layernorm, last.mlp)
    return Tail(block, text.norm, model.lm_head)


def _donut(model: Any) -> Tail:
    text = model.decoder.model.decoder
    last = text.layers[-1]
    block = (last.final_layer_norm, last.fc1, last.activation_fn, last.fc2)
    return Tail(block, text.layer_norm, model.decoder.lm_head)


def _pix2struct(model: Any) -> Tail:
    text = model.decoder
    last = text.layer[-1].mlp
    block = (last.layer_norm, last.DenseReluDense)
    return Tail(block, text.final_layer_norm, text.lm_head)


_KNOWN: dict[tuple[str, str], Callable[[Any], Tail | None]] = {
    ("idefics3", "llama"): _smolvlm,
    ("smolvlm", "llama"): _smolvlm,
    ("vision-encoder-decoder", "mbart"): _donut,
    ("pix2struct", "pix2struct_text_model"): _pix2struct,
}
