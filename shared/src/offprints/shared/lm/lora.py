"""Where a LoRA adapter goes, in any family of models."""

import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from .architecture import text_decoder
from .model_info import unwrap_model

_ROUTERS = ("gate", "router", "shared_expert_gate")  # They choose experts, and stay as they are.


def lora_options(model: Any, *, all_linear: bool = False) -> dict[str, Any]:
    """The arguments of `LoraConfig` that depend on the model, which may be on the meta device.

    The targets are PEFT's own for a family that it knows, and otherwise, or with `all_linear`, each
    linear layer that reads text. The LM head, routers and fused experts are left out.
    """
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as KNOWN

    bare, decoder = unwrap_model(model), text_decoder(model)
    options = {"fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in decoder.modules())}
    if not all_linear and decoder is bare and bare.config.model_type in KNOWN:
        return options
    head, paths = bare.get_output_embeddings(), set()
    inside = set(decoder.modules())
    for name, layer in bare.named_modules():
        if layer in inside and layer is not head and _takes_adapter(bare, name, layer):
            paths.add(name)
    names = sorted({path.rpartition(".")[2] for path in paths})
    matches = {name for name, _ in bare.named_modules() if name.rpartition(".")[2] in names}
    has_fused_experts = any(".experts." in name for name, _ in decoder.named_parameters())
    if matches == paths and not has_fused_experts:
        return options | {"target_modules": names}
    # The short names would also reach a vision tower, or PEFT would take them for the experts'.
    patterns = {re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(path)) for path in paths}
    return options | {"target_modules": "|".join(sorted(patterns))}


def _takes_adapter(model: nn.Module, name: str, layer: nn.Module) -> bool:
    parent, _, leaf = name.rpartition(".")
    if not isinstance(layer, nn.Linear | Conv1D) or leaf in _ROUTERS:
        return False
    # Mamba's kernel reads this matrix itself, and would skip an adapter.
    return leaf != "out_proj" or not hasattr(model.get_submodule(parent), "A_log")
