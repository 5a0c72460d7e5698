"""What all runs of one seed share: the initial model, its outputs, and the batches."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import seeded, tensor_digest

from .._adapters.mlp_stack import MLPStack, as_mlp_layers
from .._adapters.precision import device_for, least_precise_dtype, targets_on
from .._adapters.roles import confirming_readout, find_readout, find_roles, init_like_paper
from .._adapters.stack import ModelStack
from .._adapters.wrapper import check_module, select_logits
from .._math.losses import IGNORED, as_columns, as_rows, loss_and_gradient, token_columns
from .._math.widths import layer_rates
from .batches import Batch, Batches, Data, is_per_token, refuse_unshifted
from .config import Recipe

logger = logging.getLogger(__name__)

Model = nn.Module | Callable[[], nn.Module]
Step = tuple[Tensor, Tensor, Tensor]
_CACHED_BYTES = 2**28  # If all batches together are larger, they are drawn again for each stack.
# The memory of one stack, by engine. An MLP's is quickest if it fits a CPU core's cache, while vmap
# needs larger stacks to amortise its overhead.
_STACK_BYTES = {"by hand": 2**22, "vmap": 2**26, "loop": 1, "accelerator": 2**30}


def initial_model(model: Model, recipe: Recipe, seed: int) -> nn.Module:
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
        init_like_paper(module, find_roles(module, recipe.readout, recipe.fan_in), seed)
    return module


def working_dtype(module: nn.Module) -> torch.dtype:
    """The weights' dtype, but at least float32: half precision would lose small updates."""
    return torch.promote_types(least_precise_dtype(module), torch.float32)


@dataclass(frozen=True)
class InitialOutputs:
    """The untrained model's outputs f(x; θ₀), which are computed once for all cells.

    Attributes:
        outputs: Those for each step's batch, shape `(outputs, batch)`. Of a language model, only
            the first step's.
        targets: Each step's targets, in the same shape.
        held_out: Those for the held-out examples, by evaluation step.
        buffers: The model's running statistics, by evaluation step.
        worst_loss: The highest batch loss that an output of 0 has.
        key: A hash for the cache, which changes with anything that would change a run.
    """

    outputs: list[Tensor]
    targets: list[Tensor]
    held_out: dict[int, Tensor]
    buffers: dict[int, dict[str, Tensor]]
    worst_loss: float
    key: str


class Problem:
    """The model, data and recipe of one seed, in one dtype.

    Attributes:
        eval_steps: The steps after which runs are evaluated.
        inputs: The held-out inputs.
        per_token: Whether each token has a class, and counts as an example.
        labels: The held-out targets as the user gave them, or those of the predicted tokens.
        targets: The same as columns, shape `(outputs, examples)`.
        rates: Each parameter's learning rate for η = 1.
        engine: How cells are stacked: "by hand" for a plain MLP, else "vmap" or "loop".
        stack_size: How many cells are trained at once.
    """

    def __init__(
        self,
        start: nn.Module,
        data: Data,
        recipe: Recipe,
        seed: int,
        dtype: torch.dtype,
        eval_steps: Sequence[int],
    ) -> None:
        self.recipe, self.seed, self.dtype, self.eval_steps = recipe, seed, dtype, eval_steps
        self.device = device_for(dtype, next(start.parameters()).device)
        self.module = copy.deepcopy(start).to(self.device).to(dtype)
        self._source = Batches(data, recipe, seed)
        self.passes, self._cached_batches = self._source.passes, None
        self.inputs, self.labels = self._to_device(self._source.held_out)
        self.rates = dict.fromkeys(dict(start.named_parameters()), 1.0)
        if not recipe.single_rate:
            roles = find_roles(start, recipe.readout, recipe.fan_in)
            self.rates = layer_rates(roles, recipe.optimizer, recipe.init)
        self.per_token = is_per_token(self.labels)
        self._first_batch = next(self._device_batches())[0]
        self._num_outputs, activations = self._dry_run()
        if self.per_token:
            refuse_unshifted(self.inputs, self.labels)
            self._is_predicted = self.labels.flatten() != IGNORED
            self.labels = self.labels.flatten()[self._is_predicted]
            if not len(self.labels):
                raise InputError("All held-out targets are -100, so there is nothing to learn.")
            activations += 4 * len(self._is_predicted) * self._num_outputs  # The held-out loss.
        self.targets = self._columns(self.labels)
        self._layers = None if self.per_token else as_mlp_layers(self.module, self.inputs)
        self.engine = "by hand" if self._layers else "vmap" if self._supports_vmap() else "loop"
        trained = sum(weight.numel() for weight in start.parameters() if weight.requires_grad)
        copies = {"sgd": 1, "sign": 2, "adam": 4}[recipe.optimizer]
        self.cell_bytes = (copies * trained + activations) * dtype.itemsize
        # Outputs and targets, each listed and stacked, and three temporaries of their loss.
        kept_steps = 0 if self.per_token else recipe.steps
        self.initial_bytes = 7 * kept_steps * recipe.batch_size * self._num_outputs * dtype.itemsize
        stack_bytes = _STACK_BYTES[self.engine if self.device.type == "cpu" else "accelerator"]
        self.stack_size = 1 if self.engine == "loop" else max(1, stack_bytes // self.cell_bytes)

    def stack(self, cells: int) -> ModelStack:
        """This many copies of the initial model."""
        if self._layers:
            return MLPStack(self.module, cells, self._layers)
        return ModelStack(
            self.module, cells, looped=self.engine == "loop", per_token=self.per_token
        )

    def batches(self) -> Iterable[Tensor]:
        """The training inputs of each step."""
        return self._cached_batches or (inputs for inputs, _ in self._device_batches())

    def mask_seed(self, step: int) -> int:
        """The seed of a step's dropout masks."""
        return (self.seed * 1_000_003 + step) % 2**63

    def held_out(self, stack: ModelStack) -> Tensor:
        """Each cell's outputs on the held-out examples, before centring."""
        pieces = self.inputs.split(4 * self.recipe.batch_size)
        outputs = torch.cat([stack.forward(piece, None) for piece in pieces], -1)
        return outputs[..., self._is_predicted] if self.per_token else outputs

    def seconds_per_cell(self) -> float:
        """Estimate the time of one whole run, by timing a few steps of a stack."""
        cells = min(self.stack_size, 16)
        stack, times = self.stack(cells), []
        for _ in range(3):
            began = time.perf_counter()
            stack.sgd_step(torch.zeros_like(stack.forward(self._first_batch, 0)), self.rates)
            next(iter(stack.weights.values())).flatten()[0].item()  # Wait for an accelerator.
            times.append(time.perf_counter() - began)
        return min(times) * self.recipe.steps / cells

    def steps(self) -> Iterator[Step]:
        """Each step's inputs, the untrained model's outputs for them, and their targets."""
        if self.per_token:
            return self._twin_steps(self.stack(1))
        return zip(self.batches(), self.initial.outputs, self.initial.targets, strict=True)

    @cached_property
    def initial(self) -> InitialOutputs:
        """The untrained model's outputs at every step, computed on first use."""
        stack = self.stack(1)
        outputs, targets, held_out, buffers, kept = [], [], {}, {}, []
        fits = self._first_batch.nbytes * self.recipe.steps <= _CACHED_BYTES
        # A language model's logits are too many to keep, so its twin runs again for each stack.
        steps = self._twin_steps(stack)
        if self.per_token and not stack.buffers:
            steps = islice(steps, 1)
        for step, (inputs, output, target) in enumerate(steps, 1):
            if not self.per_token or step == 1:
                outputs.append(output)
                targets.append(target)
            if fits and not self.per_token:
                kept.append(inputs)
            if step in self.eval_steps:
                held_out[step] = self.held_out(stack)[0]
                buffers[step] = {name: buffer[0].clone() for name, buffer in stack.buffers.items()}
        held_out = held_out or dict.fromkeys(self.eval_steps, self.held_out(stack)[0])
        self._cached_batches = kept
        all_outputs, all_targets = torch.stack(outputs), torch.stack(targets)
        if not all_outputs.isfinite().all():
            raise InputError("The untrained model's output is not finite. Check its inputs' scale.")
        # The key covers outputs as well as weights, so that it changes with the model's code.
        key_parts = chain(
            [repr((self.module, self.rates))],
            chain.from_iterable(self._device_batches()) if self.per_token else self.batches(),
            [repr((list(stack.weights), self.seed, self.device.type))],
            [all_outputs, all_targets, self.inputs, self.targets, *held_out.values()],
            [*self._perturbed_pass(), *self.module.parameters()],
        )
        key = tensor_digest(key_parts)
        at_zero, _ = loss_and_gradient(torch.zeros_like(all_targets), all_targets, self.recipe.loss)
        worst = math.log(self._num_outputs) if self.per_token else float(at_zero.max())
        return InitialOutputs(outputs, targets, held_out, buffers, worst, key)

    def _twin_steps(self, twin: ModelStack) -> Iterator[Step]:
        for step, (inputs, labels) in enumerate(self._device_batches(), 1):
            yield inputs, twin.forward(inputs, self.mask_seed(step))[0], self._columns(labels)

    def _columns(self, labels: Tensor) -> Tensor:
        if self.per_token:
            return token_columns(labels, self._num_outputs, self.dtype)
        return as_columns(labels, self._num_outputs, self.dtype, self.recipe.loss)

    def _perturbed_pass(self) -> list[Tensor]:
        """The outputs at perturbed weights, since a readout of zeros would hide earlier layers.

        Unless the model is a plain MLP, the gradients follow: a `detach` changes only those.
        """
        stack = self.stack(1)
        for weight in stack.weights.values():
            weight += torch.arange(weight.numel()).sin().view(weight.shape).to(weight) / 20
        outputs = stack.forward(self._first_batch, 0)
        return [outputs] if self._layers else [outputs, *stack.gradients(outputs).values()]

    def _device_batches(self) -> Iterator[Batch]:
        return map(self._to_device, self._source)

    def _to_device(self, batch: Batch) -> Batch:
        inputs, targets = batch
        dtype = self.dtype if inputs.is_floating_point() else inputs.dtype
        return inputs.to(self.device, dtype), targets_on(targets, self.device)

    def _dry_run(self) -> tuple[int, int]:
        """Run one batch. Return the outputs per example, and the number of activations."""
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
                output = select_logits(module(self._first_batch.clone()))
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            advice = "Make the model and the data agree."
            if self.per_token and isinstance(error, IndexError):
                advice = "Keep token ids within its vocabulary, and rows within its context length."
            raise InputError(
                f"The model fails on inputs of shape {tuple(self._first_batch.shape)} and type "
                f"{self._first_batch.dtype} ({first_line(error)}). {advice}"
            ) from error
        if output.dtype != torch.promote_types(output.dtype, self.dtype):
            raise InputError(
                f"The model returns {output.dtype} from weights in {self.dtype}, and that rounding "
                "would be divided by γ. Let it return its weights' type."
            )
        if self.per_token:
            self._check_token_output(output)
        rows = as_rows(output, len(self._first_batch), per_token=self.per_token)
        return rows.shape[1], sum(sizes)

    def _check_token_output(self, output: Tensor) -> None:
        if output.shape[1:-1] != self.labels.shape[1:]:
            raise InputError(
                f"An example's classes have shape {tuple(self.labels.shape[1:])}, and its logits "
                f"{tuple(output.shape[1:])}. Give one class an example, or one for each token with "
                "logits of shape (batch, tokens, classes)."
            )
        if self.recipe.loss != "cross-entropy":
            raise InputError('A class for each token needs `loss="cross-entropy"` (--loss).')

    def _supports_vmap(self) -> bool:
        """Whether `vmap` can run the model's forward and backward passes."""
        stack = ModelStack(self.module, 1, per_token=self.per_token)
        try:
            stack.gradients(stack.forward(self._first_batch, 0))
            stack.forward(self._first_batch, None)
        except RuntimeError as error:
            logger.info("vmap cannot run the model (%s).", first_line(error))
            return False
        return True
