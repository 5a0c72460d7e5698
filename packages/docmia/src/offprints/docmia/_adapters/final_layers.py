"""A decoder's final layers: its last feed-forward block (MLP), its final norm and its LM head.

No earlier layer depends on their weights, and they treat each position separately. So to trace one
of them, the rest of the model is needed only once, for the residual stream that enters that MLP.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from offprints.shared.lm.prefix_tree import tree_obstacle


@dataclass(frozen=True)
class FinalLayers:
    """The logits are `head(norm(r + mlp(r)))`, where r is the input of `mlp_norm`.

    Attributes:
        mlp: The last feed-forward block's modules in order, from the norm before it.
        norm: The final norm.
        head: The LM head.
    """

    mlp: tuple[nn.Module, ...]
    norm: nn.Module
    head: nn.Module

    @property
    def mlp_norm(self) -> nn.Module:
        """The norm before the last MLP. Its input is the residual stream that is cached."""
        return self.mlp[0]

    def parameters(self) -> list[nn.Parameter]:
        """All but the LM head's, which may be tied to the input embeddings."""
        return [parameter for part in (*self.mlp, self.norm) for parameter in part.parameters()]

    def holds(self, layer: nn.Module) -> bool:
        """Whether `layer` is part of the MLP or of the final norm."""
        return any(layer in part.modules() for part in (*self.mlp, self.norm))

    def hidden(self, residual: Tensor) -> Tensor:
        """The LM head's input."""
        update = residual
        for part in self.mlp:
            update = part(update)
        return self.norm(residual + update)


def find_final_layers(model: Any) -> FinalLayers | None:
    """The model's final layers, or None unless the cached path is known to be exact for it."""
    decoder = model.config.get_text_config(decoder=True)
    build = _BY_MODEL_TYPE.get((model.config.model_type, decoder.model_type))
    return build(model) if build else None


def _smolvlm(model: Any) -> FinalLayers | None:
    text = model.model.text_model
    if tree_obstacle(model):  # Its residuals are computed in a prefix tree.
        return None
    last = text.layers[-1]
    mlp = (last.post_attention_layernorm, last.mlp)
    return FinalLayers(mlp, text.norm, model.lm_head)


def _donut(model: Any) -> FinalLayers:
    text = model.decoder.model.decoder
    last = text.layers[-1]
    mlp = (last.final_layer_norm, last.fc1, last.activation_fn, last.fc2)
    return FinalLayers(mlp, text.layer_norm, model.decoder.lm_head)


def _pix2struct(model: Any) -> FinalLayers:
    text = model.decoder
    last = text.layer[-1].mlp
    mlp = (last.layer_norm, last.DenseReluDense)
    return FinalLayers(mlp, text.final_layer_norm, text.lm_head)


_BY_MODEL_TYPE: dict[tuple[str, str], Callable[[Any], FinalLayers | None]] = {
    ("idefics3", "llama"): _smolvlm,
    ("smolvlm", "llama"): _smolvlm,
    ("vision-encoder-decoder", "mbart"): _donut,
    ("pix2struct", "pix2struct_text_model"): _pix2struct,
}
