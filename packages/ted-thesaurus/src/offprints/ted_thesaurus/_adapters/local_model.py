"""Helpers for a Hugging Face model in this process."""

import copy
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.io.cache import content_key
from offprints.shared.torch_utils import eval_mode, frozen

_UNHASHED_CONFIG = ("_name_or_path", "transformers_version", "use_cache")


def first_release_key(model: Any) -> str:
    """The `model_key` in embeddings that release 0.1 stored of this model. It keys no cache."""
    config = {
        name: value
        for name, value in model.config.to_dict().items()
        if name not in _UNHASHED_CONFIG
    }
    if torch.is_autocast_enabled(kind := model.device.type):
        config["autocast"] = torch.get_autocast_dtype(kind)
    return content_key(lm.weights_digest(model), repr(sorted(config.items())))


def with_padding(tokenizer: Any) -> Any:
    """A chat model's tokenizer, or a copy that has a padding token."""
    if tokenizer.pad_token_id is None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@contextmanager
def frozen_for_audit(model: Any) -> Generator[None]:
    """Switch off dropout, inference mode and the weights' gradients, for this block."""
    # Given a non-contiguous slice of positions, a frozen LM head runs once for each row.
    head = model.get_output_embeddings()
    hook = head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    with hook, torch.inference_mode(False), eval_mode(model), frozen(model):
        yield
