"""What all runs of one seed share: the start, the batches, and the frozen twin's outputs."""

import copy
import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import seeded

from ._batches import Batch, Batches, Data
from ._losses import as_columns, as_rows, loss_and_slope
from ._options import Recipe
from ._perceptrons import Perceptrons, as_perceptron
from ._precision import narrowest
from ._stack import Stack
from ._widths import confirming_readout, find_readout, find_roles, layer_rates, redraw
from ._wrapper import check_module, select_logits

logger = logging.getLogger(__name__)

Model = nn.Module | Callable[[], nn.Module]
_KEPT_BYTES = 2**28  # Larger batches are drawn again for each stack.
# An MLP's stack is quickest if it stays in a core's cache; vmap has more overhead to share out.
_STACK_BYTES = {"by hand": 2**22, "vmap": 2**26, "loop": 1, "accelerator": 2**30}


def start_of(model: Model, recipe: Recipe, seed: int) -> nn.Module:
    """A copy of the user's module, or of what their factory builds, with this seed's weights."""
    if not isinstance(model, nn.Module) and callable(model):
        with seeded(seed):
            model = model()
    check_module(model)
    assert isinstance(model, nn.Module)
    try:
        module = copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied ({first_line(error):.100}). For weight norm, use "
            "torch.nn.utils.parametrizations."
        ) from error
    if not module.training:  # Otherwise, a layer in evaluation mode was frozen on purpose.
        module.train()
    if recipe.readout is not None:
        find_readout(module, recipe.readout)
    if recipe.init == "paper":
        redraw(module, find_roles(module, recipe.readout, recipe.fan_in), seed)
    return module


def working_dtype(module: nn.Module) -> torch.dtype:
    """Small rates would be lost in half precision, and move the lower edge."""
    return torch.promote_types(narrowest(module), torch.float32)


@dataclass(frozen=True)
class Twin:
    """The start's outputs, which are computed once for all cells.

    Attributes:
        outputs: On each step's batch, shape `(outputs, batch)`.
        targets: Each step's, in the same shape.
        held_out: Its held-out outputs after the marked steps.
        buffers: Its running statistics then.
        worst_loss: The highest batch loss of a network that stays at 0.
        key: Changes with anything that would change a run.
    """

    outputs: list[Tensor]
    targets: list[Tensor]
    held_out: dict[int, Tensor]
    buffers: dict[int, dict[str, Tensor]]
    worst_loss: float
    key: str


class Problem:
    """One seed's training in one precision. Runs are measured after the steps in `marks`."""

    def __init__(
        self,
        start: nn.Module,
        data: Data,
        recipe: Recipe,
        seed: int,
        dtype: torch.dtype,
        marks: Sequence[int],
    ) -> None:
        self.module, self.recipe, self.seed = copy.deepcopy(start).to(dtype), recipe, seed
        self.dtype, self.device, self.marks = dtype, next(start.parameters()).device, marks
        self._source = Batches(data, recipe, seed)
        self.passes, self._kept = self._source.passes, None
        self.inputs, self.labels = self._placed(self._source.held_out)
        self.rates = dict.fromkeys(dict(start.named_parameters()), 1.0)
        if not recipe.single_rate:
            roles = find_roles(start, recipe.readout, recipe.fan_in)
            self.rates = layer_rates(roles, recipe.optimizer, recipe.init)
        self._sample = next(self._drawn())[0]
        self._outputs, activations = self._try_once()
        self.targets = as_columns(self.labels, self._outputs, dtype, recipe.loss)
        self._layers = as_perceptron(self.module, self.inputs)
        self.engine = "by hand" if self._layers else "vmap" if self._maps() else "loop"
        trained = sum(weight.numel() for weight in start.parameters() if weight.requires_grad)
        copies = {"sgd": 1, "sign": 2, "adam": 4}[recipe.optimizer]
        self.cell_bytes = (copies * trained + activations) * dtype.itemsize
        # Outputs and targets, each listed and stacked, and three temporaries of their loss.
        self.twin_bytes = 7 * recipe.steps * recipe.batch_size * self._outputs * dtype.itemsize
        room = _STACK_BYTES[self.engine if self.device.type == "cpu" else "accelerator"]
        self.stack_size = 1 if self.engine == "loop" else max(1, room // self.cell_bytes)

    def stack(self, cells: int) -> Stack:
        """So many cells, all at the start."""
        if self._layers:
            return Perceptrons(self.module, cells, self._layers)
        return Stack(self.module, cells, looped=self.engine == "loop")

    def batches(self) -> Iterable[Tensor]:
        """Each step's inputs."""
        return self._kept or (inputs for inputs, _ in self._drawn())

    def mask_seed(self, step: int) -> int:
        """The seed of a step's dropout masks."""
        return (self.seed * 1_000_003 + step) % 2**63

    def held_out(self, stack: Stack) -> Tensor:
        """Each cell's outputs on the held-out examples, before centring."""
        pieces = self.inputs.split(4 * self.recipe.batch_size)
        return torch.cat([stack.forward(piece, None) for piece in pieces], -1)

    def seconds_per_cell(self) -> float:
        """A rough figure for one whole run, from a few steps of a stack."""
        cells = min(self.stack_size, 16)
        stack, times = self.stack(cells), []
        for _ in range(3):
            began = time.perf_counter()
            stack.descend(torch.zeros_like(stack.forward(self._sample, 0)), self.rates)
            next(iter(stack.weights.values())).flatten()[0].item()  # Wait for an accelerator.
            times.append(time.perf_counter() - began)
        return min(times) * self.recipe.steps / cells

    @cached_property
    def twin(self) -> Twin:
        """Its key covers the outputs, so that it changes with the code of the model too."""
        stack, digest = self.stack(1), hashlib.sha256(repr((self.module, self.rates)).encode())
        outputs, targets, held_out, buffers, kept = [], [], {}, {}, []
        fits = self._sample.nbytes * self.recipe.steps <= _KEPT_BYTES
        for step, (inputs, labels) in enumerate(self._drawn(), 1):
            outputs.append(stack.forward(inputs, self.mask_seed(step))[0])
            targets.append(as_columns(labels, self._outputs, self.dtype, self.recipe.loss))
            digest.update(_bytes(inputs))
            kept += [inputs] * fits
            if step in self.marks:
                held_out[step] = self.held_out(stack)[0]
                buffers[step] = {name: own[0].clone() for name, own in stack.buffers.items()}
        self._kept, all_outputs, all_targets = kept, torch.stack(outputs), torch.stack(targets)
        if not all_outputs.isfinite().all():
            raise InputError("The untrained model's output is not finite. Check its inputs' scale.")
        digest.update(repr((list(stack.weights), self.seed, self.device.type)).encode())
        seen = all_outputs, all_targets, self.inputs, self.targets, *held_out.values()
        for tensor in (*seen, self._moved_outputs(), *self.module.parameters()):
            digest.update(_bytes(tensor))
        at_zero, _ = loss_and_slope(torch.zeros_like(all_targets), all_targets, self.recipe.loss)
        return Twin(outputs, targets, held_out, buffers, float(at_zero.max()), digest.hexdigest())

    def _moved_outputs(self) -> Tensor:
        """Away from the start, where a readout of zeros would hide all that comes before it."""
        stack = self.stack(1)
        for weight in stack.weights.values():
            weight += torch.arange(weight.numel()).sin().view(weight.shape).to(weight) / 20
        return stack.forward(self._sample, 0)

    def _drawn(self) -> Iterator[Batch]:
        return map(self._placed, self._source)

    def _placed(self, batch: Batch) -> Batch:
        inputs, targets = batch
        dtype = self.dtype if inputs.is_floating_point() else inputs.dtype
        return inputs.to(self.device, dtype), targets.to(self.device)

    def _try_once(self) -> tuple[int, int]:
        """The number of outputs, and of the values that one pass computes."""
        module, sizes = copy.deepcopy(self.module), []
        for part in module.modules():
            if next(part.children(), None) is None:
                part.register_forward_hook(
                    lambda _, __, out: sizes.append(out.numel() if torch.is_tensor(out) else 0)
                )
        has_roles = self.recipe.init == "paper" or not self.recipe.single_rate
        is_guessed = has_roles and self.recipe.readout is None
        confirming = confirming_readout(module) if is_guessed else nullcontext()
        try:
            with torch.no_grad(), seeded(0, self.device), confirming:
                output = select_logits(module(self._sample.clone()))
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(
                f"The model fails on inputs of shape {tuple(self._sample.shape)} and type "
                f"{self._sample.dtype} ({first_line(error)}). Make the model and the data agree."
            ) from error
        if output.dtype != torch.promote_types(output.dtype, self.dtype):
            raise InputError(
                f"The model returns {output.dtype} from weights in {self.dtype}, and that rounding "
                "would be divided by γ. Let it return its weights' type."
            )
        return as_rows(output, len(self._sample)).shape[1], sum(sizes)

    def _maps(self) -> bool:
        stack = Stack(self.module, 1)
        try:
            stack.gradients(stack.forward(self._sample, 0))
            stack.forward(self._sample, None)
        except RuntimeError as error:
            logger.info("vmap cannot run the model (%s).", first_line(error))
            return False
        return True


def _bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
