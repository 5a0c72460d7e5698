"""Settings that suit this machine. TRL's defaults suit a recent GPU, and fail on a CPU."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel
from trl import DPOConfig

from .. import devices
from .activations import ACTIVATION_BYTES

# Transformers 5.23 gave the option its second name.
_CHECKPOINTING = [
    field.name
    for field in dataclasses.fields(DPOConfig)
    if field.name in ("activation_checkpointing", "gradient_checkpointing")
]


def machine_settings(
    chosen: Mapping[str, Any], model: PreTrainedModel, *, tokens: int, weight_bytes: float = 0
) -> dict[str, Any]:
    """Complete a user's options.

    Args:
        chosen: The user's options, which are never overridden.
        model: The model, which may be on the meta device.
        tokens: About how many the largest batch holds.
        weight_bytes: What weights, gradients and optimiser state will take.
    """
    device = training_device(chosen)
    settings: dict[str, Any] = {"use_cpu": device.type == "cpu"}
    if device.type != "cuda":
        settings["dataloader_pin_memory"] = False
    if "bf16" not in chosen and not chosen.get("fp16"):
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        settings |= {"bf16": native, "fp16": device.type == "cuda" and not native}
    if not any(name in chosen for name in _CHECKPOINTING):
        # Recomputing costs a third more time, so it is used only where memory may run out.
        config = model.config.get_text_config()
        size = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        spare = _memory(device) - weight_bytes
        settings[min(_CHECKPOINTING)] = tokens * size * ACTIVATION_BYTES > spare / 2
    return {**settings, **chosen}


def check_memory(name: str, weight_bytes: float, chosen: Mapping[str, Any]) -> None:
    """Refuse a run whose weights and optimiser state alone do not fit. Sharded ones pass."""
    launched = [
        os.environ.get(f"ACCELERATE_USE_{way}", "").lower() for way in ("FSDP", "DEEPSPEED")
    ]
    if not (chosen.get("fsdp") or chosen.get("deepspeed") or "true" in launched):
        advice = "Use a smaller model, or --lora RANK with --dtype bfloat16"
        devices.check_memory(name, weight_bytes, training_device(chosen), advice=advice)


def training_device(chosen: Mapping[str, Any]) -> torch.device:
    """The kind of device that a trainer with these options takes."""
    return devices.choose_device("cpu" if chosen.get("use_cpu") else None)


def _memory(device: torch.device) -> float:
    """All the bytes of one process. Settings must not depend on what happens to be free."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
