"""Train with a progress bar, so that an interrupt loses nothing and a crash little."""

import json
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

from ..cli import note, tracker
from ..errors import InputError
from ._trainer import DIVERGED

CHECKPOINT_SECONDS = 600
_STATE = "trainer_state.json"


def train_resumably(trainer: Any, description: str) -> None:
    """Train from the last whole checkpoint in the trainer's folder, if there is one.

    A checkpoint is written every ten minutes, and after the step during which Ctrl-C or SIGTERM
    arrives. `KeyboardInterrupt` is then raised.
    """
    resume = trainer.args.resume_from_checkpoint
    if whole := [path for path in checkpoints(trainer.args.output_dir) if _is_whole(path)]:
        resume = str(whole[-1])
    if resume:
        note(f"Resuming from {resume}.")
    for printer in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(printer)
    state = TrainerState.load_from_json(f"{resume}/{_STATE}") if resume else None
    if state and state.global_step >= state.max_steps and whole and not trainer.is_fsdp_enabled:
        # Asked to resume a finished run, the trainer would take another step.
        trainer.state = state
        best = state.best_model_checkpoint if trainer.args.load_best_model_at_end else None
        trainer._load_from_checkpoint(best or str(resume))
        return

    with _interrupts() as interrupted, tracker(description) as track, redirect_stdout(sys.stderr):
        watcher = _Watcher(trainer.accelerator, track, interrupted)
        trainer.add_callback(watcher)
        trainer.train(resume_from_checkpoint=resume)
    step = trainer.state.global_step
    if watcher.has_stopped:
        raise KeyboardInterrupt(f"Step {step} is saved: the same command goes on from there.")
    if not all(
        weight.isfinite().all() for weight in trainer.model.parameters() if weight.requires_grad
    ):
        raise InputError(DIVERGED.format(step=step))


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


def _is_whole(checkpoint: Path) -> bool:
    try:  # The trainer writes this file last.
        return bool(json.loads((checkpoint / _STATE).read_bytes()))
    except (OSError, ValueError):
        return False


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
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Watcher(TrainerCallback):
    def __init__(
        self, accelerator: Any, track: Callable[[int, int], None], interrupted: threading.Event
    ) -> None:
        self._accelerator, self._track, self._interrupted = accelerator, track, interrupted
        self._saved_at = time.monotonic()
        self.has_stopped = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now, step, steps = time.monotonic(), state.global_step, state.max_steps
        if state.is_world_process_zero:
            self._track(step, steps)

        # The ranks' clocks and signals differ, and all must save together.
        votes = [self._interrupted.is_set(), now - self._saved_at > CHECKPOINT_SECONDS]
        tally = self._accelerator.reduce(
            torch.tensor(votes, dtype=torch.float32, device=args.device), "sum"
        )
        stop, save = (tally > 0).tolist()
        if stop or (save and step < steps):
            control.should_save = True
            control.should_training_stop |= stop
            self.has_stopped = stop

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_at = time.monotonic()
