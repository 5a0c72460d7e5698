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
from .._math.update import ParameterStep, StepScalars, variance_dtype
from .backends import Backend, check_backend, take_steps
from .checkpoint import FORMAT_KEY, FORMAT_VERSION, Group, read_state
from .plan import FLATTENED_ADVICE, Plan, is_flattened
from .plan import plan as make_plan
from .roles import Entry, entry_by_shape
from .shards import is_distributed

_MOMENTUM_DTYPES = (None, torch.float64, torch.float32, torch.bfloat16, torch.float16)


@public
class AdamMini(Optimizer):
    r"""AdamW with one second moment for each block of weights, and so half the state.

    $$ v_b \leftarrow \beta_2 v_b + (1 - \beta_2) \operatorname{mean}_{i \in b} g_i^2 $$

    Args:
        params: A module, whose biases and norms then do not decay. Or parameters, or groups of
            them, as for `torch.optim.AdamW`; these need `plan`, or their blocks are guessed.
        lr: The learning rate, η.
        betas: β₁ and β₂.
        eps: ε.
        weight_decay: λ, decoupled as in AdamW.
        plan: The result of `plan(model, ...)`. A group may have its own, under the key "plan".
        momentum_dtype: The dtype of the first moment; by default, each parameter's own. The second
            is always float32, or float64 for float64 parameters.
        backend: "auto" is "numba" for CPU tensors if that is installed, and otherwise "torch".
            "triton" is for CUDA. A tensor that a kernel cannot take falls back to "torch".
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
        plan: Plan | None = None,
        momentum_dtype: torch.dtype | None = None,
        backend: Backend = "auto",
    ) -> None:
        check_backend(backend)
        if momentum_dtype not in _MOMENTUM_DTYPES:
            raise InputError(
                f"`momentum_dtype` is {momentum_dtype!r}. Use a float such as torch.float32."
            )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_settings(defaults)
        self._backend, self._momentum_dtype = backend, momentum_dtype
        self._plan = plan = _check_plan(plan)
        if not isinstance(params, nn.Module):
            super().__init__(params, defaults)
            return
        self._plan = make_plan(params) if plan is None else plan._applied_to(params)
        super().__init__(params.parameters(), defaults)
        (group,), entries = self.param_groups, self._plan._by_parameter()
        group["decays"] = [entries[p].role not in ("bias", "norm") for p in group["params"]]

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
        group["partitions"] = [e._partition.to_text() for e in _entries(group["params"], plan)]
        group[FORMAT_KEY] = FORMAT_VERSION

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step([(group, range(len(group["params"]))) for group in self.param_groups])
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
        moment over each block.
        """
        state = {}

        def take_state_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, moments = read_state(saved, self.param_groups, self._momentum_dtype)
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
        settings = {"_backend": self._backend, "_momentum_dtype": self._momentum_dtype}
        return super().__getstate__() | settings

    def __repr__(self) -> str:
        lines = super().__repr__().splitlines()
        return "\n".join(
            line for line in lines if not line.startswith(("    partitions:", "    decays:"))
        )

    def _step_one(self, index: int, position: int, parameter: Tensor) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and torch.distributed.get_world_size() > 1 and not is_distributed(parameter):
            raise InputError(
                "step_in_backward would step before DDP has averaged the gradients. On several "
                "ranks, use it with FSDP2 only."
            )
        self._step([(self.param_groups[index], [position])])
        parameter.grad = None

    @torch.compiler.disable
    @torch.no_grad()
    def _step(self, selection: Iterable[tuple[Group, Iterable[int]]]) -> None:
        jobs = [job for group, positions in selection for job in self._jobs(group, positions)]
        take_steps(jobs, self._backend)
        for job in jobs:  # Only now, so that a refused step leaves the state as it was.
            self.state[job.weight]["step"] += 1

    def _jobs(self, group: Group, positions: Iterable[int]) -> Iterable[ParameterStep]:
        """The tensors to update, for those parameters at `positions` that have a gradient."""
        parameters, partitions = group["params"], group.get("partitions", ())
        if len(parameters) != len(partitions):
            raise InputError(
                f"A group now has {len(parameters)} parameters, not {len(partitions)}. Add "
                "parameters with add_param_group. To shard the state, use FSDP2, not ZeRO."
            )
        scalars: dict[tuple[int, bool], StepScalars] = {}
        for position in positions:
            parameter = parameters[position]
            if (gradient := parameter.grad) is None:
                continue
            partition = Partition.from_text(partitions[position])
            state = self.state[parameter]
            _check_parameter(parameter, gradient, partition)
            if not state:
                state |= self._new_state(parameter, partition)
            momentum, variance = state["exp_avg"], state["exp_avg_sq"]
            if momentum.shape != partition.shape or variance.shape != (partition.blocks,):
                raise InputError("A parameter's state has other shapes than its blocks. Clear it.")
            key = (state["step"] + 1, group["decays"][position])
            if key not in scalars:
                scalars[key] = _step_scalars(group, *key)
            if partition.neurons and partition.width:
                yield ParameterStep(
                    parameter, gradient, momentum, variance, partition, scalars[key]
                )

    def _new_state(self, parameter: Tensor, partition: Partition) -> dict[str, Any]:
        dtype = variance_dtype(parameter.dtype)
        return {
            "step": 0,
            "exp_avg": torch.zeros_like(parameter, dtype=self._momentum_dtype),
            "exp_avg_sq": torch.zeros(partition.blocks, dtype=dtype, device=parameter.device),
        }


def _step_scalars(group: Group, step: int, decays: bool) -> StepScalars:
    beta1, beta2 = map(float, group["betas"])
    decay = float(group["weight_decay"]) if decays else 0.0
    lr, eps = float(group["lr"]), float(group["eps"])
    return StepScalars.at(step, lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)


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
    for name in ("lr", "eps", "weight_decay"):
        value = settings[name]
        check_float(name, value.item() if isinstance(value, Tensor) else value, least=0)
    if len(betas := settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise InputError(f"`betas` is {betas}. It must be two numbers from 0 to below 1.")


def _check_parameter(parameter: Tensor, gradient: Tensor, partition: Partition) -> None:
    if is_flattened(parameter):
        raise InputError(f"A parameter has been flattened. {FLATTENED_ADVICE}")
    if parameter.shape != partition.shape or gradient.shape != partition.shape:
        raise InputError(
            f"A parameter of shape {partition.shape} now has the shape {tuple(parameter.shape)}. "
            "Build the optimiser after resizing the model. To shard it, use FSDP2, not FSDP1."
        )
    if gradient.layout is not torch.strided or not parameter.is_floating_point():
        raise InputError("Adam-mini takes neither sparse gradients nor complex parameters.")
