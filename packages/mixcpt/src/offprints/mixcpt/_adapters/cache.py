"""The teacher's last hidden states on disk: exact, and far smaller than its logits.

An entry's name is a hash of its tokens, so shuffling, streaming, resuming and several
processes need no bookkeeping, and a changed text or teacher simply finds nothing.
"""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.torch_utils import tensor_digest

from .sub_batch import BOUNDARY_INPUTS

logger = logging.getLogger(__name__)

_FORMAT = {"format": "mixcpt/states", "version": "1"}
_SPARE_BYTES = 2**31  # What is left free on the disk.


class HiddenStateCache:
    """One teacher's last hidden states, with a file for each sequence.

    Args:
        folder: Where they are kept.
        by_sequence: Whether the sequences of a packed row cannot see one another, and so are
            entries of their own.
    """

    def __init__(self, folder: Path, *, by_sequence: bool) -> None:
        self._folder, self._by_sequence = folder, by_sequence
        self._is_full = False
        folder.mkdir(parents=True, exist_ok=True)

    def read(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor | None:
        """A flattened batch's states, valid at least at `positions`. None on any cache miss."""
        states = None
        for path, indices in self._entries(inputs, positions):
            try:
                stored = load(path.read_bytes())["states"]
            except (FileNotFoundError, SafetensorError):
                return None
            if states is None:
                states = stored.new_zeros(inputs["input_ids"].numel(), stored.shape[1])
            states[indices] = stored
        return states

    def write(self, inputs: Mapping[str, Any], positions: Tensor, states: Tensor) -> None:
        """Store the states of a flattened batch, while there is room."""
        if not self._is_full and shutil.disk_usage(self._folder).free < _SPARE_BYTES:
            self._is_full = True
            logger.warning("%s: the disk is nearly full, so no more is cached.", self._folder)
        if self._is_full:
            return
        states = states.cpu()
        for path, indices in self._entries(inputs, positions):
            with atomic_write(path) as draft:
                save_file({"states": states[indices]}, draft, _FORMAT)

    def _entries(
        self, inputs: Mapping[str, Any], positions: Tensor
    ) -> Iterator[tuple[Path, Tensor]]:
        """For each sequence with one of the `positions`: its file, and its indices in the batch."""
        if (
            others := set(inputs)
            - BOUNDARY_INPUTS
            - {"input_ids", "attention_mask", "position_ids"}
        ):
            raise InputError(f"`teacher_cache` does not know the input {min(others)!r}. Omit one.")
        ids = inputs["input_ids"].cpu()
        grid = torch.arange(ids.numel()).view_as(ids)
        real = inputs.get("attention_mask", torch.ones_like(ids)).cpu().bool()
        position_ids = inputs.get("position_ids", grid % ids.shape[1]).cpu().expand_as(ids)
        needed = torch.isin(grid, positions.cpu())

        starts = grid % ids.shape[1] == 0
        if self._by_sequence and "attention_mask" not in inputs:
            starts |= position_ids == 0
        for indices in grid.flatten().tensor_split(grid[starts][1:]):
            indices = indices[(real | needed).flatten()[indices]]
            if needed.flatten()[indices].any():
                content = torch.stack([ids, position_ids, real]).flatten(1)[:, indices]
                name = tensor_digest([content])[:32]
                yield self._folder / name[:2] / f"{name[2:]}.safetensors", indices


def separates_sequences(states_of: Callable[[dict], Tensor], device: torch.device) -> bool:
    """Whether the second sequence of a packed row stays as it is when the first one changes."""
    position_ids = torch.tensor([[0, 1, 2, 0, 1, 2]], device=device)
    rows = torch.tensor([[[3, 4, 5, 6, 7, 8]], [[9, 10, 11, 6, 7, 8]]], device=device)
    first, second = (
        states_of({"input_ids": row, "position_ids": position_ids})[3:] for row in rows
    )
    return torch.allclose(first, second, rtol=1e-5, atol=1e-5)
