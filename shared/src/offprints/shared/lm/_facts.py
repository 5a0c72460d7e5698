"""What can be told about a model without running it."""

import hashlib
import inspect
from pathlib import Path
from typing import Any

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model")


def cache_name(model: Any) -> str:
    """What this release of Transformers calls the attention cache, in inputs and outputs."""
    inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    return "cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values"


def positions_of(model: Any) -> int | None:
    """How many tokens a model is made for, if it says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def end_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end a reply."""
    shipped = model.generation_config.eos_token_id
    tokens = [*(shipped if isinstance(shipped, list) else [shipped]), tokenizer.eos_token_id]
    return sorted({token for token in tokens if token is not None})


def files_stamp(name: str) -> list[tuple[str, int, int]]:
    """Something that changes when a local model's files do. It is empty for a Hub name."""
    files = [path for path in Path(name).glob("*") if path.suffix in _MODEL_FILES]
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)


def weights_digest(model: torch.nn.Module) -> str:
    """A hash of all of a model's weights, and of how its adapters are switched."""
    digest = hashlib.sha256()
    for layer in model.modules():
        if isinstance(is_off := getattr(layer, "disable_adapters", None), bool):
            switches = is_off, layer.active_adapters, getattr(layer, "scaling", None)
            digest.update(repr(switches).encode())
    for weight in model.parameters():
        digest.update(f"{weight.dtype} {tuple(weight.shape)}".encode())
        if not weight.is_meta:
            digest.update(weight.data.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:32]
