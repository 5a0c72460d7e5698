"""The optimiser's options that hold for all groups, and the state that follows from them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

from .._math.partition import Partition
from .._math.update import variance_dtype
from .backends import Backend, check_backend

Momentum = Literal["full", "int8"]
Hidden = Literal["adam", "muon"]

# The keys of a parameter's state. The codes have their own, because a distributed checkpoint
# converts dtypes as it loads, and would pass them off as a momentum.
MOMENTUM, CODES, SCALE, VARIANCE = "exp_avg", "exp_avg_int8", "exp_avg_scale", "exp_avg_sq"

_MOMENTUM_DTYPES = (None, torch.float64, torch.float32, torch.bfloat16, torch.float16)
_FEWEST_FOR_A_SCALE = 8  # With fewer weights in a neuron, its scale takes up what int8 saves.


def takes_int8(partition: Partition) -> bool:
    """Whether a parameter is a matrix with rows long enough for int8 to save memory."""
    return len(partition.shape) > 1 and partition.width >= _FEWEST_FOR_A_SCALE


@dataclass(frozen=True)
class Options:
    """The arguments of `AdamMini` with the same names."""

    momentum: Momentum
    hidden: Hidden
    momentum_dtype: torch.dtype | None
    stochastic_rounding: bool
    backend: Backend

    def __post_init__(self) -> None:
        check_choice("momentum", self.momentum, Momentum)
        check_choice("hidden", self.hidden, Hidden)
        check_backend(self.backend)
        if (rounding := self.stochastic_rounding) not in (True, False):
            raise InputError(f"`stochastic_rounding` is {rounding!r}. Use True or False.")
        if self.momentum_dtype not in _MOMENTUM_DTYPES:
            raise InputError(
                f"`momentum_dtype` is {self.momentum_dtype!r}. Use a float such as torch.float32, "
                'or else momentum="int8".'
            )
        if self.momentum_dtype is not None and self.momentum == "int8":
            raise InputError('`momentum_dtype` is set, but so is momentum="int8". Choose one.')

    def is_int8(self, partition: Partition) -> bool:
        """Whether a parameter's momentum is kept in int8. That of a vector never is."""
        return self.momentum == "int8" and takes_int8(partition)

    def new_state(self, parameter: Tensor, partition: Partition, is_muon: bool) -> dict[str, Any]:
        """A parameter's state before its first step."""

        def zeros(size: int) -> Tensor:
            return torch.zeros(size, dtype=variance_dtype(parameter.dtype), device=parameter.device)

        state: dict[str, Any] = {"step": 0}
        if self.is_int8(partition):
            state[CODES] = torch.zeros_like(parameter, dtype=torch.int8)
            state[SCALE] = zeros(partition.neurons)
        else:
            state[MOMENTUM] = torch.zeros_like(parameter, dtype=self.momentum_dtype)
        if not is_muon:
            state[VARIANCE] = zeros(partition.blocks)
        return state
