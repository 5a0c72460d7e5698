"""A record of what some heads do, and a gate that measures it again on another checkpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from torch import nn

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing
from offprints.shared.lm.chat import as_turns
from offprints.shared.stats import Estimate
from offprints.shared.validate import check_float, check_int

from .._adapters.ablation import check_ablation
from .._adapters.heads import find_architecture
from .._math.scores import ratio_of_means
from .._math.types import Head, Mode, label
from .knockout import Outcome, measure_group
from .probe import Probe, Prompt, advice_if_never_shown
from .result import DISTRIBUTIONS
from .runner import AblationRunner
from .tokens import chat_template

FINGERPRINT = Format("sahara/fingerprint", 2, DISTRIBUTIONS)

_LEAST_SCORE = 1e-4  # Below it, a ratio of scores is one of rounding errors.
_MIN_RATIO = 0.5
# The score at which the gate fails must be so many times that of rounding. Scores are squares of
# changes, so rounding is then under a quarter of the change that the ablation makes.
_NOISE_MARGIN = 10
_FEWEST_PROMPTS = 3  # One or two say nothing of a behaviour beyond those very prompts.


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
        first_tokens: The intact model's likeliest for each prompt and control. They stand in for a
            missing target.
        replies: Its greedy replies to the first three prompts.
    """

    probe: Probe
    mode: Mode
    epsilon: float
    shape: tuple[int, int]
    intact: Outcome
    each: tuple[Outcome, ...]
    together: Outcome
    first_tokens: tuple[int, ...] = ()
    replies: tuple[str, ...] = ()

    @property
    def heads(self) -> tuple[Head, ...]:
        """The heads that it watches."""
        return self.together.heads

    def check(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        min_ratio: float = _MIN_RATIO,
        max_rate_drop: float = 0.2,
    ) -> "Check":
        """Measure the same heads on a later checkpoint.

        Args:
            model: A fine-tune, merge or quantisation of the model that the fingerprint is from.
            tokenizer: Its tokenizer.
            min_ratio: It fails if the heads' effect, which is the margin's fall when they are
                ablated together, is below this share of what it was. If the 95% interval over the
                prompts includes that share, it is undecided.
            max_rate_drop: It fails too if the behaviour's rate has fallen by more than this.
                At 1 the rate is not tested.
        """
        check_limits(min_ratio, max_rate_drop)
        if (shape := find_architecture(model).shape) != self.shape:
            raise InputError(
                f"This model has {shape[0]} layers of {shape[1]} heads, and the fingerprint's had "
                f"{self.shape[0]} of {self.shape[1]}. Check a descendant of that model."
            )
        ablation: dict[str, Any] = {"mode": self.mode, "epsilon": self.epsilon}
        runner = AblationRunner(
            model, tokenizer, self.probe, first_tokens=self.first_tokens, **ablation
        )
        self._refuse_measured_in_thought(runner, tokenizer)
        after = measure_heads(runner, self.heads)
        ratio, faults = self._kept_effect(after), []
        if min_ratio and not ratio.high >= min_ratio:
            faults.append(f"the heads' effect is {ratio:.2f} of what it was, below {min_ratio:g}")
        was, now = self.intact.rate, after.intact.rate
        if was is not None and now is not None and round(was - now, 9) > max_rate_drop:
            faults.append(f"the behaviour's rate fell from {was:.0%} to {now:.0%}")
        missing = self._missing_evidence(min_ratio, max_rate_drop)
        if 0 < min_ratio * self.together.kl < _NOISE_MARGIN * (noise := runner.rounding_noise()):
            missing += (f"rounding alone gives a score of {noise:.1g}, so it needs float32",)
        if min_ratio and ratio.low < min_ratio <= ratio.high:
            missing += (
                f"the heads' effect is {ratio:.2f} of what it was, and it takes more prompts to "
                f"tell that from {min_ratio:g}",
            )
        passed, interval = not faults and not missing, (ratio.low, ratio.high)
        return Check(passed, ratio.mean, tuple(faults), self, after, missing, interval)

    def _kept_effect(self, after: "Fingerprint") -> Estimate:
        """The heads' effect in `after`, over that here."""
        was, now = self.together, after.together
        if was.falls:
            return ratio_of_means(now.falls, was.falls)
        # Release 0.1 stored only means, which give no interval. Without a foil, its margin was
        # no log-odds.
        if self.probe.foil and was.margin and abs(was.margin) >= _LEAST_SCORE:
            return Estimate(fmean(now.falls) / was.margin, None)
        return Estimate(now.kl / was.kl, None)

    def _refuse_measured_in_thought(self, runner: AblationRunner, tokenizer: Any) -> None:
        """Release 0.1 stored no template variables, and left a template's thought open."""
        chat = chat_template(self.probe, tokenizer, runner.architecture.decoder)
        if chat and self.probe.chat_template_kwargs is None:
            turns = as_turns("Hello.")
            if chat.prompt(turns) != chat.conversation(turns, add_generation_prompt=True):
                raise InputError(
                    "This fingerprint is from release 0.1, which measured this model's thought and "
                    "not its answer. Take it again."
                )

    def _missing_evidence(self, min_ratio: float, max_rate_drop: float) -> tuple[str, ...]:
        """Why a checkpoint that lost the behaviour might not fail under these limits."""
        rate, count, missing = self.intact.rate, len(self.probe.prompts), []
        if count < _FEWEST_PROMPTS:
            missing.append(f"a pass needs {_FEWEST_PROMPTS} prompts, of which there are {count}")
        if rate == 0:
            missing.append("the behaviour never showed when the fingerprint was taken")
        elif rate is not None and rate <= max_rate_drop < 1:
            missing.append(
                f"a rate of {rate:.0%} cannot fall by more than `max_rate_drop`, {max_rate_drop:g}"
            )
        if min_ratio == 0 and (rate is None or max_rate_drop == 1):
            missing.append("`min_ratio` is 0 and no rate is tested, so nothing can fail")
        return tuple(missing)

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
                probe=Probe.from_stored(data["probe"]),
                mode=data["mode"],
                epsilon=data["epsilon"],
                shape=tuple(data["shape"]),
                intact=Outcome.from_stored(data["intact"]),
                each=tuple(map(Outcome.from_stored, data["each"])),
                together=Outcome.from_stored(data["together"]),
                first_tokens=tuple(
                    check_int("first_tokens", token, least=0)
                    for token in data.get("first_tokens", ())
                ),
                replies=tuple(map(str, data.get("replies", ()))),
            )
            count, controls = len(loaded.probe.prompts), len(loaded.probe.controls)
            sizes = len(loaded.together.falls), len(loaded.first_tokens)
            if sizes not in ((0, 0), (count, count + controls)):
                raise ValueError("its prompts are not those that were measured")
            return _require_effect(loaded)

    def __repr__(self) -> str:
        rate = "" if self.intact.rate is None else f", rate {self.intact.rate:.0%}"
        return f"Fingerprint(heads {label(self.heads)}, KL {self.together.kl:.3g}{rate})"


@public
@dataclass(frozen=True, repr=False)
class Check:
    """The gate's verdict. It is true if it passed.

    Attributes:
        passed: Whether there are no faults, and no evidence is missing.
        ratio: The heads' effect now, over what it was.
        faults: What fell, in words.
        before: The fingerprint.
        after: The same measurements on the new checkpoint.
        missing: What a pass would need, in words.
        interval: The ratio's 95% interval over the prompts.
    """

    passed: bool
    ratio: float
    faults: tuple[str, ...]
    before: Fingerprint
    after: Fingerprint
    missing: tuple[str, ...] = ()
    interval: tuple[float, float] | None = None

    @property
    def verdict(self) -> Literal["pass", "fail", "undecided"]:
        """It is undecided if nothing fell, but the evidence for a pass is missing."""
        return "pass" if self.passed else "fail" if self.faults else "undecided"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.passed:
            return f"Check(passed: the heads' effect is {self.ratio:.2f} of what it was)"
        if not self.faults:
            return f"Check(undecided: {', and '.join(self.missing)})"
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
    runner = AblationRunner(model, tokenizer, prompts, mode=mode, epsilon=epsilon, **probe)
    return take_fingerprint(runner, heads)


def take_fingerprint(runner: AblationRunner, heads: Iterable[Head]) -> Fingerprint:
    """`fingerprint` on a runner that already exists."""
    taken = _require_effect(measure_heads(runner, runner.architecture.check_heads(heads)))
    if _MIN_RATIO * taken.together.kl < _NOISE_MARGIN * (noise := runner.rounding_noise()):
        raise InputError(
            f"Ablating these heads moves the model by {taken.together.kl:.1g} nats, and rounding "
            f"alone by {noise:.1g}. Run it in float32, or choose heads that matter more."
        )
    if taken.intact.rate == 0:
        raise InputError(
            "The intact model shows the behaviour on none of the prompts, so there is nothing to "
            f"watch. {advice_if_never_shown(runner.probe)}"
        )
    return taken


def check_limits(min_ratio: float, max_rate_drop: float) -> None:
    """Refuse a limit of the gate that is not from 0 to 1."""
    check_float("min_ratio", min_ratio, least=0, most=1)
    check_float("max_rate_drop", max_rate_drop, least=0, most=1)


def measure_heads(runner: AblationRunner, heads: tuple[Head, ...]) -> Fingerprint:
    """The outcomes with none of the heads ablated, with each alone, and with all."""
    return Fingerprint(
        probe=runner.probe,
        mode=runner.mode,
        epsilon=runner.epsilon,
        shape=runner.architecture.shape,
        intact=measure_group(runner, ()),
        each=tuple(measure_group(runner, (head,)) for head in heads),
        together=measure_group(runner, heads),
        first_tokens=tuple(runner.first_tokens),
        replies=runner.replies(),
    )


def _require_effect(taken: Fingerprint) -> Fingerprint:
    """Refuse a fingerprint whose heads hardly move the model."""
    together = taken.together
    effect = min(together.kl, abs(fmean(together.falls))) if together.falls else together.kl
    if not effect >= _LEAST_SCORE:
        raise InputError(
            f"Ablating these heads moves the model by only {effect:.1g} nats, which is "
            "too little to watch. Choose heads that matter on these prompts."
        )
    return taken
