"""Run a command: errors become one line, and its return value the exit code.

Results go to stdout and all else to stderr. Exit codes: 0 done or passed, 1 a gate found something,
2 any error, 3 undecided, 130 interrupted.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from io import TextIOWrapper
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from ..errors import InputError, RejectedError, UndecidedError, first_line
from ..progress import STOP_SIGNALS, note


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
    logger, handler = logging.getLogger("offprints"), _WarningHandler()
    logger.addHandler(handler)
    try:
        with _signals_as_interrupts():
            code = app(tokens, exit_on_error=False, print_error=False)
            sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        note(f"Interrupted. {interrupt}".strip())
        code = 130
    except UndecidedError as error:
        note(f"Undecided: {_describe(error)}")
        code = 3
    except (Exception, SystemExit) as error:
        if tokens != arguments:
            logger.exception("the command failed")
        note(f"error: {_describe(error)}")
        code = 2
    finally:
        logger.removeHandler(handler)
        _abandon_broken_streams()
    sys.exit(code or 0)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {self.format(record)}")


@contextmanager
def _signals_as_interrupts() -> Generator[None]:
    """End on SIGTERM or a hang-up as on Ctrl-C, so that work is saved. `nohup` is respected."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in STOP_SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _abandon_broken_streams() -> None:
    """Python would flush them again at its exit, fail, and replace the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _describe(error: BaseException) -> str:
    # Rich, which prints the help, answers a closed output with an exit.
    if isinstance(error.__context__ if isinstance(error, SystemExit) else error, BrokenPipeError):
        return "standard output was closed before all was printed."
    if isinstance(error, SystemExit):
        return (
            f"your code called sys.exit({error.code!r:.40}) before there was a result. Put a "
            'script\'s own work under `if __name__ == "__main__":`.'
        )
    if isinstance(error, InputError | CycloptsError | RejectedError):
        return " ".join(str(error).split())
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {first_line(error)} (--debug shows the traceback)"
