"""The stored form of audits and monitors: NumPy's .npz, without pickles, with a JSON header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write

_FORMAT, _VERSION = "bsa-audit/state", 2

Stored = tuple[dict[str, Any], dict[str, NDArray]]  # Settings, and arrays.


def write_state(path: Path, tests: Mapping[str, Stored], notes: Any = None) -> None:
    """Save tests by name. If that fails, the earlier file at `path` stays whole."""
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "notes": notes,
        "tests": [[name, settings] for name, (settings, _) in tests.items()],
    }
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
    for index, (_, test_arrays) in enumerate(tests.values()):
        arrays |= {f"{index}:{key}": array for key, array in test_arrays.items()}
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read_state(path: Path) -> tuple[dict[str, Stored], Any]:
    """Each test by its name, and the notes."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop("header")))
            if header["format"] != _FORMAT:
                raise KeyError(_FORMAT)
            is_newer = header["version"] > _VERSION
        except Exception as error:  # Damage reaches zipfile's and NumPy's parsers in many forms.
            raise InputError(f"{path}: this is no {_FORMAT} file. Give another path.") from error
    if is_newer:
        raise InputError(f"{path}: this release reads version {_VERSION}. Upgrade the package.")
    tests: list[Stored] = [(settings, {}) for _, settings in header["tests"]]
    for key, array in arrays.items():
        index, _, name = key.partition(":")
        tests[int(index)][1][name] = array
    return dict(zip((name for name, _ in header["tests"]), tests, strict=True)), header["notes"]
