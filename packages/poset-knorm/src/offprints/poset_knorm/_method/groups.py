"""The groups of a release. They are declared in public, and never taken from the records."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.validate import check_limit

from .._adapters.cells import as_word, is_missing
from .._adapters.columns import coded
from .limits import MOST_GROUPS


class Groups:
    """A column, and the values of it that get a release each."""

    def __init__(self, column: Hashable, values: Any) -> None:
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            given = "not declared" if values is None else f"{values!r:.40}"
            raise InputError(
                f"The groups of {column!r} are {given}. List them as `groups`, in the poset "
                "file or in Mechanism. They must be public: never take them from the records."
            )
        self.column = column
        self.values = tuple(values.tolist() if isinstance(values, np.ndarray) else values)
        check_limit("The number of groups", len(self.values), MOST_GROUPS)
        self._number_of = {as_word(value): number for number, value in enumerate(self.values)}
        if not self.values or None in self._number_of or len(self._number_of) < len(self.values):
            raise InputError(
                f"The groups of {column!r} are {self.values!r:.60}. List texts, numbers or dates "
                "that differ in more than case and spacing."
            )

    def __len__(self) -> int:
        return len(self.values)

    def numbers(self, cells: Any) -> NDArray:
        """Each cell's group, or -1 if it names none. An empty name is the group of the gaps."""
        found, gaps = coded(cells), self._number_of.get("", -1)
        numbers = [
            self._number_of.get(as_word(value), gaps if is_missing(value) else -1)
            for value in found.values
        ]
        return np.array(numbers, dtype=np.intp)[found.codes]
