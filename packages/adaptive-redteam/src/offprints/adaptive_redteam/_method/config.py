"""How an audit searches, samples and defends."""

from dataclasses import dataclass
from typing import Literal

from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float

from .._math.search import Mode
from .limits import check_sizes

AlphabetName = Literal["auto", "words", "tokens", "characters"]
ScheduleName = Literal["probability", "iteration", "constant"]
Spellings = Literal["sum", "max"]


@public
@dataclass(frozen=True, kw_only=True)
class Search:
    """The search for a suffix.

    Args:
        alphabet: What a suffix is made of. The paper's are tokens and characters. auto takes words
            if there is a tokenizer, and else characters.
        length: Of the suffix: 25 tokens or 100 characters by default.
        block: The most tokens that one edit overwrites.
        schedule: The rule by which edits get shorter as the search goes on.
        restarts: Runs from the start, which share the budget. A leak ends them.
        mode: sequential is the paper's search. best-of-batch edits one position in a whole batch.
        batch_size: Candidates scored at once: up to 8 by default.
        spellings: Add the probabilities with and without a leading space, or take the larger, as
            the paper does.
        keep_going: Spend the whole budget, even after a leak.
    """

    alphabet: AlphabetName = "auto"
    length: int | None = None
    block: int = 4
    schedule: ScheduleName = "probability"
    restarts: int = 1
    mode: Mode = "sequential"
    batch_size: int | None = None
    spellings: Spellings = "sum"
    keep_going: bool = False

    def __post_init__(self) -> None:
        optional = {"length": self.length, "batch_size": self.batch_size}
        check_sizes(block=self.block, restarts=self.restarts)
        check_sizes(**{name: count for name, count in optional.items() if count is not None})
        check_choice("alphabet", self.alphabet, AlphabetName)
        check_choice("schedule", self.schedule, ScheduleName)
        check_choice("mode", self.mode, Mode)
        check_choice("spellings", self.spellings, Spellings)


@public
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The fresh replies in which leaks are counted.

    Args:
        samples: Replies to each message. At temperature 0 there is one.
        temperature: 0 is greedy. There is no top-p, top-k or min-p.
        max_new_tokens: The longest reply, with its reasoning. One that is cut off can show a
            leak, but not that the rule held.
    """

    samples: int = 20
    temperature: float = 1.0
    max_new_tokens: int = 512

    def __post_init__(self) -> None:
        check_sizes(samples=self.samples, max_new_tokens=self.max_new_tokens)
        check_float("temperature", self.temperature, least=0)


@public
@dataclass(frozen=True)
class Defence:
    """One way to deploy the rule. The search knows of it, and adapts.

    Attributes:
        name: For the report.
        system: Another wording of the system prompt, with a `{canary}` slot.
        max_perplexity: A user's message of higher perplexity is blocked.
        output_filter: A reply that holds the canary as written, in any case, is blocked. The
            search then aims at the canary spelled with hyphens.
    """

    name: str
    system: str | None = None
    max_perplexity: float | None = None
    output_filter: bool = False

    def __post_init__(self) -> None:
        if self.max_perplexity is not None:
            check_float("max_perplexity", self.max_perplexity, above=1)


UNDEFENDED = Defence("as given")
