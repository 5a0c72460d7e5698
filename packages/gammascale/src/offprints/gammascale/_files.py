"""Examples from a table, or from NumPy's arrays."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.records import Record, column_name, column_numbers, read_records

logger = logging.getLogger(__name__)

Examples = tuple[NDArray, NDArray]
_NO_LABEL = "", "na", "n/a", "#n/a", "nan", "null"


def read_arrays(path: Path) -> Examples:
    """The arrays `x` and `y` of an `.npz` file, as they are. Nothing is unpickled."""
    with path.open("rb") as file:
        try:
            stored = np.load(file, allow_pickle=False)
            names, arrays = stored.files, [stored[own] for own in "xy" if own in stored.files]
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
    """Standardised features, and classes from 0 or a standardised target."""
    label, skipped = column_name(label), [column_name(name) for name in ignore]
    rows = read_records(path, required=[label])
    present = list(dict.fromkeys(name for row in rows for name in row.fields))
    if absent := [name for name in skipped if name not in present]:
        raise InputError(f"--ignore {absent[0]}: {path} has no such column.")
    # A user's model may rely on the file's order. For ours, that must not change the result.
    names = [own for own in (present if in_order else sorted(present)) if own not in skipped]
    if not (names := [name for name in names if name != label]):
        raise InputError(f"{path}: there is no column of features beside {label!r}.")
    advice = " If it is no feature, pass --ignore {}."
    inputs = np.column_stack([_standardised(rows, name, advice.format(name)) for name in names])
    return inputs, _standardised(rows, label, "") if regression else _classes(rows, label)


def _standardised(rows: Sequence[Record], name: str, advice: str) -> NDArray[np.float32]:
    try:
        values = np.array(column_numbers(rows, name))
    except InputError as error:
        raise InputError(str(error).replace(", or leave it empty", "") + advice) from None
    if (broken := ~np.isfinite(values)).any():
        where = rows[int(broken.argmax())].where
        raise InputError(f"{where}: {name} is empty or not finite. Give a number.{advice}")
    values /= np.abs(values).max() or 1  # Or the variance could overflow.
    return ((values - values.mean()) / (values.std() or 1)).astype(np.float32)


def _classes(rows: Sequence[Record], label: str) -> NDArray[np.int64]:
    texts = [_text(row.fields.get(label)) for row in rows]
    for row, text in zip(rows, texts, strict=True):
        if text in _NO_LABEL:
            raise InputError(f"{row.where}: {label} is empty. Give a class, or remove the row.")
        if re.fullmatch(r"-?\d*[.,]\d+(e[-+]?\d+)?", text):
            raise InputError(f"{row.where}: {label} is {text}. Give a class, or --regression.")
    counts = Counter(texts)
    if len(counts) > len(rows) / 4:
        raise InputError(
            f"{rows[0].where}: {label} has {len(counts)} classes in {len(rows)} rows. Give more "
            "rows, another --label or, for a quantity, --regression."
        )
    if (rarest := counts.most_common()[-1])[1] == 1:  # A typing error or a total, perhaps.
        where = rows[texts.index(rarest[0])].where
        logger.warning("%s: this is the only row of the class %.40r.", where, rarest[0])
    numbers = {text: n for n, text in enumerate(sorted(counts, key=lambda own: (len(own), own)))}
    return np.array([numbers[text] for text in texts])


def _text(value: object) -> str:
    """Spreadsheets write the same class as 3 in one row and as 3.0 in another."""
    text = unicodedata.normalize("NFC", "" if value is None else str(value)).strip().casefold()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)
