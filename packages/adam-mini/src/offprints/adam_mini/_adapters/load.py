"""A Hugging Face model without its weights, built on the meta device from its configuration."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from offprints.shared import lm
from offprints.shared.errors import InputError, first_line
from offprints.shared.io.text import read_text
from offprints.shared.validate import check_limit

# Each layer or expert is a Python object, also on the meta device.
_MODULE_COUNT = re.compile(r"layers?$|experts$|^depth$")
_MOST_MODULES = 10_000


def meta_model(name: str, *, trust_remote_code: bool) -> nn.Module:
    """Build the architecture that a configuration names, with its LM head and tied weights."""
    lm.silence_logs()
    try:
        config = _load_config(name, trust_remote_code)
        with torch.device("meta"):
            return _build(config, trust_remote_code)
    except InputError:
        raise
    except Exception as error:  # Each architecture rejects bad sizes with an error of its own.
        cause = first_line(error.__cause__ or error).rstrip(".")
        raise InputError(
            f"{name}: no model can be built from its configuration: {cause}."
        ) from error


def _load_config(name: str, trust_remote_code: bool) -> Any:
    path = Path(name)
    if path.exists() or path.suffix == ".json":
        settings = _read_config_file(path / "config.json" if path.is_dir() else path)
        kind = settings["model_type"]
        if kind in transformers.CONFIG_MAPPING and not (
            trust_remote_code and "auto_map" in settings
        ):
            return transformers.CONFIG_MAPPING[kind].from_dict(settings)
        if "auto_map" not in settings:
            raise InputError(
                f"{name}: Transformers knows no model_type {kind!r}. Correct it, or upgrade."
            )
    with lm.load_errors(name):
        try:
            return transformers.AutoConfig.from_pretrained(
                name, trust_remote_code=trust_remote_code
            )
        except ValueError as error:
            if trust_remote_code or "trust_remote_code" not in str(error):
                raise
    raise InputError(f"{name} comes with its own Python code. Add --trust-remote-code to run it.")


def _read_config_file(path: Path) -> dict[str, Any]:
    if not path.exists() and path.with_name("adapter_config.json").exists():
        raise InputError(f"{path.parent} holds an adapter, not a model. Give its base model.")
    try:
        settings = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise InputError(f"{path} has no model_type. Give the config.json of save_pretrained.")
    _check_counts(settings, path)
    return settings


def _check_counts(settings: dict[str, Any], path: Path) -> None:
    for name, value in settings.items():
        if isinstance(value, dict):
            _check_counts(value, path)
        elif isinstance(value, int) and _MODULE_COUNT.search(name):
            check_limit(f"{path}: {name}", value, _MOST_MODULES)


def _build(config: Any, trust_remote_code: bool) -> nn.Module:
    architecture = (config.architectures or [None])[0]
    custom = getattr(config, "auto_map", {}) if trust_remote_code else {}
    for auto, reference in custom.items():
        if auto.startswith("AutoModel") and reference.endswith(f".{architecture}"):
            return getattr(transformers, auto).from_config(config, trust_remote_code=True)
    if architecture is None:
        return transformers.AutoModel.from_config(config, trust_remote_code=trust_remote_code)
    if not hasattr(transformers, architecture):
        raise InputError(
            f"Transformers has no architecture {architecture!r}. Correct it in config.json, or "
            "add --trust-remote-code if the model brings its own."
        )
    return getattr(transformers, architecture)(config)
