"""Checks on what an audit is given."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError, require_extra
from offprints.shared.validate import check_choice

Bettor = Literal["mixture", "network"]
Direction = Literal["down", "up", "both"]


def paired(baseline: Any, audited: Any, dimensions: int | None = None) -> NDArray:
    """The scores as float64 of shape `(n, 2, dimensions)`, or an error that names the row."""
    first, second = as_table(baseline, "baseline"), as_table(audited, "audited")
    check_partners(first, second)
    if not len(first):
        return np.empty((0, 2, dimensions or 1))
    widths = {first.shape[1], second.shape[1], dimensions or first.shape[1]}
    if len(widths) > 1:
        raise InputError(
            f"Some scores have {min(widths)} dimensions and some {max(widths)}. Keep to one number."
        )
    pairs = np.empty((len(first), 2, first.shape[1]))
    pairs[:, 0], pairs[:, 1] = first, second
    if not (pairs.min() >= 0 and pairs.max() <= 1):
        row, side, column = np.argwhere(~((pairs >= 0) & (pairs <= 1)))[0]
        raise InputError(
            f"row {row}: the {('baseline', 'audited')[side]} score is {pairs[row, side, column]}. "
            "Give scores from 0 to 1, and do not drop a pair for what it scored."
        )
    return pairs


def check_partners(first: NDArray, second: NDArray) -> None:
    """Refuse scores that cannot be pairs."""
    if len(first) != len(second):
        raise InputError(
            f"There are {len(first)} baseline scores and {len(second)} audited ones, so row "
            f"{min(len(first), len(second))} has no partner. Give two scores for each prompt."
        )


def as_table(scores: Any, side: str) -> NDArray:
    """One model's scores as float64 of shape `(n, dimensions)`."""
    if hasattr(scores, "detach"):  # A tensor, on any device.
        scores = scores.detach().cpu().double()
    if isinstance(scores, np.ma.MaskedArray):
        scores = scores.astype(float).filled(math.nan)
    try:
        table = np.asarray(scores, dtype=float)
    except (TypeError, ValueError):
        raise InputError(
            f"{_bad_row_prefix(scores)}the {side} scores are not all numbers, or not all of one "
            "length. Give an array of shape (n,) or (n, dimensions)."
        ) from None
    if table.ndim > 2 or (table.ndim == 2 and not table.shape[1]):
        raise InputError(f"The {side} scores have the shape {table.shape}. Give (n,) or (n, d).")
    return table if table.ndim == 2 else table.reshape(-1, 1)


def _bad_row_prefix(scores: Any) -> str:
    """A message's prefix for the first row that is no number or has another shape, if any."""
    shapes = set()
    for row, score in enumerate(
        np.asarray(scores, dtype=object).tolist() if _is_sized(scores) else ()
    ):
        try:
            shapes.add(np.asarray(score, dtype=float).shape)
        except (TypeError, ValueError):
            return f"row {row}: "
        if len(shapes) > 1:
            return f"row {row}: "
    return ""


def _is_sized(scores: Any) -> bool:
    return isinstance(scores, list | tuple) or bool(getattr(scores, "ndim", 0))


def check_bettor(bettor: str) -> None:
    """Refuse an unknown bettor, or the network without torch."""
    check_choice("bettor", bettor, Bettor)
    if bettor == "network":
        require_extra("torch", package="bsa-audit", extra="network")
