"""Examples from a table, or from NumPy's arrays."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.records import column_name

if TYPE_CHECKING:
    from offprints.shared.io.records.columns import Columns

logger = logging.getLogger(__name__)

Examples = tuple[NDArray, NDArray]
_NO_LABEL = "", "na", "n/a", "#n/a", "nan", "null"


def read_arrays(path: Path) -> Examples:
    """The arrays `x` and `y` of an `.npz` file, as they are. Nothing is unpickled."""
    with path.open("rb") as file:
        try:
            stored = np.load(file, allow_pickle=False)
            names, arrays = stored.files, [stored[name] for name in "xy" if name in stored.files]
        except Exception as error:  # Zip, zlib and NumPy's header parser each have their own.
            raise InputError(
                f"{path}: this is no readable .npz file ({first_line(error)}). Save it with "
                "numpy.savez(path, x=inputs, y=targets)."
            ) from error
    if len(arrays) < 2:
        raise InputError(f"{path}: it holds {names!r:.80}. Name the inputs x, and the targets y.")
    return arrays[0], arrays[1]


def read_table(
    path: Path, label: str, ignore: Sequence[str], *, regression: bool, in_order: bool
) -> Examples:
    """A table's standardised features, and its classes from 0 or its standardised target."""
    from offprints.shared.io.records.columns import read_columns  # Only tables need PyArrow.

    label, skipped = column_name(label), [column_name(name) for name in ignore]
    table = read_columns(path, required=[label])
    if absent := [name for name in skipped if name not in table.names]:
        raise InputError(f"--ignore {absent[0]}: {path} has no such column.")
    # A user's model may rely on the file's order. For the MLP, it must not change the result.
    ordered = table.names if in_order else sorted(table.names)
    if not (names := [name for name in ordered if name not in (label, *skipped)]):
        raise InputError(f"{path}: there is no column of features beside {label!r}.")
    advice = " If it is no feature, pass --ignore {}."
    inputs = np.column_stack([_standardised(table, name, advice.format(name)) for name in names])
    return inputs, _standardised(table, label, "") if regression else _classes(table, label)


def _standardised(table: "Columns", name: str, advice: str) -> NDArray[np.float32]:
    try:
        values = table.numbers(name)
    except InputError as error:
        raise InputError(str(error).replace(", or leave it empty", "") + advice) from None
    if (broken := ~np.isfinite(values)).any():
        where = table.where(int(broken.argmax()))
        raise InputError(f"{where}: {name} is empty or not finite. Give a number.{advice}")
    values /= np.abs(values).max() or 1  # Or the variance could overflow.
    return ((values - values.mean()) / (values.std() or 1)).astype(np.float32)


def _classes(table: "Columns", label: str) -> NDArray[np.int64]:
    """Number the classes from 0, shorter names first, so that 9 comes before 10."""
    indices, spellings = table.categories(label)
    indices, names = indices[:, 0], [_class_name(text) for text in spellings]

    def first_row(name: str) -> str:
        return table.where(int(np.argmax(indices == names.index(name))))

    counts = Counter[str]()
    for name, count in zip(names, np.bincount(indices).tolist(), strict=True):
        if name in _NO_LABEL:
            raise InputError(
                f"{first_row(name)}: {label} is empty. Give a class, or remove the row."
            )
        if re.fullmatch(r"-?\d*[.,]\d+(e[-+]?\d+)?", name):
            raise InputError(
                f"{first_row(name)}: {label} is {name}. Give a class, or --regression."
            )
        counts[name] += count
    if len(counts) > len(table) / 4:
        raise InputError(
            f"{table.where(0)}: {label} has {len(counts)} classes in {len(table)} rows. Give more "
            "rows, another --label or, for a quantity, --regression."
        )
    rarest, count = counts.most_common()[-1]
    if count == 1:  # A typing error, perhaps.
        logger.warning("%s: this is the only row of the class %.40r.", first_row(rarest), rarest)
    ordered = sorted(counts, key=lambda name: (len(name), name))
    numbers = {name: number for number, name in enumerate(ordered)}
    return np.array([numbers[name] for name in names])[indices]


def _class_name(text: str) -> str:
    """One spelling for each class: without case or outer spaces, and 3 for a spreadsheet's 3.0."""
    text = unicodedata.normalize("NFC", text).strip().casefold()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)
