"""An array that grows at its end."""

import numpy as np
from numpy.typing import NDArray


class Rows:
    """Rows of floats, added in amortised constant time."""

    def __init__(self, *shape: int) -> None:
        self._room = np.empty((512, *shape))
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def array(self) -> NDArray:
        return self._room[: self._count]

    def extend(self, count: int) -> NDArray:
        """Add rows, and return them to be filled."""
        start, end = self._count, self._count + count
        if end > len(self._room):
            room = np.empty((max(end, 2 * len(self._room)), *self._room.shape[1:]))
            room[:start] = self.array
            self._room = room
        self._count = end
        return self._room[start:end]
