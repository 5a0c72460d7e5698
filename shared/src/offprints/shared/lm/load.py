"""Load a model and its tokenizer, or say in one line why not."""

import json
import sys
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..errors import InputError, first_line, missing_extra


def silence_logs() -> None:
    """Keep Transformers' advice out of a command's output, and its bars out of log files."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def best_device() -> torch.device:
    """The accelerator if there is one, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@contextmanager
def load_errors(name: str, kind: str = "") -> Generator[None]:
    """Turn a failure to load `name`, which should be such a `kind` of model, into one line."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        if kind and str(error).startswith("Unrecognized configuration class"):
            raise InputError(f"{name} is not {kind}.") from error
        raise InputError(
            f"Cannot load the model {name!r}: {first_line(error).rstrip('.')}. Give a Hugging Face "
            "model name, or a folder written by save_pretrained."
        ) from error


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """A model's tokenizer, with a padding token."""
    with load_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **options})
    tokenizer = cast(PreTrainedTokenizerBase, tokenizer)
    # Given no vocabulary, Transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        raise InputError(f"{name}: there is no tokenizer. Save it there with save_pretrained.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not tokenizer.chat_template and (Path(name) / "chat_template.json").exists():
        with load_errors(name):  # Older multimodal checkpoints keep it with their processor.
            stored = json.loads((Path(name) / "chat_template.json").read_bytes())
        tokenizer.chat_template = stored.get("chat_template")
    return tokenizer


def load_classifier(name: str, **options: Any) -> PreTrainedModel:
    """A sequence classifier, in float32 unless `dtype` says otherwise."""
    return _load(AutoModelForSequenceClassification, name, "a sequence classifier", options)


def meta_causal_lm(name: str, **options: Any) -> PreTrainedModel:
    """A language model without weights, to size up before it is downloaded or loaded."""
    trust = options.setdefault("trust_remote_code", False)
    with load_errors(name), torch.device("meta"):
        config = AutoConfig.from_pretrained(name, **options)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust)


def base_model_name(name: str, *, package: str) -> str:
    """The model under an adapter's folder, or else the name itself."""
    if not (path := Path(name) / "adapter_config.json").exists():
        return name
    if advice := missing_extra("peft", package=package, extra="lora"):
        raise InputError(f"{name} is an adapter, but {advice}")
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"].strip()
    except (ValueError, KeyError, TypeError, AttributeError):
        base = None
    if not base:
        raise InputError(f"{path}: it names no base model. Set `base_model_name_or_path`.")
    return base


def _load(auto: Any, name: str, kind: str, options: dict[str, Any]) -> Any:
    options = {"dtype": "float32", "trust_remote_code": False, **options}
    with load_errors(name):
        model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    if report["missing_keys"]:  # Transformers would fill them at random and carry on.
        raise InputError(
            f"{name} is not {kind}: it has no weights for {min(report['missing_keys'])}."
        )
    return model
