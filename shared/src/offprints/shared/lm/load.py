"""Load a tokenizer, and say in one line why it or a model cannot be loaded."""

import json
import sys
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import transformers
from safetensors import SafetensorError
from transformers import (
    AutoTokenizer,
    PreTrainedTokenizerBase,
)

from ..errors import InputError, first_line


def silence_logs() -> None:
    """Keep Transformers' advice out of a command's output, and its bars out of log files."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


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
