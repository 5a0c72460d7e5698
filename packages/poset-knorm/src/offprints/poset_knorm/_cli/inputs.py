"""Another program's noise, from a file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.records import column_name, column_numbers, read_records

from .._method.poset import Poset


def read_noise(path: Path, poset: Poset) -> NDArray:
    """Shape `(size, n)`, from a table with a column for each element."""
    names = [column_name(str(element)) for element in poset.elements]
    records = read_records(path, required=names)
    noise = np.array([column_numbers(records, name) for name in names]).T
    for row, column in np.argwhere(~np.isfinite(noise)):
        raise InputError(f"{records[row].where}: {names[column]} is no finite number. Fill it in.")
    return noise
