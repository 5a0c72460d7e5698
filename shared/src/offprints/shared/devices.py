"""Which device a job runs on, in which precision, and whether it fits there."""

import os
from typing import TYPE_CHECKING

from .errors import InputError, first_line

if TYPE_CHECKING:  # `--help` imports this too.
    import torch


def choose_device(
    name: "str | torch.device | None" = None, *, dtype: str | None = None
) -> "torch.device":
    """The device of this name. With None or "auto", any accelerator that has `dtype`."""
    import torch

    if name in (None, "auto"):
        found = torch.accelerator.current_accelerator(check_available=True)
        is_usable = found is not None and (found.type, dtype) != ("mps", "float64")
        return found if is_usable else torch.device("cpu")
    if str(name).startswith("mps") and dtype == "float64":
        raise InputError("Apple's GPUs have no float64. Give --device cpu, or another --dtype.")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device {str(name)!r} cannot be used ({first_line(error):.100}). Give another, "
            "such as cpu or cuda:0."
        ) from error
    return device


def pin_device(name: str | None) -> bool | None:
    """Make Transformers' `Trainer` take this device, and return its option `use_cpu`.

    A trainer takes the first card that it can see, so call this before anything touches CUDA.
    """
    if name == "auto":
        raise InputError(
            "--device auto is for analyses. To train on several cards, use `accelerate launch`."
        )
    kind, _, index = (name or "").partition(":")
    if kind == "cuda" and index.isdecimal():
        if "LOCAL_RANK" in os.environ:
            raise InputError(f"--device {name}: the launcher chooses each card. Give cuda alone.")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",")[int(index) :] if visible is not None else [index]
        os.environ["CUDA_VISIBLE_DEVICES"], name = "".join(cards[:1]), kind
    return None if name is None else choose_device(name).type == "cpu"


def inference_dtype(device: "torch.device") -> str:
    """The default for weights that do not train: bfloat16 on an accelerator that has it."""
    import torch

    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "float32" if device.type == "cpu" else "bfloat16"


def free_memory(device: "torch.device", *, all_cards: bool = False) -> float:
    """The bytes that this process can still take on a device, or on all of its kind."""
    import torch

    if device.type == "cuda":
        card = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        cards = range(torch.cuda.device_count()) if all_cards else [card]
        return sum(torch.cuda.mem_get_info(card)[0] for card in cards)
    import psutil

    # Apple's GPUs share the host's memory, and so do the processes of a launcher.
    return psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_memory(
    what: str, needed: float, device: "torch.device", *, advice: str = "", all_cards: bool = False
) -> None:
    """Refuse work that needs more bytes than are free. `advice` is a clause, as "Add --lora 16"."""
    if needed > (free := free_memory(device, all_cards=all_cards)):
        fix = f"{advice}, or add" if advice else "Add"
        raise InputError(
            f"{what} needs about {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free on "
            f"{device}. {fix} --ignore-size to try anyway."
        )
