"""The model that a recipe names: a full one or an adapter, sized up before it is loaded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from trl import get_peft_config, get_quantization_config

from .. import lm
from ..errors import InputError, missing_extra
from ..lm.options import LoadOptions
from .hardware import training_device
from .recipe import Recipe
from .weights import rounds_without_loss


class PolicySource:
    """Reads a model's configuration and tokenizer at once, and its weights only on `load`.

    Args:
        recipe: Names the model.
        package: The one whose extras `lora` and `qlora` bring what those need.
    """

    def __init__(self, recipe: Recipe, package: str) -> None:
        self._recipe, options = recipe, recipe.model
        self.name, self._revision = (
            str(options.model_name_or_path),
            options.model_revision or "main",
        )
        loading = LoadOptions(
            device=training_device(recipe.training).type,
            trust_remote_code=recipe.sources.trust_remote_code,
        )
        self.checkpoint = lm.Checkpoint(
            self.name, loading, package=package, revision=self._revision
        )
        self.adapter = self.checkpoint.is_adapter
        if self.adapter and options.use_peft:
            raise InputError(
                f"{self.name} is an adapter, and takes no second one. Leave out --lora."
            )
        self._is_lora = bool(self.adapter or options.use_peft)
        self.is_quantised = options.load_in_4bit or options.load_in_8bit
        self._check_extras(package)
        self.meta_model, self.tokenizer = self.checkpoint.meta_model, self.checkpoint.tokenizer

    @property
    def names(self) -> list[str]:
        """The names or folders that the weights come from."""
        return sorted({self.name, self.checkpoint.base})

    def source_key(self, name: str) -> str:
        """`lm.source_key` of one of `names`, at the revision that is loaded."""
        revision = self._revision if name == self.name else self.checkpoint.base_revision
        return lm.source_key(name, revision=revision)

    def weight_bytes(self, copies: int | None = None) -> float:
        """What `copies` of the weights take; by default, with gradients, moments and reference."""
        options = self._recipe.model
        size = getattr(torch, self._dtype(trains=copies != 1)).itemsize
        size = 0.5 if options.load_in_4bit else 1 if options.load_in_8bit else size
        full = 4 if self._recipe.training.get("precompute_ref_log_probs") else 5
        return self.meta_model.num_parameters() * size * (copies or (1 if self._is_lora else full))

    def mixed_precision(self, chosen: Mapping[str, Any]) -> str | None:
        """The option, if any, that makes float32 weights compute in the recipe's dtype."""
        if self._is_lora or "bf16" in chosen or "fp16" in chosen:
            return None
        return {"bfloat16": "bf16", "float16": "fp16"}.get(str(self._recipe.model.dtype))

    def new_adapter(self) -> Any:
        """The configuration of the adapter to add, if any. It remembers its base's revision."""
        config: Any = get_peft_config(self._recipe.model)
        if config is None:
            return None
        if self._revision != "main":
            config.revision = self._revision
        if not (config.target_modules or getattr(config, "target_parameters", None)):
            return dataclasses.replace(config, **lm.lora_options(self.meta_model))
        return config

    def load(self, *, trains: bool = True) -> Any:
        """The model on the CPU, with its adapter ready to train if it is one."""
        options = {
            "dtype": self._dtype(trains=trains),
            "attn_implementation": self._recipe.model.attn_implementation,
            "quantization_config": get_quantization_config(self._recipe.model),
            **(self._recipe.training.get("model_init_kwargs") or {}),
        }
        given = {name: value for name, value in options.items() if value is not None}
        # The trainer moves it, which under a launcher is to each process's own card.
        return self.checkpoint.load(is_trainable=True, **{"device_map": None, **given})

    def _dtype(self, *, trains: bool) -> str:
        if (
            trains
            and not self._is_lora
            and not rounds_without_loss(self._recipe.training.get("optim_args"))
        ):
            return "float32"
        if (dtype := self._recipe.model.dtype) == "auto":
            return str(self.checkpoint.config.dtype or "float32").removeprefix("torch.")
        return dtype or self.checkpoint.dtype

    def _check_extras(self, package: str) -> None:
        needs = ((self.is_quantised, "bitsandbytes", "qlora"), (self._is_lora, "peft", "lora"))
        for is_needed, module, extra in needs:
            if is_needed and (advice := missing_extra(module, package=package, extra=extra)):
                raise InputError(advice)
