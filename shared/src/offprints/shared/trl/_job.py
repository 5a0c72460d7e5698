"""Train a TRL trainer from where its folder left it."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerState

from ..cli import note
from ..errors import InputError
from ..resuming import last_checkpoint, train_from
from ._trainer import DIVERGED


def train_resumably(trainer: Any, description: str) -> None:
    """Train from the last whole checkpoint in the trainer's folder, if there is one."""
    last = last_checkpoint(trainer.args.output_dir)
    state = TrainerState.load_from_json(str(last / "trainer_state.json")) if last else None
    if state and state.global_step >= state.max_steps and not trainer.is_fsdp_enabled:
        # Asked to resume a finished run, the trainer would take another step.
        note(f"Resuming from {last}.")
        for printer in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(printer)
        trainer.state = state
        best = state.best_model_checkpoint if trainer.args.load_best_model_at_end else None
        trainer._load_from_checkpoint(best or str(last))
        return

    start = last or trainer.args.resume_from_checkpoint
    train_from(trainer, start, description, saves_last_step=True)
    trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
    if not all(weight.isfinite().all() for weight in trained):
        raise InputError(DIVERGED.format(step=trainer.state.global_step))
