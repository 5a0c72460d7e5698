"""The models, data and ways of launching that a trainer on pairs refuses, each by name."""

from typing import Any

from ..errors import InputError


def refuse_inputs(model: Any, peft_config: Any, dataset: Any) -> None:
    """Refuse what the constructor was given, before any work is spent on it."""
    adapters = [peft_config, *getattr(model, "peft_config", {}).values()]
    if any(getattr(adapter, "is_prompt_learning", False) for adapter in adapters):
        raise InputError(
            "Prompt-learning PEFT (prompt or prefix tuning) is not supported. Use LoRA."
        )
    if dataset is None:
        return  # TRL says so itself.
    row = next(iter(dataset), None)
    if row is None:
        raise InputError("train_dataset: there are no rows.")
    if isinstance(row, dict) and ("image" in row or "images" in row):
        raise InputError("Vision data (a column `image` or `images`) is not supported, only text.")


def refuse_parallelism(accelerator: Any, gpus_in_process: int) -> None:
    """Refuse any way of using several devices but DDP and FSDP2."""
    if gpus_in_process > 1:
        raise InputError(
            "DataParallel (several GPUs in one process) is not supported. Use `accelerate launch`, "
            "or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if getattr(accelerator.state, "fsdp_plugin", None) is not None and not accelerator.is_fsdp2:
        raise InputError("FSDP1 is not supported. Set `fsdp_version: 2`.")
    for name in ("tp_size", "cp_size", "sp_size"):
        if getattr(accelerator.parallelism_config, name, 1) > 1:
            raise InputError(f"`{name}` above 1 is not supported. Use DDP or FSDP2.")
