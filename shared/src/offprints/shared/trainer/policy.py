"""The model that a recipe names: a full one or an adapter, sized up before it is loaded."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.utils import find_adapter_config_file
from trl import get_peft_config, get_quantization_config

from .. import lm
from ..errors import InputError, missing_extra
from .recipe import Recipe


class PolicySource:
    """Reads a model's configuration and tokenizer at once, and its weights only on `load`.

    Args:
        recipe: Names the model.
        package: The one whose extras `lora` and `qlora` bring what those need.
    """

    def __init__(self, recipe: Recipe, package: str) -> None:
        self._recipe, options = recipe, recipe.model
        self.name = str(options.model_name_or_path)
        trust = {"trust_remote_code": recipe.sources.trust_remote_code}
        self._revision = options.model_revision or "main"
        named = self.name, {**trust, "revision": self._revision}

        with lm.load_errors(self.name):
            self.adapter = find_adapter_config_file(self.name, revision=self._revision)
        if self.adapter and options.use_peft:
            raise InputError(
                f"{self.name} is an adapter, and takes no second one. Leave out --lora."
            )
        self._is_lora = bool(self.adapter or options.use_peft)
        self.is_quantised = options.load_in_4bit or options.load_in_8bit
        self._check_extras(package)

        self._base = vocabulary = named
        if self.adapter:
            path = Path(self.adapter)
            stored = json.loads(path.read_bytes())
            revision = stored.get("revision") or "main"
            self._base = stored["base_model_name_or_path"], {**trust, "revision": revision}
            vocabulary = named if path.with_name("tokenizer_config.json").exists() else self._base
        self.meta_model = lm.meta_causal_lm(self._base[0], **self._base[1])
        self.tokenizer = lm.load_tokenizer(vocabulary[0], **vocabulary[1])

    @property
    def names(self) -> list[str]:
        """The names or folders that the weights come from."""
        return sorted({self.name, self._base[0]})

    def source_key(self, name: str) -> str:
        """`lm.source_key` of one of `names`, at the revision that is loaded."""
        revisions = {self._base[0]: str(self._base[1]["revision"]), self.name: self._revision}
        return lm.source_key(name, revision=revisions[name])

    def weight_bytes(self, copies: int | None = None) -> float:
        """What `copies` of the weights take; by default, with gradients, moments and reference."""
        options = self._recipe.model
        size = getattr(torch, str(options.dtype), torch.bfloat16).itemsize
        size = 0.5 if options.load_in_4bit else 1 if options.load_in_8bit else size
        full = 4 if self._recipe.training.get("precompute_ref_log_probs") else 5
        return self.meta_model.num_parameters() * size * (copies or (1 if self._is_lora else full))

    def new_adapter(self) -> Any:
        """The configuration of the adapter to add, if any. It remembers its base's revision."""
        config = get_peft_config(self._recipe.model)
        if config is not None and self._revision != "main":
            config.revision = self._revision
        return config

    def load(self) -> Any:
        """The model, with its adapter ready to train if it is one."""
        options = {
            "dtype": self._recipe.model.dtype,
            "attn_implementation": self._recipe.model.attn_implementation,
            "quantization_config": get_quantization_config(self._recipe.model),
            **self._base[1],
            **(self._recipe.training.get("model_init_kwargs") or {}),
        }
        given = {name: value for name, value in options.items() if value is not None}
        model = lm.load_causal_lm(self._base[0], **given)
        if not self.adapter:
            return model
        from peft import PeftModel

        return PeftModel.from_pretrained(
            model, self.name, is_trainable=True, revision=self._revision
        )

    def _check_extras(self, package: str) -> None:
        needs = ((self.is_quantised, "bitsandbytes", "qlora"), (self._is_lora, "peft", "lora"))
        for is_needed, module, extra in needs:
            if is_needed and (advice := missing_extra(module, package=package, extra=extra)):
                raise InputError(advice)
