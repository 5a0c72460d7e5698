"""Run a solver in a child process, which can be killed at the time limit."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from .._math.forest import Array

_LONGEST = 1e6  # Seconds. Timers overflow on much more.


def solutions(name: str, arguments: tuple, deadline: float) -> Generator[Array]:
    """The pairs that solve `Encoding(*arguments)`, each with another combination of leaves.

    It ends when there are no more, and raises `TimeoutError` at the deadline. Close it when done.
    """
    if (seconds := min(deadline - time.monotonic(), _LONGEST)) <= 0:
        raise TimeoutError
    command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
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
