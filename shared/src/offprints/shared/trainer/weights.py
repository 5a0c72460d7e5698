"""Make sure that the reference and a resumed policy hold the weights that they should."""

import copy
import inspect
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate.hooks import add_hook_to_module
from torch import nn
from transformers import Trainer
from trl.trainer.utils import use_adapter

from ..lm.architecture import freeze_other_modalities
from ..lm.model_info import unwrap_model
from ..torch_utils import train_in_float32
from .shards import copy_weights, local_weights


def drop_stale_forward(model: nn.Module) -> None:
    """Remove the wrappers that an earlier trainer put around `forward`.

    They close over the model that they were made for, so a deep copy would run the weights of its
    original. A reference made that way follows the policy, and the loss stays at log 2.
    """
    for module in (model, unwrap_model(model)):
        wraps_its_own = inspect.unwrap(module.forward) is inspect.unwrap(type(module).forward)
        if not wraps_its_own or not inspect.ismethod(module.forward):
            continue
        module.__dict__.pop("forward", None)
        module.__dict__.pop("_original_forward", None)
        if hook := getattr(module, "_hf_hook", None):  # A `device_map` needs its own wrapper back.
            module.__dict__["_old_forward"] = module.forward
            add_hook_to_module(module, hook)


def frozen_copy(model: Any) -> Any:
    """A reference for a model in memory. TRL would reload it by name, losing any change to it."""
    if any(hasattr(weight, "ds_tensor") for weight in model.parameters()):
        # ZeRO-3 split it on loading, so a deep copy would be empty. A new model is split alike.
        reference = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
        copy_weights(local_weights(model), local_weights(reference))
        return reference.requires_grad_(False).eval()
    reference = copy.deepcopy(model)
    for name in ("to", "cuda"):  # Under a `device_map` these are wrappers that return the original.
        reference.__dict__.pop(name, None)
    return reference.requires_grad_(False).eval()


def rounds_without_loss(optim_args: str | None) -> bool:
    """Whether these options make an optimiser's small updates add up in half precision."""
    return bool(re.search(r"(stochastic_round|kahan_sum\w*)=True", optim_args or ""))


def keep_updates(model: Any, args: Any) -> None:
    """Train in float32, unless `rounds_without_loss`. A model given by name will be loaded so."""
    if rounds_without_loss(args.optim_args) or args.deepspeed_plugin:  # It keeps float32 copies.
        return
    if isinstance(model, nn.Module):
        train_in_float32(model, has_autocast=args.bf16 or args.fp16)
    elif (given := args.model_init_kwargs or {}).get(
        "dtype"
    ) and "quantization_config" not in given:
        is_double = str(given["dtype"]).endswith("float64")
        args.model_init_kwargs = given | ({} if is_double else {"dtype": "float32"})


def prepare_weights(model: nn.Module, args: Any) -> None:
    """What any model needs before it trains on text. Call it once any adapter is in place."""
    freeze_other_modalities(model)
    keep_updates(model, args)


def keep_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference alone.

    On a CPU with AVX-512 bfloat16 it does that, for good, at the first call in evaluation mode.
    """
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in module.__dict__:
            module.__dict__["support_avx512bf16_for_cpu"] = False


def restore_weights(model: Any, checkpoint: str) -> None:
    """Load what `Trainer` would skip in a checkpoint."""
    if "ref" in getattr(model, "peft_config", ()):
        # On finding TRL's "ref" adapter, early releases load it and not the trained one.
        model.load_adapter(checkpoint, "default", is_trainable=True)
    elif not hasattr(model, "peft_config"):
        # Some weights (Mixtral's experts, Pythia's head) are saved under other names than they have
        # in memory, and only `from_pretrained` maps them back.
        bare = unwrap_model(model)
        saved = type(bare).from_pretrained(checkpoint, config=bare.config, dtype=bare.dtype)
        bare.load_state_dict(saved.state_dict())


class RestoringTrainer(Trainer):
    """Goes before a TRL trainer among the bases, so that a checkpoint is loaded whole."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled or hasattr(self.model, "peft_config"):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        if not self.is_fsdp_enabled:
            restore_weights(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if is_sharded or self.state.best_model_checkpoint is None:
            return super()._load_best_model()
        self._load_from_checkpoint(self.state.best_model_checkpoint)


def starting_adapter(model: Any) -> AbstractContextManager[object]:
    """Turn a PEFT model into its reference: TRL's copy of a trained adapter, or no adapter."""
    if not hasattr(model, "disable_adapter"):
        return nullcontext()
    return use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None)
