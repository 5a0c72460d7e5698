"""Train with a progress bar, so that an interrupt loses nothing and a crash ten minutes."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

from offprints.shared.cli import note, tracker

_SECONDS = 600
_WHOLE = "whole"  # The file that is put into a checkpoint once the rest is there.


def train_resumably(trainer: Any) -> None:
    """Go on from the last whole checkpoint. After Ctrl-C or SIGTERM, save one and raise."""
    whole = [path.parent for path in Path(trainer.args.output_dir).glob(f"checkpoint-*/{_WHOLE}")]
    last = max(whole, key=lambda path: int(path.name.split("-")[1]), default=None)
    if last:
        note(f"Resuming from {last}.")
    with ExitStack() as stack:
        saver = _Saver(trainer.accelerator, stack.enter_context(tracker("Steps")))
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, saver.interrupt))
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(saver)
        trainer.train(resume_from_checkpoint=last and str(last))
    if saver.has_stopped:
        raise KeyboardInterrupt(f"The same command goes on from step {trainer.state.global_step}.")


class _Saver(TrainerCallback):
    def __init__(self, accelerator: Any, track: Callable[[int, int], None]) -> None:
        self._accelerator, self._track = accelerator, track
        self._due, self._is_interrupted, self.has_stopped = (
            time.monotonic() + _SECONDS,
            False,
            False,
        )

    def interrupt(self, *_: object) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True
        note("This step will be finished and saved. Interrupt again to stop at once.")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._track(state.global_step, state.max_steps)
        if control.should_training_stop:  # The run is over, and the model itself will be saved.
            return
        wishes = torch.tensor([self._is_interrupted, time.monotonic() > self._due]).long()
        stops, saves = self._accelerator.reduce(wishes.to(args.device), "sum").tolist()
        control.should_save = bool(stops or saves)
        control.should_training_stop = self.has_stopped = bool(stops)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._accelerator.wait_for_everyone()
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", _WHOLE).touch()
        self._due = time.monotonic() + _SECONDS
