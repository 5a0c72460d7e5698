"""Split and shuffle the user's data, so that all runs of one seed see the same batches."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from offprints.shared.devices import free_memory
from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import seeded

from .._math.losses import IGNORED
from .config import Recipe

Batch = tuple[Tensor, Tensor]
Data = tuple[Any, Any] | Dataset | Callable[[int, torch.Generator], tuple[Any, Any]]
MAX_HELD_OUT = 2000
_HELD_OUT_TOKENS = 4096  # Each has a logit for the whole vocabulary.
# Token ids are often stored in these types, which an embedding does not take.
_COMPACT_TOKENS = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32)


class Batches:
    """A held-out split, and training batches that are the same in every iteration.

    Attributes:
        held_out: Inputs and targets, without noise.
        passes: How often a run sees each training example, or 0 if all are drawn afresh.
    """

    def __init__(self, data: Data, recipe: Recipe, seed: int) -> None:
        self._recipe, self._draw = recipe, data if callable(data) else None
        # The seed is hashed, so that the data and the weights get different random numbers.
        data_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        generator = torch.Generator().manual_seed(data_seed)
        if self._draw:
            if recipe.held_out != Recipe.held_out:
                raise InputError("`held_out` has no effect on endless data. Leave it out.")
            self.held_out, self.passes = self._draw_batch(MAX_HELD_OUT, generator), 0.0
            count = _most_held_out(self.held_out[1])
            self.held_out = self.held_out[0][:count], self.held_out[1][:count]
        else:
            self._inputs, self._targets = as_examples(data)
            order = torch.randperm(len(self._inputs), generator=generator)
            count = min(_most_held_out(self._targets), round(recipe.held_out * len(order)))
            if count < 2 or len(order) - count < recipe.batch_size:
                raise InputError(
                    f"{len(order)} examples are too few to hold out {recipe.held_out:g} of them "
                    f"and fill a batch of {recipe.batch_size}. Give more, or a smaller batch."
                )
            self.held_out = self._inputs[order[:count]], self._targets[order[:count]]
            self._rows = order[count:]
            self.passes = recipe.steps * recipe.batch_size / len(self._rows)
        if recipe.noise and not self.held_out[0].is_floating_point():
            raise InputError("`noise` cannot be added to integer inputs. Leave it out.")
        self._state = generator.get_state()

    def __iter__(self) -> Iterator[Batch]:
        generator, size = torch.Generator().set_state(self._state), self._recipe.batch_size
        epoch_rows = torch.empty(0, dtype=torch.long)
        for _ in range(self._recipe.steps):
            if self._draw:
                inputs, targets = self._draw_batch(size, generator)
            else:
                if len(epoch_rows) < size:
                    epoch_rows = self._rows[torch.randperm(len(self._rows), generator=generator)]
                rows, epoch_rows = epoch_rows[:size], epoch_rows[size:]
                inputs, targets = self._inputs[rows], self._targets[rows]
            if self._recipe.noise:
                noise = torch.randn(inputs.shape, generator=generator).to(inputs)
                inputs = inputs + self._recipe.noise * noise
            yield inputs, targets

    def _draw_batch(self, size: int, generator: torch.Generator) -> Batch:
        assert self._draw
        before = generator.get_state()
        inputs, targets = as_examples(self._draw(size, generator))
        if torch.equal(before, generator.get_state()):
            raise InputError(
                "The data function did not use its generator, so runs would not see the same "
                "batches. Draw from it, as in torch.randn(size, 8, generator=generator)."
            )
        if len(inputs) != size:
            raise InputError(f"The data function was asked for {size} examples, not {len(inputs)}.")
        return inputs, targets


def is_per_token(targets: Tensor) -> bool:
    """Whether an example has several classes, as a language model's has one for each token."""
    return not targets.is_floating_point() and targets[0].numel() > 1


def refuse_unshifted(tokens: Tensor, targets: Tensor) -> None:
    """Refuse targets that repeat the tokens, as Hugging Face's `labels` do."""
    predicted = targets != IGNORED
    if tokens.shape == targets.shape and predicted.any() and (tokens == targets)[predicted].all():
        raise InputError(
            "Each target is its own input token, so runs would only learn to copy. Shift them "
            "yourself: `(tokens[:, :-1], labels[:, 1:])`."
        )


def _most_held_out(targets: Tensor) -> int:
    tokens = targets[0].numel() if is_per_token(targets) else 1
    return min(MAX_HELD_OUT, max(2, _HELD_OUT_TOKENS // tokens))


def as_examples(data: Any) -> Batch:
    """Convert to (inputs, targets): finite tensors of one length. Integer targets are classes."""
    if isinstance(data, Dataset) and isinstance(data, Sized):
        data = data.tensors if isinstance(data, TensorDataset) else _collate(data)
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise InputError(
            f"The data is a {type(data).__name__}. Give a pair (inputs, targets), or a Dataset of "
            "such pairs that has a length."
        )
    inputs, targets = _as_tensor(data[0], "inputs"), _as_tensor(data[1], "targets")
    if len(inputs) != len(targets):
        raise InputError(f"There are {len(inputs)} inputs and {len(targets)} targets. Pair them.")
    is_text = inputs.ndim == 2 and inputs.shape == targets.shape and is_per_token(targets)
    if is_text and inputs.dtype in _COMPACT_TOKENS:
        inputs = inputs.long()
    return inputs, targets if targets.is_floating_point() else targets.long()


def load_examples(data: Data) -> Data:
    """Convert examples to tensors once for all seeds. A function that draws batches is kept."""
    return data if callable(data) else as_examples(data)


def _collate(dataset: Any) -> Any:
    """Stack a Dataset's examples into tensors. Any random transform is applied once."""
    try:
        with seeded(0):
            needed = 2 * len(dataset) * sum(part.nbytes for part in default_collate([dataset[0]]))
            if needed <= free_memory(torch.device("cpu")):
                return default_collate([dataset[index] for index in range(len(dataset))])
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The Dataset's items cannot be stacked ({first_line(error):.100}). Each must be a "
            "pair (input, target) of arrays or numbers, of the same shapes in all."
        ) from error
    raise InputError(
        f"Loading the Dataset takes {needed / 2**30:,.0f} GiB. Give a Subset of it, or a function "
        "of (size, generator) that draws a batch."
    )


def _as_tensor(values: Any, name: str) -> Tensor:
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.tensor(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} are no array of numbers ({first_line(error)}).") from error
    if tensor.ndim == 0 or tensor.numel() == 0 or tensor.is_complex():
        raise InputError(
            f"The {name} are {tensor.dtype} of shape {tuple(tensor.shape)}. Give real numbers, "
            "with a row for each example."
        )
    if tensor.is_floating_point() and not (finite := tensor.isfinite()).all():
        row = int(finite.logical_not().nonzero()[0, 0])
        raise InputError(f"Row {row} of the {name} is not finite. Remove it, or fill it in.")
    return tensor
