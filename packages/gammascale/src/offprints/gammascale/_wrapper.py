"""The centred network, divided by γ."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_int

from ._options import FanIn, Init, Optimizer, positive
from ._precision import check_arithmetic, dtype_for, narrowest
from ._substitute import Substitute
from ._widths import confirming_readout, find_readout, find_roles, layer_rates, redraw

logger = logging.getLogger(__name__)

Precision = Literal["promote", "refuse"]
ADAM_EPS = 1e-8
_VERSION = 1


@public
class GammaScaled(nn.Module):
    r"""A module's change since the start, divided by γ.

    $$ F(x) = \frac{f(x; \theta) - f(x; \theta_0)}{\gamma} $$

    Small γ gives lazy, kernel-like training, and large γ strong feature learning. The twin
    $\theta_0$ is held in buffers: checkpoints keep it, and no optimiser sees it. It runs through
    the same module, with the same mode and dropout masks, and its own running statistics.

    Args:
        module: $f$. It is trained in place, as `self.module`.
        gamma: $\gamma$.
        init: `"keep"` leaves the weights as they are. `"paper"` draws the paper's, with which a γ
            and a rate mean the same at any width.
        seed: For `init="paper"`.
        readout: The name of the layer that gives the output: by default the last linear or
            convolutional one.
        fan_in: Whether a convolution's fan-in counts its `"kernel"`, or only its `"channels"`, as
            in the authors' code.
        precision: What to do if the weights' type is too narrow for γ. `"promote"` converts the
            module in place; inputs are then converted too, and outputs converted back.
        select: Takes the tensor to centre from the module's output. By default that is the output
            itself, or its `logits`.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        gamma: float,
        init: Init = "keep",
        seed: int = 0,
        readout: str | None = None,
        fan_in: FanIn = "kernel",
        precision: Precision = "promote",
        select: Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__()
        check_module(module)
        check_choice("init", init, Init)
        check_choice("fan_in", fan_in, FanIn)
        check_choice("precision", precision, Precision)
        self.gamma, seed = positive("gamma", gamma), check_int("seed", seed, least=0, below=2**63)
        self.init, self.readout, self.fan_in = init, readout, fan_in
        self.select = select or select_logits
        own = narrowest(module)
        needed = dtype_for(self.gamma, own)
        if needed != own and precision == "refuse":
            raise InputError(
                f"At γ = {gamma:g}, rounding in {own} would swamp (f − f₀)/γ. Convert the model "
                f'to {needed}, or pass `precision="promote"`.'
            )
        if readout is not None:
            find_readout(module, readout)
        if init == "paper":
            redraw(module, find_roles(module, readout, fan_in), seed)
        if needed != own:
            logger.warning(
                "γ = %g needs more digits than %s has: the model is now %s.", gamma, own, needed
            )
            module.to(needed)
        self._relies_on_a_guess = init == "paper" and readout is None  # Until a pass confirms it.
        self._promoted_from = own if needed != own else None
        self.module, self.twin, self.training = module, _frozen_copy(module), module.training

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Call the module and its twin with these arguments."""
        if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
            raise InputError("The module and its twin cannot share a key-value cache. Give none.")
        given = [value for value in (*args, *kwargs.values()) if _is_real(value)]
        if self._promoted_from:
            dtype = narrowest(self.module)
            args = tuple(value.to(dtype) if _is_real(value) else value for value in args)
            kwargs = {key: own.to(dtype) if _is_real(own) else own for key, own in kwargs.items()}
        start = self._twin_output(args, kwargs)
        with confirming_readout(self.module) if self._relies_on_a_guess else nullcontext():
            output = self.select(self.module(*args, **kwargs))
        self._relies_on_a_guess = False
        check_arithmetic(self.module, output, self.gamma)
        centred = (output - start) / self.gamma
        if self._promoted_from:
            return centred.to(given[0].dtype if given else self._promoted_from)
        return centred

    def _twin_output(self, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        tensors = dict(self.twin.named_buffers())
        # Torch picks some kernels by whether weights need gradients, and they round differently.
        for name, weight in self.module.named_parameters():
            device = weight.device
            tensors[name] = tensors[name].detach().requires_grad_(weight.requires_grad)
        has_backward = torch.is_grad_enabled() and _needs_gradient((args, kwargs))
        call = Substitute(self.module, lasting=has_backward)
        accelerators = [] if device.type in ("cpu", "meta") else [device]
        with torch.random.fork_rng(
            accelerators, device_type=device.type if accelerators else "cuda"
        ):
            inputs = tuple(map(_own_copy, args)), {k: _own_copy(v) for k, v in kwargs.items()}
            output = self.select(call(tensors, *inputs))
        return output if has_backward else output.detach()

    def param_groups(self, lr: float, *, optimizer: Optimizer = "sgd") -> list[dict[str, Any]]:
        """The trainable weights with their layers' rates, for a torch optimiser.

        Args:
            lr: η at this γ, as `scale_lr` or `sweep` gives it.
            optimizer: For `"adam"`, the groups also divide `eps` by γ, as gradients are.
        """
        lr = positive("lr", lr)
        check_choice("optimizer", optimizer, Optimizer)
        roles = find_roles(self.module, self.readout, self.fan_in)
        self._relies_on_a_guess = self.readout is None
        rates, groups = layer_rates(roles, optimizer, self.init), defaultdict(list)
        for name, weight in self.module.named_parameters():
            if weight.requires_grad:
                groups[lr * rates[name]].append(weight)
        more = {"eps": ADAM_EPS / self.gamma} if optimizer == "adam" else {}
        return [{"params": weights, "lr": rate, **more} for rate, weights in groups.items()]

    def get_extra_state(self) -> Tensor:
        """A tensor, so that safetensors can store it."""
        return torch.tensor([_VERSION, self.gamma], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Refuse a checkpoint of another function, before any weight is loaded."""
        version, gamma, *_ = state.tolist()
        if version > _VERSION:
            raise InputError(
                f"The checkpoint has version {version:g}, and this release reads up to "
                f"{_VERSION}. Upgrade the package."
            )
        if gamma != torch.tensor(self.gamma, dtype=state.dtype).item():
            raise InputError(
                f"The checkpoint was trained at γ = {gamma!r}, and this model has {self.gamma!r}. "
                f"Build it with `gamma={gamma!r}`."
            )

    def extra_repr(self) -> str:
        return f"gamma={self.gamma:g}, init={self.init!r}"


def select_logits(output: Any) -> Tensor:
    """A tensor as it is, or the logits of a Hugging Face model's output."""
    found = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if not isinstance(found, Tensor):
        raise InputError(
            f"The model returns a {type(output).__name__}, not a tensor or an object with logits. "
            "Let it return one, or give `GammaScaled` a `select` function."
        )
    return found


def check_module(module: object) -> None:
    """Refuse what has no start to be centred on."""
    if not isinstance(module, nn.Module):
        raise InputError(f"The model is a {type(module).__name__}. Give a torch module.")
    if any(isinstance(part, GammaScaled) for part in module.modules()):
        raise InputError("The model is already a `GammaScaled`. Give its `module`.")
    weights = list(module.parameters())
    if any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in weights):
        raise InputError("The model's weights do not exist yet. Load them, or run it once first.")
    if not any(weight.requires_grad for weight in weights):
        raise InputError("The model has no weight that requires a gradient, so it cannot learn.")


def _frozen_copy(module: nn.Module) -> nn.Module:
    """Empty modules that hold the weights and stored buffers, as buffers of the same names."""
    root, stored = nn.Module(), module.state_dict()
    buffers = [(name, buffer) for name, buffer in module.named_buffers() if name in stored]
    for name, tensor in (*module.named_parameters(), *buffers):
        *path, leaf = name.split(".")
        holder = root
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, nn.Module())
            holder = holder.get_submodule(part)
        holder.register_buffer(leaf, tensor.detach().clone())
    return root


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _own_copy(value: Any) -> Any:
    """A module may change its input in place, which the live pass must not see."""
    return value.clone() if isinstance(value, Tensor) else value


def _needs_gradient(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_needs_gradient, value))
    # An object of another kind, such as a graph, may hold such a tensor.
    is_plain = value is None or isinstance(value, str | int | float)
    return value.requires_grad if isinstance(value, Tensor) else not is_plain
