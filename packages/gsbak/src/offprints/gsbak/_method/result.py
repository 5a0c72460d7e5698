"""The result of a search, with the state from which it can resume, and its file."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import parsing
from offprints.shared.io.tensors import TensorFormat

from .._math.goal import Array

Status = Literal["running", "budget", "rounds", "already", "flat", "nan", "unconfirmed"]

_FORMAT = TensorFormat("gsbak/result", 2)


@dataclass
class SearchState:
    """All that a search needs in order to resume. Field names and keys are stored in its file.

    Attributes:
        queries: The number of images that the model was given.
        history: The queries and the norm at each improvement.
        invalid: Queries whose scores held NaN.
        lowest: Stands for a logit of minus infinity, and lies below all finite ones so far.
        highest: The same for plus infinity.
        rounds: The rounds since the decision boundary was crossed, or None before that.
        widening: The factor on the probes' length, which grows if they do not move the scores.
        rounded_at: The number of queries after the last search for an 8-bit image.
        arrays: The logits of the "source" image and of the "best" query, and the preset's own.
        images: The "best" query, the "nearest" one before rounding to 8 bits, and the paper
            preset's current "point".
    """

    queries: int = 0
    history: list[tuple[int, float]] = field(default_factory=list)
    invalid: int = 0
    lowest: float = -8.0
    highest: float = 8.0
    rounds: int | None = None
    widening: float = 1.0
    rounded_at: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)
    images: dict[str, Tensor] = field(default_factory=dict)


@public
@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The smallest change found. Its norm is an upper bound: a smaller change may exist.

    Attributes:
        status: Why the search ended. "budget": it was spent. "rounds": the paper's limit was
            reached. "already": the image itself meets the goal. "flat": no probe moved the scores,
            and noise did not meet the goal. "nan": the image's own scores hold NaN.
            "unconfirmed": the best query did not meet the goal again. A callback also sees
            "running", with a best query that is not confirmed yet.
    """

    status: Status
    _key: str = field(repr=False)
    _k: int = field(repr=False)
    _state: SearchState = field(repr=False)

    @property
    def success(self) -> bool:
        """Whether a query met the goal, and did so again when it was repeated."""
        return bool(self._state.history)

    @property
    def adversarial(self) -> Tensor | None:
        """The nearest such query, exactly as the model saw it, or None."""
        return self._state.images.get("best")

    @property
    def norm(self) -> float:
        """Its L2 distance from the image, in [0, 1] pixels. Infinite after a failure."""
        return self.norm_at(self.queries)

    @property
    def queries(self) -> int:
        """The number of images that the model was given, the unchanged one included."""
        return self._state.queries

    @property
    def invalid(self) -> int:
        """How many of them were answered with NaN. Those never count as a success."""
        return self._state.invalid

    @property
    def history(self) -> tuple[tuple[int, float], ...]:
        """The queries and the norm at each improvement."""
        return tuple(self._state.history)

    @property
    def before(self) -> tuple[int, ...]:
        """The image's top k classes, highest first."""
        return self._top("source")

    @property
    def after(self) -> tuple[int, ...]:
        """Those of `adversarial`, or none."""
        return self._top("best")

    def norm_at(self, queries: int) -> float:
        """The smallest norm found within this many queries."""
        return min((norm for count, norm in self.history if count <= queries), default=math.inf)

    def _top(self, name: str) -> tuple[int, ...]:
        if (logits := self._state.arrays.get(name)) is None:
            return ()
        return tuple((-logits).argsort(kind="stable")[: self._k].tolist())

    def __repr__(self) -> str:
        invalid = f", invalid={self.invalid}" if self.invalid else ""
        return (
            f"Result(success={self.success}, norm={self.norm:.4g}, queries={self.queries}, "
            f"status={self.status!r}, before={self.before}, after={self.after}{invalid})"
        )

    def save(self, path: Path | str) -> None:
        """Write a safetensors file, whole or not at all."""
        state = dict(vars(self._state))
        tensors = {f"arrays/{name}": torch.tensor(v) for name, v in state.pop("arrays").items()}
        for name, image in state.pop("images").items():
            tensors[f"images/{name}"] = image
        data = {"status": self.status, "key": self._key, "k": self._k, "state": state}
        _FORMAT.write(Path(path), tensors, data=json.dumps(data))

    @classmethod
    def load(cls, path: Path | str) -> "Result":
        """Read what `save` wrote. The images are on the CPU."""
        if Path(path).is_dir():
            raise InputError(f"{path} is a folder. Give the file that `save` wrote.")
        tensors, header = _FORMAT.read(Path(path))
        with parsing(path):
            data = json.loads(header["data"])
            state = SearchState(**data["state"])
            state.history = [(count, norm) for count, norm in state.history]
            for key, tensor in tensors.items():
                kind, name = key.split("/")
                getattr(state, kind)[name] = tensor.numpy() if kind == "arrays" else tensor
            return cls(data["status"], data["key"], data["k"], state)
