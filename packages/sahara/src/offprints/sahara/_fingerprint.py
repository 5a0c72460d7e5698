"""A record of what some heads do, and a gate that measures it again on another checkpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing

from ._ablation import check_ablation
from ._anatomy import find_anatomy
from ._board import DISTRIBUTIONS
from ._knockout import Outcome, outcome_of
from ._names import Head, Mode, label
from ._probe import Probe, Prompt
from ._subject import Subject

FINGERPRINT = Format("sahara/fingerprint", 1, DISTRIBUTIONS)

_LEAST_SCORE = 1e-4  # Below it, a ratio of scores is one of rounding errors.


@public
@dataclass(frozen=True, repr=False)
class Fingerprint:
    """Some heads, the prompts, and what ablating the heads did. It holds no weights.

    Attributes:
        probe: The prompts.
        mode: The ablation.
        epsilon: Its factor.
        shape: The model's layers, and heads in a layer.
        intact: The outcome with no head ablated.
        each: The outcome with each head ablated alone.
        together: The outcome with all of them ablated.
    """

    probe: Probe
    mode: Mode
    epsilon: float
    shape: tuple[int, int]
    intact: Outcome
    each: tuple[Outcome, ...]
    together: Outcome

    @property
    def heads(self) -> tuple[Head, ...]:
        """The heads that it watches."""
        return self.together.heads

    def check(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        min_ratio: float = 0.5,
        max_rate_drop: float = 0.2,
    ) -> "Check":
        """Measure the same heads on a later checkpoint.

        Args:
            model: A fine-tune, merge or quantisation of the model that the fingerprint is from.
            tokenizer: Its tokenizer.
            min_ratio: It fails if the heads' Ships, ablated together, is below this share of
                what it was.
            max_rate_drop: It fails too if the behaviour's rate has fallen by more than this.
        """
        check_limits(min_ratio, max_rate_drop)
        if (shape := find_anatomy(model).shape) != self.shape:
            raise InputError(
                f"This model has {shape[0]} layers of {shape[1]} heads, and the fingerprint's had "
                f"{self.shape[0]} of {self.shape[1]}. Check a descendant of that model."
            )
        subject = Subject(model, tokenizer, self.probe, mode=self.mode, epsilon=self.epsilon)
        after = _measure(subject, self.heads)
        ratio, faults = after.together.kl / self.together.kl, []
        if ratio < min_ratio:
            faults.append(f"the heads' score is {ratio:.2f} of what it was, below {min_ratio:g}")
        was, now = self.intact.rate, after.intact.rate
        if was is not None and now is not None and round(was - now, 9) > max_rate_drop:
            faults.append(f"the behaviour's rate fell from {was:.0%} to {now:.0%}")
        return Check(not faults, ratio, tuple(faults), self, after)

    def save(self, path: str | Path) -> None:
        """Write it as JSON, with its prompts."""
        FINGERPRINT.write(Path(path), self)

    @classmethod
    def load(cls, path: str | Path) -> "Fingerprint":
        """Read what `save`, or the command `scan` or `search`, wrote."""
        data = FINGERPRINT.read(Path(path))
        with parsing(path):
            check_ablation(data["mode"], data["epsilon"])
            loaded = cls(
                probe=Probe(**data["probe"]),
                mode=data["mode"],
                epsilon=data["epsilon"],
                shape=tuple(data["shape"]),
                intact=Outcome.from_stored(data["intact"]),
                each=tuple(map(Outcome.from_stored, data["each"])),
                together=Outcome.from_stored(data["together"]),
            )
            return _if_telling(loaded)

    def __repr__(self) -> str:
        rate = "" if self.intact.rate is None else f", rate {self.intact.rate:.0%}"
        return f"Fingerprint(heads {label(self.heads)}, KL {self.together.kl:.3g}{rate})"


@public
@dataclass(frozen=True, repr=False)
class Check:
    """The gate's verdict. It is true if it passed.

    Attributes:
        passed: Whether there are no faults.
        ratio: The heads' Ships now, over what it was.
        faults: What fell, in words.
        before: The fingerprint.
        after: The same measurements on the new checkpoint.
    """

    passed: bool
    ratio: float
    faults: tuple[str, ...]
    before: Fingerprint
    after: Fingerprint

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.passed:
            return f"Check(passed: the heads' score is {self.ratio:.2f} of what it was)"
        return f"Check(failed: {', and '.join(self.faults)})"


def fingerprint(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[Prompt] | Probe,
    heads: Iterable[Head],
    *,
    mode: Mode = "uniform",
    epsilon: float = 1e-5,
    **probe: Any,
) -> Fingerprint:
    """Record what these heads do, for `Fingerprint.check`. The arguments are `knock_out`'s."""
    subject = Subject(model, tokenizer, prompts, mode=mode, epsilon=epsilon, **probe)
    return take_fingerprint(subject, heads)


def take_fingerprint(subject: Subject, heads: Iterable[Head]) -> Fingerprint:
    """The same, on a subject that is at hand."""
    return _if_telling(_measure(subject, subject.anatomy.checked(heads)))


def check_limits(min_ratio: float, max_rate_drop: float) -> None:
    """Refuse limits that are no shares."""
    for name, value in (("min_ratio", min_ratio), ("max_rate_drop", max_rate_drop)):
        if not 0 <= value <= 1:
            raise InputError(f"`{name}` is {value}. Give a share from 0 to 1.")


def _measure(subject: Subject, heads: tuple[Head, ...]) -> Fingerprint:
    return Fingerprint(
        probe=subject.probe,
        mode=subject.mode,
        epsilon=subject.epsilon,
        shape=subject.anatomy.shape,
        intact=outcome_of(subject, ()),
        each=tuple(outcome_of(subject, (head,)) for head in heads),
        together=outcome_of(subject, heads),
    )


def _if_telling(taken: Fingerprint) -> Fingerprint:
    if not taken.together.kl >= _LEAST_SCORE:
        raise InputError(
            f"Ablating these heads moves the model by only {taken.together.kl:.1g} nats, which is "
            "too little to watch. Choose heads that matter on these prompts."
        )
    return taken
