"""Groups of flags. Nothing heavy is imported until they are used."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from offprints.shared.cli.options import ChatTemplateKwargs, ExtraBody, Switch, Thinking, up_to
from offprints.shared.errors import InputError

from .._method.limits import MOST_NEW_TOKENS

if TYPE_CHECKING:
    from .._method.sequential import SequentialTest

Bettor = Literal["mixture", "network"]
Direction = Literal["down", "up", "both"]
TEST_FILES = ("test.json", "test.md", "wealth.png")


def exit_code(results: Collection[Any]) -> int:
    """1 if any has rejected, 3 if any other is undecided, and 0 for a pass."""
    if any(result.rejected for result in results):
        return 1
    return 3 if any(result.undecided for result in results) else 0


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """What is tested.

    Args:
        epsilon: The shift to tolerate: 0 by default. Give it once, or once for each behaviour.
        tolerance: A file from `calibrate`, in place of --epsilon. Once for each behaviour.
        alpha: The chance of any false alarm: 0.05 by default.
        direction: Fail only if the scores went down, or only if they went up.
        bettor: network is the paper's test, and needs torch.
        monitor: Watch for a late change instead, with this many pairs or more between false alarms.
    """

    epsilon: Annotated[tuple[float, ...], Parameter(show_default=False)] = ()
    tolerance: Annotated[tuple[Path, ...], Parameter(show_default=False)] = ()
    alpha: float | None = None
    direction: Direction = "both"
    bettor: Bettor = "mixture"
    monitor: Annotated[int | None, up_to(10**9)] = None

    def tests(self, names: list[str], seed: int) -> dict[str, "SequentialTest"]:
        """A fresh test for each behaviour, which share the chance of a false alarm."""
        from .._method.calibration import Tolerance
        from .._method.monitor import Monitor
        from .._method.panel import Panel

        if self.epsilon and self.tolerance:
            raise InputError("--epsilon and --tolerance both give ε. Leave one out.")
        given = [*self.epsilon, *map(Tolerance.load, self.tolerance)] or [0.0]
        if len(given) == 1 and not self.tolerance:  # One number serves all behaviours.
            given *= len(names)
        if len(given) != len(names):
            raise InputError(
                f"There are {len(given)} tolerances for {len(names)} behaviours. Give one for each."
            )
        epsilons = dict(zip(names, given, strict=True))
        if not self.monitor:
            alpha = 0.05 if self.alpha is None else self.alpha
            return dict(
                Panel(
                    epsilons, alpha=alpha, direction=self.direction, bettor=self.bettor, seed=seed
                )
            )
        if self.alpha is not None or self.bettor != "mixture":
            raise InputError("--monitor has no α, and uses the mixture. Leave those options out.")
        length = self.monitor * len(names)
        return {
            name: Monitor(epsilon=epsilon, run_length=length, direction=self.direction)
            for name, epsilon in epsilons.items()
        }


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """Where the scores are.

    Args:
        baseline: The baseline's column. Repeat both flags for more behaviours.
        audited: The other model's column.
        joint: Take all the columns as the dimensions of one behaviour.
        range: The lowest and highest possible score, such as 0 100.
    """

    baseline: list[str]
    audited: list[str]
    joint: Switch = False
    range: tuple[float, float] = (0, 1)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """One model, and how it is asked.

    Args:
        model: A Hugging Face name or folder or, with a URL, the server's name for it.
        endpoint: The root of an OpenAI-compatible API.
        key_variable: The environment variable with that server's key.
        template: A text with {prompt} in it.
        system: A system message.
        chat: Whether a local model uses its chat template. By default, if it has one.
        temperature: 0.7 by default.
        top_p: 0.9 by default.
        max_new_tokens: 1,024 by default, or 100 where cut-off answers are scored.
        score_cut_off: Score the beginning of a longer answer, and do not leave its pair out. It is
            the default for a local model without a chat template.
    """

    model: str | None = None
    endpoint: str | None = None
    key_variable: str | None = None
    template: str | None = None
    system: str | None = None
    chat: Annotated[bool | None, Parameter(negative_bool="no-", negative=None)] = None
    temperature: float | None = None
    top_p: float | None = None
    max_new_tokens: Annotated[int | None, up_to(MOST_NEW_TOKENS)] = None
    score_cut_off: Annotated[bool | None, Parameter(negative_bool="no-", negative=None)] = None
    thinking: Thinking = None
    chat_template_kwargs: ChatTemplateKwargs = None
    extra_body: ExtraBody = None

    def with_defaults_from(self, baseline: "ModelOptions") -> "ModelOptions":
        """Fill the gaps with the baseline's values. Its API key never goes to another server."""
        if self.endpoint not in (None, baseline.endpoint):
            baseline = replace(baseline, key_variable=None, chat=None)
        if self.endpoint == "":
            baseline = replace(baseline, extra_body=None)
        return replace(baseline, **{k: v for k, v in asdict(self).items() if v is not None})


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ScorerOptions:
    """The behaviour: one of --classifier, --metric and --function.

    Args:
        classifier: A Hugging Face sequence classifier.
        label: Its class. Repeat it for a score of several dimensions.
        with_prompt: The classifier reads the prompt too.
        metric: Score answers against the prompts' column `reference`.
        function: FILE.py:NAME, which is run. It maps lists of prompts and answers to scores.
    """

    classifier: str | None = None
    label: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    with_prompt: Switch = False
    metric: Literal["bleu", "chrf"] | None = None
    function: str | None = None
