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
from offprints.shared.validate import check_choice, check_float, check_int

from .._math.choices import FanIn, Init, Optimizer
from .._math.widths import layer_rates
from .functional_call import FunctionalCall
from .precision import check_arithmetic, device_for, dtype_for, least_precise_dtype
from .roles import confirming_readout, find_readout, find_roles, init_like_paper

logger = logging.getLogger(__name__)

Precision = Literal["promote", "refuse"]
ADAM_EPS = 1e-8
_VERSION = 2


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
        keep_output: Add $f(x; \theta_0)$ to $F$, so that training starts from what the module
            predicts. At γ = 1 it is then the plain module.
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
        keep_output: bool = False,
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
        self.gamma = check_float("gamma", gamma, above=0)
        seed = check_int("seed", seed, least=0, below=2**63)
        self.init, self.readout, self.fan_in = init, readout, fan_in
        self.keep_output, self.select = keep_output, select or select_logits
        dtype = least_precise_dtype(module)
        needed = dtype_for(self.gamma, dtype)
        if any(device_for(needed, w.device) != w.device for w in module.parameters()):
            raise InputError(f"γ = {gamma:g} needs float64, which MPS lacks. Use the CPU.")
        if needed != dtype and precision == "refuse":
            raise InputError(
                f"At γ = {gamma:g}, rounding in {dtype} would swamp (f − f₀)/γ. Convert the model "
                f'to {needed}, or pass `precision="promote"`.'
            )
        if readout is not None:
            find_readout(module, readout)
        if init == "paper":
            init_like_paper(module, find_roles(module, readout, fan_in), seed)
        if needed != dtype:
            logger.warning(
                "γ = %g needs more digits than %s has: the model is now %s.", gamma, dtype, needed
            )
            module.to(needed)
        self._readout_is_unconfirmed = init == "paper" and readout is None
        self._promoted_from = dtype if needed != dtype else None
        self.module, self.twin, self.training = module, _frozen_copy(module), module.training

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Call the module and its twin with these arguments."""
        if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
            raise InputError("The module and its twin cannot share a key-value cache. Give none.")
        float_inputs = [value for value in (*args, *kwargs.values()) if _is_float_tensor(value)]
        if self._promoted_from:
            dtype = least_precise_dtype(self.module)
            args = tuple(value.to(dtype) if _is_float_tensor(value) else value for value in args)
            kwargs = {
                key: value.to(dtype) if _is_float_tensor(value) else value
                for key, value in kwargs.items()
            }
        is_plain = self.keep_output and self.gamma == 1
        initial_output = None if is_plain else self._twin_output(args, kwargs)
        with confirming_readout(self.module) if self._readout_is_unconfirmed else nullcontext():
            output = self.select(self.module(*args, **kwargs))
        self._readout_is_unconfirmed = False
        check_arithmetic(self.module, output, self.gamma)
        if initial_output is not None:
            change = (output - initial_output) / self.gamma
            output = initial_output + change if self.keep_output else change
        if self._promoted_from:
            return output.to(float_inputs[0].dtype if float_inputs else self._promoted_from)
        return output

    def _twin_output(self, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """The output at the initial weights, with the same dropout masks as the next pass."""
        tensors = dict(self.twin.named_buffers())
        # Torch picks some kernels by whether weights need gradients, and they round differently.
        for name, weight in self.module.named_parameters():
            device = weight.device
            tensors[name] = tensors[name].detach().requires_grad_(weight.requires_grad)
        has_backward = torch.is_grad_enabled() and _needs_gradient((args, kwargs))
        call = FunctionalCall(self.module, for_backward=has_backward)
        accelerators = [] if device.type in ("cpu", "meta") else [device]
        with torch.random.fork_rng(
            accelerators, device_type=device.type if accelerators else "cuda"
        ):
            inputs = (
                tuple(map(_clone_if_tensor, args)),
                {k: _clone_if_tensor(v) for k, v in kwargs.items()},
            )
            output = self.select(call(tensors, *inputs))
        return output if has_backward else output.detach()

    def param_groups(self, lr: float, *, optimizer: Optimizer = "sgd") -> list[dict[str, Any]]:
        """The trainable weights with their layers' rates, for a torch optimiser.

        Args:
            lr: η at this γ, as `scale_lr` or `sweep` gives it.
            optimizer: For `"adam"`, the groups also divide `eps` by γ, as gradients are.
        """
        lr = check_float("lr", lr, above=0)
        check_choice("optimizer", optimizer, Optimizer)
        roles = find_roles(self.module, self.readout, self.fan_in)
        self._readout_is_unconfirmed = self.readout is None
        rates, groups = layer_rates(roles, optimizer, self.init), defaultdict(list)
        for name, weight in self.module.named_parameters():
            if weight.requires_grad:
                groups[lr * rates[name]].append(weight)
        adam_options = {"eps": ADAM_EPS / self.gamma} if optimizer == "adam" else {}
        return [{"params": weights, "lr": rate, **adam_options} for rate, weights in groups.items()]

    def get_extra_state(self) -> Tensor:
        """For `state_dict`: the format's version, γ and `keep_output`, as safetensors can store."""
        state = [_VERSION, self.gamma, self.keep_output]
        return torch.tensor(state, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Refuse a checkpoint of other settings or a later release, before any weight is loaded."""
        version, gamma, *flags = state.tolist()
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
        if (keep_output := any(flags)) != self.keep_output:
            raise InputError(f"The checkpoint needs a model built with `{keep_output=}`.")

    def extra_repr(self) -> str:
        kept = ", keep_output=True" if self.keep_output else ""
        return f"gamma={self.gamma:g}, init={self.init!r}{kept}"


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
    """Refuse anything but a module with trainable weights that exist already."""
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


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _clone_if_tensor(value: Any) -> Any:
    """A copy for the twin's pass, in case the module changes its input in place."""
    return value.clone() if isinstance(value, Tensor) else value


def _needs_gradient(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_needs_gradient, value))
    # An object of another kind, such as a graph, may hold such a tensor.
    is_plain = value is None or isinstance(value, str | int | float)
    return value.requires_grad if isinstance(value, Tensor) else not is_plain
