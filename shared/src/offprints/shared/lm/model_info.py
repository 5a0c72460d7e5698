"""What can be told about a model without running it."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..torch_utils import tensor_digest

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model")


def unwrap_model(model: Any) -> PreTrainedModel:
    """The Transformers model inside any wrappers for PEFT, compilation or distribution."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def forward_accepts(model: Any, name: str) -> bool:
    """Whether the model's `forward` has a parameter of this name."""
    return name in inspect.signature(unwrap_model(model).forward).parameters


def kv_cache_name(model: Any) -> str:
    """The name of the KV cache among the model's inputs and outputs. It varies by release."""
    return "cache" if forward_accepts(model, "cache") else "past_key_values"


def max_positions(model: Any) -> int | None:
    """How many tokens a model is made for, if it says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def max_input_length(model: Any, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """How many tokens both a model and its tokenizer are made for, if either says."""
    positions = max_positions(model)
    embeddings = getattr(unwrap_model(model).base_model, "embeddings", None)
    pad = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if positions and pad is not None:  # RoBERTa counts its positions from after the pad id.
        positions -= pad + 1
    limits = positions, tokenizer.model_max_length  # A tokenizer with no limit gives a huge one.
    return min((limit for limit in limits if limit and 0 < limit < 10**9), default=None)


def eos_token_ids(model: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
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

    def parts() -> Iterator[torch.Tensor | str]:
        for layer in model.modules():
            if isinstance(is_off := getattr(layer, "disable_adapters", None), bool):
                yield repr((is_off, layer.active_adapters, getattr(layer, "scaling", None)))
        for weight in model.parameters():
            yield f"{weight.dtype} {tuple(weight.shape)}"
            if not weight.is_meta:
                yield weight.data

    return tensor_digest(parts())[:32]
