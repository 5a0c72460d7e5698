"""The base class of `Audit` and `Monitor`."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

from .._math.ranks import TIE
from .formats import Stored, read_state, write_state
from .growing_array import GrowingArray
from .left_out import LeftOut
from .result import Alarm, Verdict
from .validate import Direction, paired


class SequentialTest(ABC):
    """Keeps the pairs, the log evidence after each, and when that first reached a threshold."""

    _is_mid_update = False
    _fewest_pairs = 1  # With fewer, only luck could make it reject.

    def __init__(self, settings: dict[str, Any], dimensions: int | None, threshold: float) -> None:
        self._settings, self._dimensions, self._threshold = settings, dimensions, threshold
        self._pairs, self._history = GrowingArray(2, 1), GrowingArray()
        self._highest = -math.inf
        self._rejected_at: int | None = None
        self._largest_shift: Self | None = None  # A twin that gets only pairs of 0 and 1.
        self._scores_vary = False
        self._answers: set[str] = set()  # Up to two different ones, from a live audit.
        self._left_out = LeftOut()

    def update(self, baseline_scores: Any, audited_scores: Any) -> Self:
        """Take more pairs. If one is refused, none is taken.

        Args:
            baseline_scores: Shape `(n,)` or `(n, dimensions)`, from 0 to 1.
            audited_scores: The other model's, on the same prompts.
        """
        self._add_pairs(self._validated_pairs(baseline_scores, audited_scores))
        return self

    @property
    def epsilon(self) -> float:
        """The shift that is tolerated."""
        return self._settings["epsilon"]

    @property
    def direction(self) -> Direction:
        """The way in which the scores must move for it to reject."""
        return self._settings["direction"]

    @property
    def pairs(self) -> int:
        """The number of pairs so far."""
        return len(self._pairs)

    @property
    def left_out(self) -> int:
        """The number of a live audit's pairs that were not scored, as a reply was no answer."""
        return self._left_out.pairs

    @property
    def rejected(self) -> bool:
        """Whether the evidence has ever reached its threshold, even if it has fallen since."""
        return self._rejected_at is not None

    @property
    def rejected_at(self) -> int | None:
        """The number of pairs at which it first rejected, or None."""
        return self._rejected_at

    @property
    def undecided(self) -> str | None:
        """Why it could not have rejected on these pairs, or None. Only then is no alarm a pass."""
        if self.rejected:
            return None
        if doubt := self._left_out.doubt(self.pairs):
            return doubt
        if not self._could_reject():
            return (
                f"{self.pairs:,} pairs are too few to reject on these terms, even if every score "
                "had gone from one end to the other. Give more pairs, or a smaller ε."
            )
        if len(self._answers) == 1:
            return (
                f"both models answered every prompt with {min(self._answers)!r:.40}. Check the "
                "models and the prompts."
            )
        if not self._scores_vary:
            return (
                "all scores of both models are the same, so nothing shows that the scorer can tell "
                "answers apart. Check it, or add prompts on which the behaviour shows."
            )
        return None

    @property
    def history(self) -> NDArray:
        """The logarithm of the evidence after each pair."""
        return self._history.array.copy()

    @abstractmethod
    def verdict(self) -> Verdict | Alarm: ...

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store all that is needed to go on, the scores included."""
        write_state(Path(path), {"": self._to_stored()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Go on from where `save` was called."""
        tests, _ = read_state(Path(path))
        if len(tests) != 1:
            raise InputError(f"{path}: this holds {len(tests)} behaviours. Use Panel.load.")
        return cls._from_stored(*tests.values(), path)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"<{type(self).__name__}({settings}): {self.pairs} pairs, rejected={self.rejected}>"

    @abstractmethod
    def _evidence(self, pairs: NDArray, state: dict[str, NDArray] | None) -> NDArray:
        """Given all pairs so far, return the log evidence after each new one.

        When a saved test is loaded, `state` holds what `_state` returned.
        """

    def _state(self) -> dict[str, NDArray]:
        """The arrays to save beside the pairs."""
        return {}

    def _could_reject(self) -> bool:
        """Whether this many pairs of the largest possible shift would have been rejected."""
        if self.pairs < self._fewest_pairs:
            return False
        twin = self._largest_shift = self._largest_shift or type(self)(**self._settings)
        while not twin.rejected and twin.pairs < self.pairs:
            count = min(max(twin.pairs, 100), self.pairs - twin.pairs)
            zeros = np.zeros((count, self._dimensions or 1))
            twin.update(*((zeros + 1, zeros) if self.direction == "down" else (zeros, zeros + 1)))
        return twin.rejected

    def _note_answers(self, answers: Iterable[str]) -> None:
        self._answers = set(sorted({*self._answers, *map(str.strip, answers)})[:2])

    def _rewound(self, pairs: int) -> Self:
        """The test as it was after its first `pairs`, also if an update was interrupted since."""
        if pairs == self.pairs and not self._is_mid_update:
            return self
        test = type(self)(**self._settings)
        test._left_out = self._left_out
        test._add_pairs(self._pairs.array[:pairs])
        return test

    def _validated_pairs(self, baseline_scores: Any, audited_scores: Any) -> NDArray:
        return paired(baseline_scores, audited_scores, self._dimensions)

    def _add_pairs(self, new: NDArray, state: dict[str, NDArray] | None = None) -> None:
        self._check_not_interrupted()
        if not len(new):
            return
        self._is_mid_update = True
        if not self.pairs:
            self._dimensions, self._pairs = new.shape[2], GrowingArray(*new.shape[1:])
        self._pairs.extend(len(new))[:] = new
        if not self._scores_vary:
            first = self._pairs.array[0, 0]
            self._scores_vary = bool((np.abs(new - first) > TIE).any())
        path = self._evidence(self._pairs.array, state)
        self._highest = max(self._highest, float(path.max()))
        if not self.rejected and self._highest >= self._threshold:
            self._rejected_at = len(self._history) + int(np.argmax(path >= self._threshold)) + 1
        self._history.extend(len(path))[:] = path
        self._is_mid_update = False

    def _check_not_interrupted(self) -> None:
        if self._is_mid_update:  # Its witnesses may have seen pairs that they would now bet on.
            raise InputError("An update of this audit was interrupted. Go on from a saved state.")

    def _to_stored(self) -> Stored:
        self._check_not_interrupted()
        about = {"kind": type(self).__name__.lower(), "dimensions": self._dimensions}
        about |= {"left_out": asdict(self._left_out)} if self.left_out else {}
        return about | self._settings, {"pairs": self._pairs.array} | self._state()

    @classmethod
    def _from_stored(cls, stored: Stored, path: object) -> Self:
        settings, arrays = dict(stored[0]), stored[1]
        if (kind := settings.pop("kind")) != cls.__name__.lower():
            raise InputError(f"{path}: this is the state of another kind of test, the {kind}.")
        dimensions = settings.pop("dimensions")
        left_out = LeftOut(**settings.pop("left_out", {}))
        test = cls(**settings)
        test._dimensions, test._left_out = dimensions, left_out
        test._add_pairs(test._validated_pairs(arrays["pairs"][:, 0], arrays["pairs"][:, 1]), arrays)
        return test
