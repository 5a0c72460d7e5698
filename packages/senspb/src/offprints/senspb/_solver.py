"""The choice of solver, and running it under a hard time limit."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from offprints.shared.errors import InputError, missing_extra
from offprints.shared.exports import public

from ._encoding import Form
from ._forest import Array

_LONGEST = 1e6  # Seconds. Timers overflow on much more.


@public
@dataclass(frozen=True)
class Solver:
    """How a question is decided.

    Attributes:
        name: "cadical" comes with python-sat, and "cp-sat" with the extra of that name.
        encoding: The "strengthened" one, or the "paper"'s.
        precision: α, by which the leaves are multiplied before they are rounded. The paper's, as
            we read it, is ten times the number of trees, at which solutions often miss the gap.
        shortcuts: Whether the local search and the bounds come first.
    """

    name: Literal["cadical", "cp-sat"] = "cadical"
    encoding: Literal["strengthened", "paper"] = "strengthened"
    precision: int = 2**20
    shortcuts: bool = True

    def __post_init__(self) -> None:
        if self.name not in ("cadical", "cp-sat"):
            raise InputError(f"The solver is {self.name!r}. Use cadical or cp-sat.")
        if self.encoding not in ("strengthened", "paper"):
            raise InputError(f"The encoding is {self.encoding!r}. Use strengthened or paper.")
        if not 1 <= self.precision <= 2**30:
            raise InputError(f"`precision` is {self.precision}. Give a number from 1 to 2**30.")
        advice = self.name == "cp-sat" and missing_extra(
            "ortools", package="senspb", extra="cp-sat"
        )
        if advice:
            raise InputError(advice)

    @property
    def _form(self) -> Form:
        if self.encoding == "paper":
            return "paper"
        return "losses" if self.name == "cadical" else "leaves"


def solutions(name: str, arguments: tuple, deadline: float) -> Generator[Array]:
    """The pairs that meet an `Encoding` of these arguments, each with other leaves.

    It ends when there are no more, and raises `TimeoutError` at the deadline. Close it when done.
    """
    if (seconds := min(deadline - time.monotonic(), _LONGEST)) <= 0:
        raise TimeoutError
    command = [sys.executable, "-P", "-m", f"{__package__}._worker"]
    paths = os.pathsep.join(path for path in sys.path if path)
    settings = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.TemporaryFile() as log:
        child: Any = subprocess.Popen(command, stderr=log, env=settings, **pipes)
        timer = threading.Timer(seconds, child.kill)
        timer.start()
        try:
            pickle.dump((name, seconds, arguments), child.stdin)
            child.stdin.flush()
            while (pair := pickle.load(child.stdout)) is not None:
                yield pair
                child.stdin.write(b"?")
                child.stdin.flush()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            if time.monotonic() >= deadline - 0.05:
                raise TimeoutError from None
            code = child.wait()
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(
                f"the solver ended with {code}: {last or 'out of memory?'}"
            ) from error
        finally:
            timer.cancel()
            child.kill()
            child.wait()
            child.stdout.close()
            with suppress(OSError):
                child.stdin.close()
