"""The optimiser."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_float

from .._math.partition import Partition
from .backends import Backend, check_devices
from .batches import gather
from .checkpoint import FORMAT_KEY, FORMAT_VERSION, Group, read_state
from .marks import no_weight_decay
from .options import Hidden, Momentum, Options
from .plan import Plan
from .plan import plan as make_plan
from .roles import Entry, entry_by_shape
from .shards import is_distributed
from .steps import take_steps

# By type, since a group made for another optimiser may hold a number as its "momentum".
_FOR_ALL_GROUPS = {
    "momentum": str,
    "hidden": str,
    "momentum_dtype": torch.dtype,
    "stochastic_rounding": bool,
    "backend": str,
}


@public
class AdamMini(Optimizer):
    r"""AdamW with one second moment for each block of weights, and so half the state.

    $$ v_b \leftarrow \beta_2 v_b + (1 - \beta_2) \operatorname{mean}_{i \in b} g_i^2 $$

    Args:
        params: A module, whose biases, norms and `no_weight_decay()` then do not decay. Or
            parameters, or groups of them, as for `torch.optim.AdamW`; these need `plan`, or their
            blocks are guessed.
        lr: The learning rate, η.
        betas: β₁ and β₂.
        eps: ε.
        weight_decay: λ, decoupled as in AdamW.
        momentum: "int8" keeps the first moment of matrices in one byte a weight, with a scale for
            each row. This is our addition to the paper.
        hidden: "muon" steps the hidden matrices with Muon, at the same learning rate and with β₁
            as its momentum. This is our addition too.
        plan: The result of `plan(model, ...)`. A group may have its own, under the key "plan".
        momentum_dtype: The dtype of a full first moment; by default, each parameter's own. The
            second is always float32, or float64 for float64 parameters.
        stochastic_rounding: Round 16-bit weights up or down at random, so that small updates add
            up. False rounds to the nearest, which loses them.
        backend: "auto" is "numba" for CPU tensors and "triton" for CUDA, where installed, and
            otherwise "torch". A tensor that a kernel cannot take falls back to "torch".
        fused: As in AdamW, False means no kernel, which is `backend="torch"`.
        foreach: Accepted as AdamW's. Parameters of one shape are always stepped together.
    """

    # Defaults for a copied or unpickled optimiser, which has neither the plan (it refers to the
    # whole model) nor the hooks of `step_in_backward`.
    _plan: Plan | None = None
    _in_backward = False

    def __init__(
        self,
        params: nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        momentum: Momentum = "full",
        hidden: Hidden = "adam",
        plan: Plan | None = None,
        momentum_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = True,
        backend: Backend = "auto",
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        if fused not in (True, False, None):
            raise InputError(f"`fused` is {fused!r}. Use True, False or None.")
        if fused is False and backend == "auto":
            backend = "torch"
        if fused is not None and fused == (backend == "torch"):
            raise InputError(f"`fused` is {fused}, but `backend` is {backend!r}. Give only one.")
        self._options = Options(momentum, hidden, momentum_dtype, stochastic_rounding, backend)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_settings(defaults)
        self._plan = plan = _check_plan(plan)
        if isinstance(params, nn.Module):
            self._plan = make_plan(params) if plan is None else plan._applied_to(params)
            super().__init__(params.parameters(), defaults)
            (group,), entries = self.param_groups, self._plan._by_parameter()
            exempt = no_weight_decay(params)
            group["decays"] = [
                entries[parameter].role not in ("bias", "norm") and name not in exempt
                for name, parameter in params.named_parameters()
            ]
        else:
            super().__init__(params, defaults)
        self._check_that_options_apply()

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. Its blocks come from its own "plan", or else from the optimiser's."""
        group = param_group
        _check_settings(self.defaults | group)
        plan = _check_plan(group.pop("plan", self._plan))
        super().add_param_group(group)
        earlier = [Partition.from_text(text).shape for text in group.get("partitions", ())]
        # A group that comes from another AdamMini keeps its choice of which parameters decay.
        if "decays" not in group or earlier != [p.shape for p in group["params"]]:
            group["decays"] = [True] * len(group["params"])
        # Stored by position, not by parameter, since Accelerate swaps parameters for their shards.
        entries = _entries(group["params"], plan)
        group["partitions"] = [entry._partition.to_text() for entry in entries]
        group.pop("muon", None)
        if self._options.hidden == "muon":
            group["muon"] = [entry.hidden for entry in entries]
        group[FORMAT_KEY] = FORMAT_VERSION

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step([(i, range(len(group["params"]))) for i, group in enumerate(self.param_groups)])
        return loss

    def step_in_backward(self) -> ExitStack:
        """From now on, update each parameter as soon as its gradient is ready, and free that.

        Gradients can then be neither clipped by their global norm, nor accumulated, nor scaled by
        a `GradScaler`. Keep calling `step()`, which finds nothing left to do, for the scheduler.

        Returns:
            A context manager. Leaving it, or calling its `close()`, ends this mode.
        """
        if self._in_backward:
            raise InputError("The optimiser already steps in the backward pass.")
        hooks, self._in_backward = ExitStack(), True
        hooks.callback(setattr, self, "_in_backward", False)
        for index, group in enumerate(self.param_groups):
            for position, parameter in enumerate(group["params"]):
                if parameter.requires_grad:
                    hook = partial(self._step_one, index, position)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        return hooks

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from this optimiser's state dict, or convert that of torch's Adam or AdamW.

        The conversion keeps the first moment, the step and the settings, and averages the second
        moment over each block. Any checkpoint takes on this optimiser's kind of `momentum`.
        """
        state = {}

        def take_state_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, moments = read_state(saved, self.param_groups, self._options)
            state.update(moments)
            return {"param_groups": groups, "state": {}}

        def put_state_back(_: Optimizer) -> None:
            self.state.update(state)

        # Torch would cast all state to its parameter's dtype, so we take it out and add it later.
        with (
            self.register_load_state_dict_pre_hook(take_state_out),
            self.register_load_state_dict_post_hook(put_state_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_options": vars(self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" in state:  # Pickled as a dict, which names no private module.
            state = state | {"_options": Options(**state["_options"])}
        super().__setstate__(state)

    def __repr__(self) -> str:
        lines = super().__repr__().splitlines()
        long_lists = ("    partitions:", "    decays:", "    muon:")
        return "\n".join(line for line in lines if not line.startswith(long_lists))

    def _step_one(self, index: int, position: int, parameter: Tensor) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and torch.distributed.get_world_size() > 1 and not is_distributed(parameter):
            raise InputError(
                "step_in_backward would step before DDP has averaged the gradients. On several "
                "ranks, use it with FSDP2 only."
            )
        self._step([(index, [position])])
        parameter.grad = None

    @torch.compiler.disable
    @torch.no_grad()
    def _step(self, selection: Iterable[tuple[int, Iterable[int]]]) -> None:
        """Step the parameters at these positions in the groups with these indices."""
        gathered = [
            pair
            for index, positions in selection
            for pair in gather(
                index, self.param_groups[index], positions, self.state, self._options
            )
        ]
        batches = [batch for batch, _ in gathered]
        check_devices(batches, self._options.backend)
        take_steps(batches, self._options.backend)
        for _, states in gathered:  # Only now, so that a refused step leaves the state as it was.
            for state in states:
                state["step"] += 1

    def _check_that_options_apply(self) -> None:
        trained = [
            (Partition.from_text(text), "muon" in group and group["muon"][position])
            for group in self.param_groups
            for position, text in enumerate(group["partitions"])
            if group["params"][position].requires_grad
        ]
        if self._options.hidden == "muon" and not any(is_muon for _, is_muon in trained):
            raise InputError(
                '`hidden` is "muon", but no hidden matrix is trained: convolutions and LoRA do not '
                "count. Pass the model itself or plan=plan(model), or leave `hidden` out."
            )
        has_int8 = any(self._options.is_int8(partition) for partition, _ in trained)
        if self._options.momentum == "int8" and not has_int8:
            raise InputError(
                '`momentum` is "int8", but only vectors or blocks of a few weights are trained, '
                "whose scales would outweigh it. Leave `momentum` out."
            )


def _entries(parameters: list[Tensor], plan: Plan | None) -> list[Entry]:
    known = {} if plan is None else plan._by_parameter()
    if unknown := sum(parameter not in known for parameter in parameters):
        cause = "there is no plan" if plan is None else "the plan's model does not hold them"
        warnings.warn(
            f"Adam-mini guessed the blocks of {unknown} parameters from their shapes, as {cause}: "
            "one for each row, and none for heads. Pass the model itself, or plan=plan(model).",
            stacklevel=3,
        )
    return [known.get(parameter) or entry_by_shape(parameter) for parameter in parameters]


def _check_plan(plan: Plan | None) -> Plan | None:
    if not isinstance(plan, Plan | None):
        raise TypeError(f"plan must be the result of plan(model), not a {type(plan).__name__}.")
    return plan


def _check_settings(settings: Group) -> None:
    for name in ("amsgrad", "maximize", "capturable", "differentiable"):
        if settings.get(name):
            raise InputError(f"{name} is set in a group, but Adam-mini lacks it. Remove it.")
    for name, kind in _FOR_ALL_GROUPS.items():
        if isinstance(settings.get(name), kind):
            raise InputError(f"{name} is set in a group, but holds for all. Pass it to AdamMini.")
    for name in ("lr", "eps", "weight_decay"):
        value = settings[name]
        check_float(name, value.item() if isinstance(value, Tensor) else value, least=0)
    if len(betas := settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise InputError(f"`betas` is {betas}. It must be two numbers from 0 to below 1.")
