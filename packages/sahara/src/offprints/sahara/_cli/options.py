"""The commands' flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators
from cyclopts.types import NonNegativeFloat

from offprints.shared.cli.options import ChatTemplateKwargs, Seed, System, up_to

from .._math.types import Mode, Score
from .._method.limits import MOST_BATCH_TOKENS, MOST_DRAWS, MOST_LENGTH, MOST_RANK

Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]
Share = Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    """The prompts that a scan uses, and how its heads are scored.

    Args:
        prompts: Those on which the model shows the behaviour: a .txt with one a line, or a table or
            JSON with the column `prompt`.
        controls: Like prompts on which it does not.
        template: auto, chat, plain, paper, or a text with {prompt} in it. \\n is a line break.
        target: How replies that show the behaviour open, such as "I'm sorry". Each is
            scored whole.
        foil: How other replies open, such as Sure.
        phrases: Generate replies, and count those that hold any of these.
        shorter_than: Generate replies, and count those with fewer characters too.
        max_new_tokens: The length of generated replies.
        score: What ranks the heads. The paper's for a set of prompts is angle.
        mode: uniform flattens a head's attention, and scale silences its output.
        epsilon: The factor on the query, or the output.
        rank: Of the subspaces in the angles.
        layers: Only these, such as 3 10-19. They count from 0.
        held_out: The share of the prompts that does not choose the heads, and gives the rates.
        draws: Random groups of heads to compare with.
        batch_tokens: Tokens in a pass: 2,048 on a CPU and 16,384 elsewhere. Fewer need less memory.
        seed: For the held-out prompts, the random heads and the intervals.
    """

    prompts: Path
    controls: Path | None = None
    template: str = "auto"
    system: System = None
    chat_template_kwargs: ChatTemplateKwargs = None
    target: Words = ()
    foil: Words = ()
    phrases: Words = ()
    shorter_than: Annotated[int, up_to(MOST_LENGTH, least=0)] = 0
    max_new_tokens: Annotated[int, up_to(MOST_LENGTH)] = 32
    score: Score = "kl"
    mode: Mode = "uniform"
    epsilon: NonNegativeFloat = 1e-5
    rank: Annotated[int, up_to(MOST_RANK)] = 1
    layers: Words = ()
    held_out: Share = 0.0
    draws: Annotated[int, up_to(MOST_DRAWS, least=0)] = 10
    batch_tokens: Annotated[int | None, up_to(MOST_BATCH_TOKENS)] = None
    seed: Seed = 0
