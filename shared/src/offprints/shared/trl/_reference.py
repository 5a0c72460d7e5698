"""Make sure that the reference is the model that training starts from."""

import copy
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from trl.trainer.utils import use_adapter


def bare_model(model: Any) -> PreTrainedModel:
    """The Transformers model inside any wrappers for PEFT, compilation or distribution."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def drop_stale_forward(model: nn.Module) -> None:
    """Remove the wrappers that an earlier trainer put around `forward`.

    They close over the model that they were made for, so a deep copy would run the weights of its
    original. A reference made that way follows the policy, and the loss stays at log 2.
    """
    for module in (model, bare_model(model)):
        wraps_its_own = inspect.unwrap(module.forward) is inspect.unwrap(type(module).forward)
        if wraps_its_own and not hasattr(module, "_hf_hook"):
            module.__dict__.pop("forward", None)
            module.__dict__.pop("_original_forward", None)


def frozen_copy(model: Any) -> Any:
    """A reference for a model in memory. TRL would reload it by name, losing any change to it."""
    return copy.deepcopy(model).requires_grad_(False).eval()


def starting_adapter(model: Any) -> AbstractContextManager[object]:
    """Turn a PEFT model into its reference: TRL's copy of a trained adapter, or no adapter."""
    if not hasattr(model, "disable_adapter"):
        return nullcontext()
    return use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None)
