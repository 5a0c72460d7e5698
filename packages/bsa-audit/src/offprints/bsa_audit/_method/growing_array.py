"""An array that grows at its end."""

import numpy as np
from numpy.typing import NDArray


class GrowingArray:
    """Rows of floats, added in amortised constant time."""

    def __init__(self, *shape: int) -> None:
        self._buffer = np.empty((512, *shape))
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def array(self) -> NDArray:
        return self._buffer[: self._count]

    def extend(self, count: int) -> NDArray:
        """Add rows, and return them to be filled."""
        start, end = self._count, self._count + count
        if end > len(self._buffer):
            buffer = np.empty((max(end, 2 * len(self._buffer)), *self._buffer.shape[1:]))
            buffer[:start] = self.array
            self._buffer = buffer
        self._count = end
        return self._buffer[start:end]
