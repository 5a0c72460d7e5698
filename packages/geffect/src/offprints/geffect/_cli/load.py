"""A command's models: their precision, whether the work fits, and how they are asked."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offprints.shared import devices, lm
from offprints.shared.errors import InputError, missing_extra
from offprints.shared.io.formats import format_of, parsing
from offprints.shared.lm.options import LoadOptions

from .._adapters.saved_template import saved_template
from .._method.finetune import freeze_embeddings
from .formats import UNLEARN, json_path
from .options import ChangeFlags, DataFlags


def open_checkpoint(name: str, source: DataFlags, dtype: str | None) -> lm.Checkpoint:
    """A model's files. Without a `dtype`, only weights that are stored in bfloat16 may get it.

    Unlearning moves weights so little that rounding them would undo much of it.
    """
    lm.silence_logs()
    loading = LoadOptions(
        device=source.device,
        trust_remote_code=source.trust_remote_code,
        ignore_size=source.ignore_size,
    )
    checkpoint = lm.Checkpoint(name, loading, package="geffect")
    is_stored_rounded = str(checkpoint.config.dtype).endswith("bfloat16")
    checkpoint.dtype = dtype or (checkpoint.dtype if is_stored_rounded else "float32")
    return checkpoint


def open_for_change(
    name: str,
    source: DataFlags,
    change: ChangeFlags,
    *,
    copies: float,
    trains: bool,
    offloaded: int = 0,
) -> lm.Checkpoint:
    """The model that unlearning changes, if it fits beside `copies` of its trainable weights.

    On a GPU, `offloaded` of those copies can be in the host's memory.
    """
    checkpoint = open_checkpoint(name, source, source.dtype)
    if checkpoint.is_adapter and (change.lora or change.freeze_embeddings):
        raise InputError(
            f"{name} is an adapter, which is what will change. Leave out --lora and "
            "--freeze-embeddings, or merge it first."
        )
    if change.lora and (advice := missing_extra("peft", package="geffect", extra="lora")):
        raise InputError(f"--lora: {advice}")
    models = 2 if change.reference else 1
    if change.lora or checkpoint.is_adapter:
        checkpoint.check_memory(models * checkpoint.weight_bytes)
        return checkpoint
    if source.dtype is None or (trains and source.dtype == "bfloat16"):
        checkpoint.dtype = "float32"
    _freeze(checkpoint.meta_model, change)
    changing = checkpoint.meta_model.num_parameters(only_trainable=True)
    copy_bytes = changing * (8 if checkpoint.dtype == "float64" else 4)
    needed = models * checkpoint.weight_bytes + copies * copy_bytes
    is_gpu = checkpoint.device.type == "cuda"
    if offloaded and is_gpu and needed > devices.free_memory(checkpoint.device):
        needed -= offloaded * copy_bytes
        if not source.ignore_size:
            host = torch.device("cpu")
            devices.check_memory(name, offloaded * copy_bytes, host, advice="Add --lora 16")
    checkpoint.check_memory(needed, advice="Add --lora 16")
    return checkpoint


def load_for_inference(checkpoint: lm.Checkpoint, **options: Any) -> Any:
    """A model that will only be read. Any adapter is merged, unless bfloat16 would round it off."""
    model = checkpoint.load(**options)
    can_merge = checkpoint.is_adapter and checkpoint.dtype != "bfloat16"
    return model.merge_and_unload() if can_merge else model


def load_for_change(checkpoint: lm.Checkpoint, change: ChangeFlags, **options: Any) -> Any:
    """A model of which only what unlearning changes is trainable."""
    model = checkpoint.load(is_trainable=True, **options)
    _freeze(model, change)
    if not change.lora:
        return model
    from peft import LoraConfig

    from .._adapters.trainer import with_adapter

    layers = lm.lora_options(model, all_linear=True)
    config = LoraConfig("CAUSAL_LM", r=change.lora, lora_alpha=2 * change.lora, **layers)
    return with_adapter(model, config, change.seed)


def with_trained_template(name: str, source: DataFlags) -> DataFlags:
    """Complete the flags with how this model was asked when it was unlearned, if it was."""
    trained = saved_template(Path(name)) or _released_template(Path(name))
    if not trained or source.prompt not in ("auto", trained["template"]):
        return source
    variables = (trained.get("chat_template_kwargs") or {}) | (source.chat_template_kwargs or {})
    return replace(
        source,
        template=trained["template"],
        system=trained.get("system") if source.system is None else source.system,
        chat_template_kwargs=variables or None,
    )


def _released_template(folder: Path) -> dict[str, Any] | None:
    """Release 0.1 recorded the template only in the result beside the model's folder."""
    path = json_path(folder.resolve().parent, UNLEARN)
    if folder.resolve().name != "model" or format_of(path) != UNLEARN.name:
        return None
    with parsing(path, "Move the model's folder, and give --template."):
        return {"template": str(UNLEARN.read(path)["settings"]["template"])}


def _freeze(model: Any, change: ChangeFlags) -> None:
    lm.freeze_other_modalities(model)
    if change.freeze_embeddings:
        freeze_embeddings(model)
