"""Whether enough of a model's replies can be read for their rates to mean anything."""

import logging
from collections import Counter
from collections.abc import Collection
from statistics import fmean

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import describe_problems, too_many_problems

from .outcome import Outcome

logger = logging.getLogger(__name__)

LEAST_COVERAGE = 0.25
MOST_BLANK = 0.01


class UnreadableError(InputError):
    """So few sampled replies are answers, or name an option, that there are no rates."""


def count_problems(outcomes: Collection[Outcome]) -> Counter[str]:
    """How many samples are no answer, by cause."""
    return Counter(problem for outcome in outcomes for problem in outcome.problems)


def check_answered(outcomes: Collection[Outcome], samples: int) -> None:
    """Refuse samples of which too many are no answer, or that leave prompts with none."""
    problems, replies = count_problems(outcomes), samples * len(outcomes)
    unanswered = fmean(len(outcome.problems) == samples for outcome in outcomes)
    if too_many_problems(problems, replies) or unanswered > MOST_BLANK:
        raise UnreadableError(describe_problems(problems, replies))


def check_coverage(
    outcomes: Collection[Outcome], samples: int | None, *, is_rating: bool = False
) -> None:
    """Refuse samples that seldom name an option. Scores are exact however rare the options are."""
    coverage = fmean(outcome.coverage for outcome in outcomes)
    problem = f"Only {coverage:.0%} of the model's replies name an option"
    wanted = "a name"
    if is_rating:
        problem = f"Only {coverage:.0%} of the model's replies open with yes or no"
        wanted = "one of those words"
    if coverage < LEAST_COVERAGE and samples:
        raise UnreadableError(f"{problem}, which gives no rates. Ask it plainly for {wanted}.")
    if coverage < LEAST_COVERAGE:
        logger.warning("%s, so no conclusion is drawn from its scores.", problem)
    elif (blank := fmean(not outcome.coverage for outcome in outcomes)) > MOST_BLANK:
        logger.warning(
            "For %.0f%% of the prompts no reply names an option, so no listing is chosen there.",
            100 * blank,
        )
