"""What every command does the same way: its errors, exit codes, tables, JSON and progress bars.

Results go to stdout and all else to stderr. Exit codes: 0 done or passed, 1 a gate found something,
2 any error, 3 undecided, 130 interrupted.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from cyclopts import App, CycloptsError, Parameter

from .errors import InputError, first_line, missing_extra
from .results import to_json

if TYPE_CHECKING:
    from rich.progress import Progress


def make_app(name: str, summary: str) -> App:
    """The command `name` of the distribution `offprints-NAME`."""
    return App(
        name=name,
        help=summary,
        help_epilogue="Add --debug to any command for the traceback of an error.",
        version=lambda: version(f"offprints-{name}"),
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )


def run(app: App, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit with the code it returns. An error becomes one line."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer it builds.
    for stream in (sys.stdout, sys.stderr):
        # A pipe on Windows, or an ASCII locale, has an encoding in which χ and ε are errors.
        if isinstance(stream, TextIOWrapper) and not stream.encoding.lower().startswith("utf"):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    tokens = [token for token in arguments if token != "--debug"]
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger = logging.getLogger("offprints")
    logger.addHandler(handler)
    try:
        code = app(tokens, exit_on_error=False, print_error=False)
    except KeyboardInterrupt as interrupt:
        note(f"Interrupted. {interrupt}".strip())
        code = 130
    except Exception as error:
        if tokens != arguments:
            logger.exception("the command failed")
        note(f"error: {_describe(error)}")
        code = 2
    finally:
        logger.removeHandler(handler)
    sys.exit(code or 0)


def _describe(error: Exception) -> str:
    if isinstance(error, InputError | CycloptsError):
        return " ".join(str(error).split())
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {first_line(error)} (--debug shows the traceback)"


def note(message: str) -> None:
    """Tell the user something that is not the result."""
    sys.stderr.write(f"{message}\n")


def check_out(out: Path | None, *, apart_from: Path | None = None) -> None:
    """Refuse an `--out` that cannot be written, or lies in a folder of input, before any work."""
    if out is None:
        return
    if apart_from and apart_from.is_dir() and out.resolve().is_relative_to(apart_from.resolve()):
        raise InputError(
            f"--out {out} is inside the input's folder. Choose one outside {apart_from}."
        )
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"--out {out}: {nearest} is a file. Give a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--out {out}: {nearest} cannot be written to. Choose another folder.")


def can_plot(package: str) -> bool:
    """Whether a package's extra `plot` is installed. If not, say how to get it."""
    if advice := missing_extra("matplotlib", package=package, extra="plot"):
        note(f"There is no figure, as {advice}")
    return advice is None


def print_json(value: object) -> None:
    """Write the result of `--json`."""
    sys.stdout.write(f"{to_json(value)}\n")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, title: str = "", footer: str = ""
) -> None:
    """Write a table, between two paragraphs. Cells are plain text, never markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    width = None if sys.stdout.isatty() else 120
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for part in (title, header and table, footer):
        if part:
            console.print(part, soft_wrap=isinstance(part, str) and not console.is_terminal)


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
        task, reported_at = bar.add_task(description, visible=False), time.monotonic()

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
