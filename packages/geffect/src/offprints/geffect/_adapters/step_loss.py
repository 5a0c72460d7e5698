"""A training step's loss: the objective on rows to forget, and the regularizer on rows to keep."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offprints.shared.devices import free_memory
from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.tensors import TensorFormat
from offprints.shared.torch_utils import tensor_digest

from .._method.bound_loss import BoundLoss, Reference, refusal_of
from .._method.encoding import Encoder, Example
from .._method.offload import copy_of
from .._method.rows import Row
from .._method.teacher_forcing import BatchOutput, run_batch, trainable
from .config import UnlearningConfig

FILE = "unlearning.safetensors"
_FORMAT = TensorFormat("geffect/reference", 2, "Resume from another checkpoint.")
_MOST_COPIES = 7  # A gradient, Adam's two moments, the original, and the callback's three.


@dataclass(frozen=True)
class Batch:
    """Examples to forget, each paired with one to keep if there is a regularizer."""

    forget: list[Example]
    retain: list[Example]


class StepLoss:
    """Draws each step's batches and computes their loss.

    Build it before any training, as it takes `model` for the reference unless `original` is given.
    """

    def __init__(
        self,
        model: Any,
        original: Any,
        encoder: Encoder,
        forget: Sequence[Row],
        retain: Sequence[Row],
        args: UnlearningConfig,
    ) -> None:
        self.encoder, self.forget, self.retain, self._args = encoder, forget, retain, args
        self.offload = _is_short_of_memory(model) if args.offload is None else args.offload
        self.sets = [encoder.encode_rows(rows) for rows in (forget, retain)]
        changing = set(trainable(model).values())
        if original is not None and not changing.isdisjoint(original.parameters()):
            original = None  # It is the model itself, and would change along with it.
        # Checkpoints may lack the frozen weights, so they store a hash of them. Those of 0.1 have
        # only "frozen", which covers a few values of each.
        frozen = [w for w in model.parameters() if w not in changing and not w.is_meta]
        sample = content_key([weight.flatten()[:8].tolist() for weight in frozen])
        self._frozen_keys = {"frozen": sample, "all_frozen": tensor_digest(frozen)}
        reference = self._reference = Reference.beside(model, original)
        self.objective = BoundLoss.of(args.objective, model, reference, args.seed)
        self.regularizer = args.regularizer and BoundLoss.of(args.regularizer, model, reference, 0)
        self._runs_original = bool(args.regularizer and args.regularizer.needs_model)

        if args.objective.needs_logps:
            reference.logps(self.sets[0], args.per_device_train_batch_size)
        if not self._runs_original:
            reference.model = None
        elif original is None:  # Frozen weights are shared, so under LoRA this costs little.
            reference.weights = copy_of(trainable(model), offload=self.offload)
            reference.is_offloaded = self.offload

    def batch(self, indices: Sequence[int], step: int) -> Batch:
        """The examples at `indices`. Random draws depend only on the seed, the step and the row."""
        seed, objective = (self._args.seed, step), self._args.objective
        forget = [
            refusal_of(self.forget[index], objective, self.encoder, seed)
            if objective.name == "po"
            else self.sets[0][index]
            for index in indices
        ]
        draws = (random.Random(repr((seed, index))) for index in indices if self.regularizer)
        return Batch(forget, [rng.choice(self.sets[1]) for rng in draws])

    def counts(self, batch: Batch) -> list[int]:
        """What a batch adds to the two losses' normalisers."""
        kept = self.regularizer.count(batch.retain) if self.regularizer else 0
        return [self.objective.count(batch.forget), kept]

    def loss(self, model: Any, batch: Batch, counts: Sequence[float]) -> Tensor:
        """A batch's share of a step's loss. DDP wants one forward pass for each backward one."""
        layers = self.objective.layers + (self.regularizer.layers if self.regularizer else [])
        batch_output, cut = (
            run_batch(model, batch.forget + batch.retain, layers=layers),
            len(batch.forget),
        )
        total = _trainable_sum(self.objective, batch_output.part(slice(cut))) / counts[0]
        if self.regularizer:
            kept = _trainable_sum(self.regularizer, batch_output.part(slice(cut, None))) / counts[1]
            total = total + self._args.regularizer_weight * kept.to(total.device)
        if self._args.world_size > 1:  # DDP waits for the gradients of the layers above RMU's too.
            total = total + 0 * batch_output.logps.sum()
        return total

    def save(self, folder: Path) -> None:
        """Store what cannot be worked out from the unlearned weights."""
        tensors = {"witness": self._reference_sample()}
        if self.objective.direction is not None:
            tensors["direction"] = self.objective.direction
        if self._args.objective.needs_logps:
            tensors["logps"] = torch.cat(self._reference.logps(self.sets[0], 1))
        _FORMAT.write(folder / FILE, tensors, key=self._key, **self._frozen_keys)

    def restore(self, folder: Path) -> None:
        """Load what `save` stored. A checkpoint of other rows, losses or weights is refused."""
        tensors, about = _FORMAT.read(folder / FILE)
        if about["key"] != self._key:
            raise InputError(
                f"{folder} is from a run with other rows, tokens or losses. Give the same ones, or "
                "start again."
            )
        is_alike = torch.allclose(
            tensors["witness"], self._reference_sample(), atol=0.05, rtol=0.02
        )
        if not is_alike or any(about.get(k, key) != key for k, key in self._frozen_keys.items()):
            raise InputError(
                f"{folder} is from a run with another original model. To resume, give the model "
                "that the run started from, as `model` or as `reference`."
            )
        self.objective = replace(self.objective, direction=tensors.get("direction"))
        if "logps" in tensors:
            parts = tensors["logps"].split([len(example.answer) for example in self.sets[0]])
            self._reference.cache.update(zip(self.sets[0], parts, strict=True))

    def _reference_sample(self) -> Tensor:
        """A few of the reference's log-probabilities, to recognise the same model on resuming."""
        if not self._runs_original:
            return torch.zeros(1)
        return torch.cat(self._reference.logps(self.sets[0][:4], 4)).float()

    @property
    def _key(self) -> str:
        args = self._args
        return content_key(self.sets, args.objective, args.regularizer, args.regularizer_weight)


def _is_short_of_memory(model: Any) -> bool:
    """Whether all that a run may copy would leave a GPU too little for its activations."""
    if model.device.type != "cuda":  # Other devices share the host's memory.
        return False
    size = sum(weight.nbytes for weight in trainable(model).values())
    return _MOST_COPIES * size > 2 / 3 * free_memory(model.device)


def _trainable_sum(loss: BoundLoss, batch_output: BatchOutput) -> Tensor:
    if not (total := loss.terms(batch_output).sum()).requires_grad:
        name = loss.objective.name.upper()
        raise InputError(f"No trainable weight is below {name}'s `layer`. Choose a higher one.")
    return total
