"""Keys that change whenever a model's outputs could."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file, find_adapter_config_file

from ..io.cache import content_key
from ..io.identity import file_digest
from ..torch_utils import tensor_digest
from .load import load_errors
from .model_info import weights_digest

# What says where a configuration came from, or changes no output.
_NOT_IN_A_KEY = ("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache")
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py", ".tiktoken")


def model_key(model: Any, tokenizer: Any = None) -> str:
    """A hash of a model in memory, and of its tokenizer and chat template if one is given.

    It covers the weights with their dtypes and adapters, the stored buffers, the configuration, the
    end tokens and any autocast that is on. It does not cover the model's name or its device.
    """
    stored = model.state_dict().keys()
    buffers = [
        (name, tensor_digest([f"{buffer.dtype} {tuple(buffer.shape)}", buffer]))
        for name, buffer in model.named_buffers()
        if name in stored and not buffer.is_meta
    ]
    config = (
        _without_provenance(model.config.to_dict()) if hasattr(model, "config") else repr(model)
    )
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    weights = list(model.parameters())
    kind = next((weight.device.type for weight in weights if not weight.is_meta), "cpu")
    autocast = torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind))
    # Weights that are offloaded to a disk count by the files that they were loaded from.
    offloaded = any(weight.is_meta for weight in weights) and source_key(model.name_or_path)
    words = None if tokenizer is None else tokenizer_key(tokenizer)
    return content_key(weights_digest(model), buffers, config, ends, autocast, offloaded, words)


def tokenizer_key(tokenizer: Any) -> str:
    """A hash of how a tokenizer splits text, of its special tokens and of its chat template."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {
            "padding": None,
            "truncation": None,
        }  # Set by calls.
    else:
        rules = type(tokenizer).__name__, tokenizer.get_vocab()
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    return content_key(json.dumps(rules, sort_keys=True), special, tokenizer.chat_template)


def source_key(name: str, *, revision: str | None = None) -> str:
    """A hash of the files that a name loads, without loading them. An adapter's base counts too.

    A folder counts by its files' bytes, and a Hub name by the commit that its revision points to.
    """
    with load_errors(name):
        adapter = find_adapter_config_file(name, revision=revision)
        if Path(name).is_dir():
            files = sorted(path for path in Path(name).glob("*") if path.suffix in _MODEL_SUFFIXES)
            files_key = [(path.name, file_digest(path)) for path in files if _is_loaded(path)]
        else:  # The Hub's cache keeps each commit's files in a folder of that name.
            config = adapter or cached_file(name, "config.json", revision=revision)
            files_key = name, Path(str(config)).parent.name
        if not adapter:
            return content_key(files_key)
        stored = json.loads(Path(adapter).read_bytes())
    base = stored.get("base_model_name_or_path")
    is_other = base and Path(base).resolve() != Path(name).resolve()
    return content_key(files_key, is_other and source_key(base, revision=stored.get("revision")))


def _is_loaded(path: Path) -> bool:
    """A trainer leaves its own files beside the model's."""
    return (
        path.is_file()
        and path.name[0] != "."
        and path.stem not in ("training_args", "result", "run")
    )


def _without_provenance(config: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: _without_provenance(value) if isinstance(value, dict) else repr(value)
        for name, value in config.items()
        if name not in _NOT_IN_A_KEY
    }
