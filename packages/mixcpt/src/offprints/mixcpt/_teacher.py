"""The teacher: the model as it was before training, for as little memory as will do."""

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
from offprints.shared.io.formats import Format
from offprints.shared.lm import weights_digest
from offprints.shared.lm.model_info import unwrap_model
from offprints.shared.trainer.weights import drop_stale_forward

from ._cache import StateCache, cache_name, separates_sequences
from ._chunks import Logits
from ._head import Head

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
        self.fingerprint = weights_digest(teacher)
        own = set(map(id, student.parameters()))
        self._shared = [weight for weight in teacher.parameters() if id(weight) in own]
        self._check_frozen()
        if accelerator.is_fsdp2:
            self._shared = []  # Each model gets shards of its own.
            prepare_fsdp(teacher, accelerator)
        elif model is not None:
            teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
        self.model = teacher.eval()

    @torch.no_grad()
    def logits(self, inputs: Mapping[str, Any], slots: Tensor) -> Logits:
        """The logits at `slots`, which index the flattened batch."""
        self._check_frozen()
        states = self._cache.read(inputs, slots) if self._cache else None
        if self._is_needed(states is None) or states is None:
            states = self._head.states(self.model, inputs)
            if self._cache:
                self._cache.write(inputs, slots, states)
        return self._head.logits(states[slots.to(states.device)])

    def sign(self, checkpoint: Path) -> None:
        """Note in a checkpoint which teacher it was trained with."""
        _RECORD.write(checkpoint / _RECORD_FILE, self.fingerprint)

    def check(self, checkpoint: Path) -> None:
        """Refuse to go on from a checkpoint that had another teacher."""
        record = checkpoint / _RECORD_FILE
        if record.exists() and _RECORD.read(record) != self.fingerprint:
            raise InputError(
                f"{checkpoint} was trained with another teacher. Give the trainer the model that "
                f"the run started from, as `model` or `teacher_model`; or delete {record} to "
                "change teachers."
            )

    @cached_property
    def _head(self) -> Head:
        return Head.of(self.model, self._accelerator.device)

    @cached_property
    def _cache(self) -> StateCache | None:
        if self._cache_folder is None:
            return None
        if self._head.linear is None:
            raise InputError(
                "`teacher_cache` stores what enters the teacher's head, and that of a compiled "
                "model, or one that is no plain linear layer, cannot be applied apart. Omit it."
            )
        device = self._accelerator.device
        name = cache_name(self.fingerprint, unwrap_model(self.model).config, device)
        apart = separates_sequences(lambda inputs: self._head.states(self.model, inputs), device)
        return StateCache(Path(self._cache_folder) / name, by_sequence=apart)

    def _is_needed(self, here: bool) -> bool:
        """Whether to run the model. Shards are gathered by all ranks together, or by none."""
        if not self._accelerator.is_fsdp2:
            return here
        vote = torch.tensor(float(here), device=self._accelerator.device)
        return bool(self._accelerator.reduce(vote, "sum"))

    def _check_frozen(self) -> None:
        if any(weight.requires_grad for weight in self._shared):
            raise InputError(
                "The teacher shares weights that are trained, so it would follow the student. Set "
                "`requires_grad` before the trainer is built, and pass no `teacher_model` or one "
                "that was loaded separately."
            )


def snapshot(model: nn.Module) -> Any:
    """The model as it is now: a copy of what will be trained, around the same frozen weights.

    That is right for any adapter, new or trained, and for base weights that train beside it.
    """
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    scales = (getattr(weight, "quant_state", None) for weight in frozen.values())
    twin: Any = copy.deepcopy(model, frozen | {id(part): part for part in scales if part})
    drop_stale_forward(twin)
    if _is_new_lora(twin):
        twin = twin.unload()
    return twin.requires_grad_(False).eval()


def _is_new_lora(model: Any) -> bool:
    """Whether the adapters add exactly nothing, so that the teacher can do without them."""
    trained = {name: part for name, part in model.named_parameters() if part.requires_grad}
    is_lora = all(".lora_A." in name or ".lora_B." in name for name in trained)
    if not (is_lora and hasattr(model, "unload") and len(model.peft_config) == 1):
        return False
    weights = (part for name, part in model.named_parameters() if ".lora_B." in name)
    return not any(weight.any() for weight in weights)
