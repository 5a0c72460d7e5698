"""Load a command's model, unless the work is too large for this machine."""

from pathlib import Path
from typing import Any

import psutil
import torch

from offprints.shared import lm
from offprints.shared.errors import InputError, missing_extra

from .._method.finetune import freeze_embeddings
from .options import ChangeFlags, DataFlags


def load_tokenizer(name: str, source: DataFlags) -> Any:
    """A model's tokenizer. An adapter without one has its base's."""
    has_tokenizer = (Path(name) / "tokenizer_config.json").exists()
    return lm.load_tokenizer(name if has_tokenizer else base_of(name), **_trust(source))


def load_for_inference(name: str, source: DataFlags) -> Any:
    """A model that will only be read, on the best device, with any adapter merged."""
    model = _load(name, source)
    return (model if base_of(name) == name else model.merge_and_unload()).to(lm.best_device())


def load_for_training(name: str, source: DataFlags, change: ChangeFlags) -> Any:
    """A model on the CPU, of which only what unlearning changes is trainable."""
    if base_of(name) != name and (change.lora or change.freeze_embeddings):
        raise InputError(
            f"{name} is an adapter, which is what will change. Leave out --lora and "
            "--freeze-embeddings, or merge it first."
        )
    if change.lora and (advice := missing_extra("peft", package="geffect", extra="lora")):
        raise InputError(f"--lora: {advice}")
    model = _load(name, source)
    if change.freeze_embeddings:
        freeze_embeddings(model)
    if not change.lora:
        return model
    from peft import LoraConfig

    from .._adapters.trainer import with_adapter

    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    options: dict[str, Any] = {"target_modules": "all-linear", "fan_in_fan_out": is_transposed}
    config = LoraConfig("CAUSAL_LM", r=change.lora, lora_alpha=2 * change.lora, **options)
    return with_adapter(model, config, change.seed)


def check_memory(
    name: str, source: DataFlags, change: ChangeFlags | None, *, models: int, copies: int
) -> None:
    """Refuse work that needs more than the free memory.

    It holds `models` whole models, and `copies` float32 copies of the trainable weights.
    """
    lm.silence_logs()
    if source.ignore_size:
        return
    meta_model = lm.meta_causal_lm(base_of(name), **_trust(source))
    needed = meta_model.num_parameters() * models * getattr(torch, source.dtype).itemsize
    advice = ["--dtype bfloat16"] if source.dtype == "float32" else []
    if change and not change.lora and base_of(name) == name:
        needed += (
            meta_model.num_parameters(exclude_embeddings=change.freeze_embeddings) * copies * 4
        )
        advice = ["--lora 16"]
    on_cuda = lm.best_device().type == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_cuda else psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"This takes about {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free. Add "
            f"{', or '.join([*advice, '--ignore-size to try anyway'])}."
        )


def _load(name: str, source: DataFlags) -> Any:
    base = base_of(name)
    model = lm.load_causal_lm(base, dtype=source.dtype, **_trust(source))
    if base == name:
        return model
    from peft import PeftModel

    with lm.load_errors(name):
        return PeftModel.from_pretrained(model, name, is_trainable=True)


def _trust(source: DataFlags) -> dict[str, bool]:
    return {"trust_remote_code": source.trust_remote_code}


def base_of(name: str) -> str:
    """The model under an adapter's folder, or else the name itself."""
    return lm.base_model_name(name, package="geffect")
