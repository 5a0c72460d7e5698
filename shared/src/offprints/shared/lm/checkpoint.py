"""The one loader: a model or an adapter by name, sized up first and then put on its device."""

import json
import shutil
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file, find_adapter_config_file

from ..devices import check_memory, choose_device, inference_dtype
from ..errors import InputError, first_line, missing_extra
from ..io.formats import MALFORMED
from ..torch_utils import seeded
from .architecture import KIND_NAMES, Kind, auto_class
from .identity import source_key
from .load import load_errors, load_tokenizer
from .options import LoadOptions

# What a processor adds to its tokenizer's files.
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_HEAD_NAMES = ("score", "classifier", "out_proj")


class Checkpoint:
    """A model's files. Its configuration is read at once, and its weights only on `load`.

    Args:
        name: On the Hub, or a folder. It may hold an adapter, whose base is then loaded too.
        loading: The user's options.
        package: The one whose extra `lora` brings PEFT.
        kind: What the model must be.
        revision: Of a name on the Hub.

    Attributes:
        base: The name of the model under an adapter, or else `name`.
        device: Where the model goes, or with `device="auto"` its first part.
        dtype: The name of the weights' dtype.
    """

    def __init__(
        self,
        name: str | Path,
        loading: LoadOptions | None = None,
        *,
        package: str,
        kind: Kind = "causal",
        revision: str | None = None,
    ) -> None:
        self.name = self.base = str(name)
        self.loading, self.kind = loading or LoadOptions(), kind
        self.device = choose_device(self.loading.device)
        self.dtype: str = self.loading.dtype or inference_dtype(self.device)
        self._revision = self.base_revision = revision
        with load_errors(self.name):
            adapter_config = find_adapter_config_file(self.name, revision=revision)
        self.is_adapter = adapter_config is not None
        if adapter_config:
            if advice := missing_extra("peft", package=package, extra="lora"):
                raise InputError(f"{name} is an adapter, but {advice}")
            self.base, self.base_revision = _base_of(Path(adapter_config))
        self._source: dict[str, Any] = {
            "trust_remote_code": self.loading.trust_remote_code,
            "revision": self.base_revision,
        }
        try:
            with load_errors(self.base):
                self.config: Any = AutoConfig.from_pretrained(self.base, **self._source)
        except InputError as error:
            if not self.is_adapter:
                raise
            raise InputError(
                f"{name} is an adapter on {self.base!r}, which cannot be loaded from here "
                f"({first_line(error.__cause__ or error):.120}). Run this where it was trained, or "
                "correct `base_model_name_or_path` in its adapter_config.json."
            ) from error

    @cached_property
    def meta_model(self) -> Any:
        """The model without its weights or any adapter."""
        trust = self.loading.trust_remote_code
        with load_errors(self.base, KIND_NAMES[self.kind]), torch.device("meta"):
            config = AutoConfig.from_pretrained(self.base, **self._source)  # This call changes it.
            return self._auto_class.from_config(config, trust_remote_code=trust)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The one that the options name, or the model's own, or else its base's."""
        if self.loading.tokenizer:
            name, revision = self.loading.tokenizer, None
        elif self.is_adapter and self._file("tokenizer_config.json", of_base=False):
            name, revision = self.name, self._revision
        else:
            name, revision = self.base, self.base_revision
        return load_tokenizer(name, **self._source | {"revision": revision})

    @property
    def weight_bytes(self) -> int:
        """What one copy of the weights takes in `dtype`."""
        size = getattr(torch, self.dtype).itemsize
        if quantised := getattr(self.config, "quantization_config", None):
            method = dict(quantised)
            is_4_bit = method.get("load_in_4bit") or method.get("quant_method") == "mxfp4"
            size = method.get("bits", 4 if is_4_bit else 8) / 8
        return int(self.meta_model.num_parameters() * size)

    def key(self) -> tuple[str, str]:
        """What changes whenever the loaded model would: a hash of its files, and its dtype."""
        return source_key(self.name, revision=self._revision), self.dtype

    def check_memory(self, needed: float | None = None, *, advice: str = "") -> None:
        """Refuse work that needs more bytes than the device has free: by default, the weights'."""
        if self.loading.ignore_size:
            return
        is_spread = self.loading.device == "auto"
        if not advice and self.dtype == "float32":
            advice = "Add --dtype bfloat16"
        elif not advice and not is_spread and torch.accelerator.device_count() > 1:
            advice = "Add --device auto"
        needed = self.weight_bytes if needed is None else needed
        check_memory(self.name, needed, self.device, advice=advice, all_cards=is_spread)

    def load(self, *, is_trainable: bool = False, **options: Any) -> Any:
        """The model in evaluation mode, with its adapter if it is one.

        Args:
            is_trainable: The adapter will be trained.
            options: For `from_pretrained`. They win over ours.
        """
        if self.device.type != "cpu":  # The weights then never gather in the host's memory.
            is_spread = self.loading.device == "auto"
            options.setdefault("device_map", "auto" if is_spread else self.device)
        saved = self._adapter_weights
        if heads := [saved[key] for key in saved if key.split(".")[-2] in _HEAD_NAMES]:
            options |= {"num_labels": len(heads[0])} if self.kind == "classifier" else {}
        with seeded(0), load_errors(self.base, KIND_NAMES[self.kind]):
            model, report = self._auto_class.from_pretrained(
                self.base,
                output_loading_info=True,
                **{"dtype": self.dtype, **self._source, **options},
            )
        # Transformers would fill them at random and carry on. An encoder's pooler is never used.
        missing = [
            name
            for name in report["missing_keys"]
            if not any(key.endswith(name) for key in saved)
            and not (self.kind.endswith("encoder") and "pooler" in name)
        ]
        if missing:
            raise InputError(
                f"{self.name} is not {KIND_NAMES[self.kind]}: it has no weights for {min(missing)}."
            )
        return self._with_adapter(model, is_trainable) if self.is_adapter else model

    def save_processor(self, folder: Path) -> None:
        """Put what prepares a multimodal model's images and audio beside a saved copy of it."""
        for name in PROCESSOR_FILES:
            if source := self._file(name, of_base=False) or self._file(name, of_base=True):
                shutil.copyfile(source, folder / name)

    @cached_property
    def _auto_class(self) -> Any:
        # An adapter that was trained on a multimodal model's text part has that part's names.
        names = self._adapter_weights
        text_only = bool(names) and not any("language_model." in name for name in names)
        return auto_class(self.config, self.kind, text_only=text_only)

    @cached_property
    def _adapter_weights(self) -> dict[str, torch.Tensor]:
        if not self.is_adapter:
            return {}
        from peft import load_peft_weights

        with load_errors(self.name):
            return load_peft_weights(self.name, device="cpu", revision=self._revision)

    def _with_adapter(self, model: Any, is_trainable: bool) -> Any:
        from peft import PeftModel

        if self.kind == "classifier":  # RewardTrainer sets this, and an adapter does not record it.
            model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        try:
            with seeded(0, self.device), load_errors(self.name), warnings.catch_warnings():
                if self._has_new_tokens(model.get_input_embeddings().num_embeddings):
                    model.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
                warnings.filterwarnings("error", "Found missing adapter keys")
                return PeftModel.from_pretrained(
                    model, self.name, is_trainable=is_trainable, revision=self._revision
                )
        except UserWarning as error:
            raise InputError(
                f"{self.name} does not fit its base {self.base} ({first_line(error):.150}). Merge "
                "it into the model that it was trained on."
            ) from error
        except RuntimeError as error:
            raise InputError(
                f"{self.name} does not fit its base ({str(error).splitlines()[-1].strip():.150}). "
                "If the embeddings were resized, give that tokenizer with --tokenizer, or merge "
                "the adapter."
            ) from error

    def _has_new_tokens(self, embeddings: int) -> bool:
        """Whether tokens were added for the adapter. A base's own may exceed its embeddings too."""
        has_own = self.loading.tokenizer or self._file("tokenizer_config.json", of_base=False)
        if not has_own or len(self.tokenizer) <= embeddings:
            return False
        has_tokenizer = self._file("tokenizer_config.json", of_base=True)
        known = len(load_tokenizer(self.base, **self._source)) if has_tokenizer else 0
        return len(self.tokenizer) > known

    def _file(self, filename: str, *, of_base: bool) -> str | None:
        name, revision = (self.base, self.base_revision) if of_base else (self.name, self._revision)
        return cached_file(
            name,
            filename,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )


def load_model(
    name: str | Path, loading: LoadOptions | None = None, *, package: str, kind: Kind = "causal"
) -> tuple[Any, Any]:
    """A model that will only be read, on its device, and its tokenizer."""
    checkpoint = Checkpoint(name, loading, package=package, kind=kind)
    checkpoint.check_memory()
    tokenizer = checkpoint.tokenizer
    return checkpoint.load(), tokenizer


def load_causal_lm(name: str | Path, **options: Any) -> Any:
    """A language model on the CPU, in float32 unless `options` for `from_pretrained` say else."""
    return Checkpoint(name, LoadOptions(device="cpu"), package="shared").load(**options)


def _base_of(path: Path) -> tuple[str, str | None]:
    try:
        stored = json.loads(path.read_bytes())
        base = stored["base_model_name_or_path"].strip()
    except MALFORMED:
        base = None
    if not base:
        raise InputError(f"{path}: it names no base model. Set `base_model_name_or_path`.")
    return base, stored.get("revision")
