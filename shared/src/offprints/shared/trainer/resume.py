"""Train with a progress bar, so that an interrupt loses nothing and a crash ten minutes."""

import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState

from ..errors import InputError
from ..progress import STOP_SIGNALS, note, tracker

CHECKPOINT_SECONDS = 600
DIVERGED = "Training diverged by step {step}: its numbers are not finite. Lower the learning rate."
_COMPLETE = "whole"  # The file that marks a checkpoint once all ranks have written theirs.


def train_from(
    trainer: Any, checkpoint: str | Path | None, description: str, *, saves_last_step: bool
) -> None:
    """Run a Transformers `Trainer`, and write a checkpoint every ten minutes.

    One is also written after the step during which Ctrl-C, SIGTERM or SIGHUP arrives, and
    `KeyboardInterrupt` is then raised. Without `saves_last_step`, the last step just ends the run.
    """
    if checkpoint:
        note(f"Resuming from {checkpoint}.")
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    with _interrupts() as interrupted, tracker(description) as track, redirect_stdout(sys.stderr):
        callback = _CheckpointCallback(trainer.accelerator, track, interrupted, saves_last_step)
        trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if callback.has_stopped:
        step = trainer.state.global_step
        raise KeyboardInterrupt(f"The same command goes on from step {step}, which is saved.")


def last_checkpoint(folder: str | Path | None) -> Path | None:
    """The newest that was written to its end."""
    return next(
        (path for path in reversed(checkpoints(folder)) if (path / _COMPLETE).exists()), None
    )


def checkpoints(folder: str | Path | None) -> list[Path]:
    """A trainer's checkpoints, oldest first."""
    found = Path(folder).glob("checkpoint-*") if folder else ()
    steps = {path: path.name.removeprefix("checkpoint-") for path in found}
    return sorted(
        (path for path in steps if steps[path].isdigit()), key=lambda path: int(steps[path])
    )


def remove_checkpoints(folder: str | Path | None) -> None:
    """Delete a trainer's checkpoints, and nothing else in its folder."""
    for path in checkpoints(folder):
        shutil.rmtree(path)


@contextmanager
def _interrupts() -> Generator[threading.Event]:
    """Hold the first interrupt back as an event. A second one stops the process at once."""
    event = threading.Event()

    def hold(*_: object) -> None:
        if event.is_set():
            raise KeyboardInterrupt
        event.set()
        note("Stopping after this step. Interrupt again to stop without saving it.")

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number
        for number in (STOP_SIGNALS if is_main else ())
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN  # Not under nohup.
    ]
    previous = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _CheckpointCallback(TrainerCallback):
    def __init__(
        self,
        accelerator: Any,
        track: Callable[[int, int], None],
        interrupted: threading.Event,
        saves_last_step: bool,
    ) -> None:
        self._accelerator, self._track, self._interrupted = accelerator, track, interrupted
        self._saves_last_step, self._saved_at = saves_last_step, time.monotonic()
        self.has_stopped = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now, is_last = time.monotonic(), control.should_training_stop
        if state.is_world_process_zero:
            self._track(state.global_step, state.max_steps)
        if is_last and not self._saves_last_step:
            return

        # The ranks' clocks and signals differ, and all must save together.
        votes = [self._interrupted.is_set(), now - self._saved_at > CHECKPOINT_SECONDS]
        tally = self._accelerator.reduce(
            torch.tensor(votes, dtype=torch.float32, device=args.device), "sum"
        )
        stop, save = (tally > 0).tolist()
        if stop or (save and not is_last):
            control.should_save = True
            control.should_training_stop |= stop
            self.has_stopped = stop

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._accelerator.wait_for_everyone()
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir():
            (folder / _COMPLETE).touch()
        self._saved_at = time.monotonic()


def train_resumably(trainer: Any, description: str) -> None:
    """Train from the last whole checkpoint in the trainer's folder, if there is one."""
    last = last_checkpoint(trainer.args.output_dir)
    state = TrainerState.load_from_json(str(last / "trainer_state.json")) if last else None
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if state and state.global_step >= state.max_steps and not is_sharded:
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
