"""Helpers for torch: change a module or the random state for a while, and hash tensors."""

import hashlib
import re
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Packages that install without torch import this too.
    import torch

_NOISE = re.compile("dropout|pdrop|layerdrop|drop_path|jitter_noise")


@contextmanager
def eval_mode(model: "torch.nn.Module") -> Generator[None]:
    """Switch dropout and batch statistics off, and then give each module its own mode back.

    cuDNN's attention is off too. It takes longer to plan for a new shape than a whole forward
    pass does, and in sampling and in analyses nearly every pass has a new one.
    """
    import torch

    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    # A frozen TorchScript module has no `training`, and an exported one refuses `eval()`.
    modes = {module: module.training for module in model.modules() if hasattr(module, "training")}
    try:
        for module in modes:
            module.training = False
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def seeded(seed: int, device: "torch.device | None" = None) -> Generator[None]:
    """Seed torch on the CPU and on `device`, for layers that take no generator."""
    import torch

    gpus = [device] if device is not None and device.type not in ("cpu", "meta") else []
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            state = torch.Generator(gpu).manual_seed(seed).get_state()
            torch.get_device_module(gpu).set_rng_state(state, gpu)
        yield


@contextmanager
def without_dropout(model: "torch.nn.Module") -> Generator[None]:
    """Zero every rate of dropout, also those that a layer passes to `functional.dropout` itself.

    Evaluation mode would switch gradient checkpointing off too.
    """
    import torch

    modules = list(model.modules())
    configs = {id(config): config for module in modules if (config := vars(module).get("config"))}
    rates: list[Any] = [
        (module, "p", module.p) for module in modules if isinstance(module, torch.nn.Dropout)
    ]
    rates += [
        (owner, name, rate)
        for owner in (*modules, *configs.values())
        for name, rate in getattr(owner, "__dict__", {}).items()
        if type(rate) is float and rate and _NOISE.search(name)
    ]
    try:
        for owner, name, _ in rates:
            setattr(owner, name, 0.0)
        yield
    finally:
        for owner, name, rate in rates:
            setattr(owner, name, rate)


@contextmanager
def full_precision() -> Generator[None]:
    """Switch autocast and TF32 off. On CUDA, convolutions keep only ten bits by default."""
    import torch

    backends: Any = torch.backends
    kernels = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        with ExitStack() as switches:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
                switches.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        for kernel, precision in zip(kernels, before, strict=True):
            kernel.fp32_precision = precision


def train_in_float32(model: "torch.nn.Module", *, has_autocast: bool) -> None:
    """Give the weights that train float32, in place. Half precision would round most updates away.

    The frozen weights under an adapter keep their dtype, where the layers can mix the two.
    """
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    halved = [weight for weight in trained.values() if weight.dtype.itemsize < 4]
    if not halved:
        return
    can_mix = has_autocast or all("lora_" in name for name in trained)
    is_quantised = any(not weight.is_floating_point() for weight in model.parameters())
    if is_quantised or (hasattr(model, "peft_config") and can_mix):
        for weight in halved:
            weight.data = weight.data.float()
    else:
        model.float()


@contextmanager
def frozen(model: "torch.nn.Module") -> Generator[None]:
    """Switch the weights' gradients off, and then back on for those that had them."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in trainable:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


def at_least_float32(values: "torch.Tensor") -> "torch.Tensor":
    """Half-precision values in float32, and others as they are."""
    import torch

    return values.to(torch.promote_types(values.dtype, torch.float32))


def tensor_digest(parts: "Iterable[torch.Tensor | str]") -> str:
    """The SHA-256 of tensors' bytes and of texts, in order.

    Only the bytes of a tensor count. Where its shape or dtype can vary, put them in a text.
    """
    import torch

    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            digest.update(part.encode())
        else:
            digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
