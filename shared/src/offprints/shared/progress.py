"""Notes and progress bars. They go to stderr, so that stdout holds only the result."""

import re
import signal
import sys
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Those that ask a process to stop: Ctrl-C, `kill`, and a closed terminal. Windows has no SIGHUP.
STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
# Control characters other than tab and line feed, and overrides of the direction of writing.
_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(value: object) -> str:
    """Show the characters that would steer a terminal as escapes, such as \\x1b."""
    return _TERMINAL_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def note(message: str) -> None:
    """Tell the user something that is not the result."""
    with suppress(OSError):  # After a hang-up there is no one to tell, and the run must go on.
        sys.stderr.write(f"{escape_controls(message)}\n")


def progress_bar() -> "Progress":
    """Bars on stderr, which vanish when done and are not drawn into a file."""
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )


@contextmanager
def tracker(description: str) -> Generator[Callable[[int, int], None]]:
    """Give a function of (done, total) that moves a bar or, in a log, writes a line a minute."""
    with progress_bar() as bar:
        task, reported_at = (
            bar.add_task(escape_controls(description), visible=False),
            time.monotonic(),
        )

        def update(done: int, total: int) -> None:
            nonlocal reported_at
            bar.update(task, completed=done, total=total, visible=True)
            if bar.disable and time.monotonic() - reported_at > 60:
                reported_at = time.monotonic()
                note(f"{description}: {done} of {total}")

        yield update


@contextmanager
def stages(*, resumes: bool = False) -> Generator[Callable[[str, int, int], None]]:
    """Give a function of (stage, done, total) that shows one bar after another.

    With `resumes`, an interruption says that finished work is kept.
    """
    with ExitStack() as stack:
        bars: dict[str, Callable[[int, int], None]] = {}

        def update(stage: str, done: int, total: int) -> None:
            if stage not in bars:
                stack.close()
                bars.clear()
                bars[stage] = stack.enter_context(tracker(stage))
            bars[stage](done, total)

        try:
            yield update
        except KeyboardInterrupt:
            if not resumes:
                raise
            raise KeyboardInterrupt("Finished work is saved: the same command goes on.") from None
