"""Run a command: errors become one line, and its return value the exit code.

Results go to stdout and all else to stderr. Exit codes: 0 done or passed, 1 a gate found something,
2 any error, 3 undecided, 130 interrupted.
"""

import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from io import TextIOWrapper
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from ..errors import InputError, first_line
from ..progress import note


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
