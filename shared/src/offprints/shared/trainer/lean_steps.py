"""What all our trainers leave out of a step, without changing its result."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from .activations import KeptActivations
from .norms import FusedNorms
from .shards import is_sharded


class LeanTrainer(Trainer):
    """Goes before a TRL trainer among the bases. Its `args` have `is_checkpointing_open`.

    On a fast card a step waits for Python, so each walk over the model is made once a run.
    """

    args: Any
    model: Any

    def models_to_fuse(self) -> list[nn.Module]:
        """The models of a step whose norms may be fused."""
        return [self.model]

    def train(self, *arguments: Any, **options: Any) -> Any:
        for name in ("_switches", "_weight_count"):  # The caller may have changed the model.
            vars(self).pop(name, None)
        return super().train(*arguments, **options)

    def training_step(self, model: nn.Module, *more: Any, **options: Any) -> Tensor:
        with ExitStack() as switched:
            for switch in self._switches:
                switched.enter_context(switch())
            return super().training_step(model, *more, **options)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 6 * inputs["input_ids"].numel() * self._weight_count

    @cached_property
    def _weight_count(self) -> int:
        return self.model.num_parameters(exclude_embeddings=True)

    @cached_property
    def _switches(self) -> list[Callable[[], AbstractContextManager[None]]]:
        if self.args.torch_compile or any(map(is_compiled, self.model.modules())):
            return []  # Each change would be compiled anew.
        switches = [FusedNorms(*self.models_to_fuse()).in_use]
        # Sharded ranks must all recompute alike, and the memory of other cards is not measured.
        is_spread = self.is_model_parallel or is_sharded(self.model)
        if self.args.is_checkpointing_open and not is_spread:
            switches.append(KeptActivations(self.model, self.args.device).for_one_pass)
        return switches


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` was applied to this very module."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
