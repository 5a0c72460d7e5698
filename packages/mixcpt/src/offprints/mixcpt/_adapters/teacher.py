"""The teacher: the model as it was before training. It shares the student's frozen weights."""

import copy
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from trl.models.utils import prepare_fsdp

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format
from offprints.shared.lm import model_key, weights_digest
from offprints.shared.lm.model_info import unwrap_model
from offprints.shared.trainer.weights import drop_stale_forward

from .._math.chunked import LazyLogits
from .cache import HiddenStateCache, separates_sequences
from .head import LMHead
from .sub_batch import is_packed, needed_rows, needed_sequences

_RECORD, _RECORD_FILE = Format("mixcpt/teacher", 1), "teacher.json"


class Teacher:
    """Gives a frozen model's logits for the student's batches.

    Args:
        model: The teacher, or None for the student as it is now.
        student: The model that is trained.
        accelerator: The trainer's.
        cache: A folder for the teacher's last hidden states.
    """

    def __init__(
        self, model: Any, student: nn.Module, accelerator: Accelerator, cache: str | None
    ) -> None:
        self._accelerator, self._cache_folder = accelerator, cache
        teacher = snapshot(student) if model is None else model
        self.fingerprint = weights_digest(teacher)  # What checkpoints hold.
        self._key = cache and model_key(unwrap_model(teacher))  # Before FSDP shards the weights.
        student_ids = set(map(id, student.parameters()))
        self._shared = [weight for weight in teacher.parameters() if id(weight) in student_ids]
        self._check_frozen()
        if accelerator.is_fsdp2:
            self._shared = []  # Each model gets shards of its own.
            prepare_fsdp(teacher, accelerator)
        elif model is not None:
            teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
        self.model = teacher.eval()

    @torch.no_grad()
    def logits(self, inputs: Mapping[str, Any], positions: Tensor) -> LazyLogits | None:
        """The logits at `positions`, which index the flattened batch. None if there are none."""
        self._check_frozen()
        if not (len(positions) or self._accelerator.is_fsdp2):  # Sharded ranks all take part.
            return None
        if is_packed(inputs):
            inputs, positions = needed_sequences(inputs, positions, self._separates_sequences)
        else:
            inputs, positions = needed_rows(inputs, positions)
        if self._cache is None:
            return self._head.logits(self._head.states(self.model, inputs, positions))
        states = self._cache.read(inputs, positions)
        if self._must_run(states is None) or states is None:
            states = self._all_states(inputs)
            self._cache.write(inputs, positions, states)
        return self._head.logits(states[positions.to(states.device)])

    def save_fingerprint(self, checkpoint: Path) -> None:
        """Note in a checkpoint which teacher it was trained with."""
        _RECORD.write(checkpoint / _RECORD_FILE, self.fingerprint)

    def check_fingerprint(self, checkpoint: Path) -> None:
        """Refuse to go on from a checkpoint that had another teacher."""
        record = checkpoint / _RECORD_FILE
        if record.exists() and _RECORD.read(record) != self.fingerprint:
            raise InputError(
                f"{checkpoint} was trained with another teacher. Give the trainer the model that "
                f"the run started from, as `model` or `teacher_model`; or delete {record} to "
                "change teachers."
            )

    @cached_property
    def _head(self) -> LMHead:
        return LMHead.of(self.model, self._accelerator.device)

    @cached_property
    def _cache(self) -> HiddenStateCache | None:
        if self._cache_folder is None:
            return None
        if self._head.linear is None:
            raise InputError(
                "`teacher_cache` stores what enters the teacher's head, and that of a compiled "
                "model, or one that is no plain linear layer, cannot be applied apart. Omit it."
            )
        device = self._accelerator.device
        precision = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        attention = unwrap_model(self.model).config._attn_implementation
        name = content_key(self._key, attention, str(precision))
        folder = Path(self._cache_folder) / name
        return HiddenStateCache(folder, by_sequence=self._separates_sequences)

    @cached_property
    def _separates_sequences(self) -> bool:
        return separates_sequences(self._all_states, self._accelerator.device)

    def _all_states(self, inputs: Mapping[str, Any]) -> Tensor:
        """The last hidden states at every position of the flattened batch."""
        return self._head.states(self.model, inputs, torch.arange(inputs["input_ids"].numel()))

    def _must_run(self, is_missing: bool) -> bool:
        """Whether to run the teacher. Under FSDP all ranks must, if any has a cache miss."""
        if not self._accelerator.is_fsdp2:
            return is_missing
        vote = torch.tensor(float(is_missing), device=self._accelerator.device)
        return bool(self._accelerator.reduce(vote, "sum"))

    def _check_frozen(self) -> None:
        if any(weight.requires_grad for weight in self._shared):
            raise InputError(
                "The teacher shares weights that are trained, so it would follow the student. Set "
                "`requires_grad` before the trainer is built, and pass no `teacher_model` or one "
                "that was loaded separately."
            )


def snapshot(model: nn.Module) -> Any:
    """A frozen copy of the model. Only trainable weights are copied; the others are shared.

    That is right for any adapter, new or trained, and for base weights that train beside it.
    """
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    scales = (getattr(weight, "quant_state", None) for weight in frozen.values())
    teacher: Any = copy.deepcopy(model, frozen | {id(part): part for part in scales if part})
    drop_stale_forward(teacher)
    if _is_new_lora(teacher):
        teacher = teacher.unload()
    return teacher.requires_grad_(False).eval()


def _is_new_lora(model: Any) -> bool:
    """Whether the adapters add exactly nothing, so that the teacher can do without them."""
    trained = {name: part for name, part in model.named_parameters() if part.requires_grad}
    is_lora = all(".lora_A." in name or ".lora_B." in name for name in trained)
    if not (is_lora and hasattr(model, "unload") and len(model.peft_config) == 1):
        return False
    weights = (part for name, part in model.named_parameters() if ".lora_B." in name)
    return not any(weight.any() for weight in weights)
