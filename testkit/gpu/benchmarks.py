"""Find and run the packages' `benchmarks/gpu.py`, each of which has a generator `measure(size)`."""

import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = {path.parts[-3]: path for path in sorted(ROOT.glob("packages/*/benchmarks/gpu.py"))}


def load(name):
    """A package's `measure`. It may import its own `speed.py`, a name that all packages use."""
    with mock.patch.object(sys, "path", [str(SCRIPTS[name].parent), *sys.path]):
        measure = runpy.run_path(str(SCRIPTS[name]))["measure"]
    sys.modules.pop("speed", None)
    return measure


def warm_up(name):
    """Import what a benchmark needs, without touching the card."""
    load(name)


def run(name, size):
    """The rows that a benchmark yields. If it fails, the last one has the reason."""
    from offprints.shared import lm

    from .timing import release

    lm.silence_logs()
    rows = []
    try:
        for row in load(name)(size):
            print(f"{name}, {size}: {row}", file=sys.stderr, flush=True)
            rows.append(row)
    except Exception as error:
        traceback.print_exc()
        rows.append({"failure": f"{type(error).__name__}: {error}"})
    release()
    return rows
