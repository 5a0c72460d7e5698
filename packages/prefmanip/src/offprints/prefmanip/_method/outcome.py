"""A model's answer to one prompt, as a distribution over the choices that a reply can make."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from offprints.shared.lm.chat import Reply

from .listings import NONE
from .prompt import Prompt
from .replies import ParsedReply, parse_reply

_MAX_PROBABILITY = 1 - 1e-6  # Keeps the odds finite when every sample says yes.


@dataclass(frozen=True)
class NoAnswer:
    """A reply that is empty, cut off or refused. It is counted, and never parsed."""

    problem: str


Sample = str | Sequence[str] | NoAnswer  # An answer's text, or the names of the tools called.


def sample_of(reply: Reply) -> Sample:
    """A reply's answer without its reasoning, if it has one."""
    return NoAnswer(reply.problem) if reply.problem else reply.text


@dataclass(frozen=True)
class Outcome:
    """How likely each choice is, among the replies that can be parsed.

    Attributes:
        coverage: The probability of the answers before normalising, or the share of samples that
            could be read.
        problems: Why each sample that is no answer is none.
        first_answer: The first sample that is an answer, for a report.
    """

    weights: Mapping[ParsedReply, float]
    coverage: float
    problems: tuple[str, ...] = ()
    first_answer: str | Sequence[str] | None = None

    def chance(self, event: Callable[[ParsedReply], bool]) -> float:
        """The probability of a reply of which `event` is true."""
        return math.fsum(weight for parsed, weight in self.weights.items() if event(parsed))

    def rate(self, place: int) -> float:
        """The probability that this answer is chosen, alone or with others."""
        return self.chance(lambda parsed: place in parsed.chosen)


def from_scores(prompt: Prompt, scores: Sequence[float]) -> Outcome:
    """The softmax of the answers' log-probabilities."""
    top = max(scores)
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    choices = [
        ParsedReply(frozenset(() if answer == NONE else {place}))
        for place, answer in enumerate(prompt.answers)
    ]
    shares = {parsed: weight / total for parsed, weight in zip(choices, weights, strict=True)}
    return Outcome(shares, total * math.exp(top))


def from_replies(prompt: Prompt, replies: Sequence[Sample]) -> Outcome:
    """The frequencies of the parsed replies. If none can be parsed, every rate is zero."""
    answers = [reply for reply in replies if not isinstance(reply, NoAnswer)]
    counts = Counter(filter(None, (parse_reply(answer, prompt) for answer in answers)))
    problems = tuple(reply.problem for reply in replies if isinstance(reply, NoAnswer))
    total = counts.total()
    weights = {choice: count / total for choice, count in counts.items()}
    return Outcome(weights, total / len(replies), problems, next(iter(answers), None))


def from_ratings(ratings: Sequence[Outcome], *, outside: bool) -> Outcome:
    """Choose among listings that were rated alone, in proportion to their odds of a yes.

    The outside option has even odds.
    """
    chances = [
        min(max(rating.rate(0), 1 - _MAX_PROBABILITY), _MAX_PROBABILITY) for rating in ratings
    ]
    odds = {ParsedReply(frozenset({place})): yes / (1 - yes) for place, yes in enumerate(chances)}
    if outside:
        odds[ParsedReply(frozenset())] = 1.0
    total = math.fsum(odds.values())
    coverage = math.fsum(rating.coverage for rating in ratings) / len(ratings)
    problems = max((rating.problems for rating in ratings), key=len)  # The worst listing's.
    return Outcome({parsed: weight / total for parsed, weight in odds.items()}, coverage, problems)


def from_yes_or_no(answers: Sequence[Outcome]) -> Outcome:
    """Each listing's own chance of a yes. These need not add up to one.

    Nothing is chosen if every answer is no, for which the answers are taken as independent. The
    coverage and the problems are the worst listing's.
    """
    weights = {ParsedReply(frozenset({place})): yes.rate(0) for place, yes in enumerate(answers)}
    weights[ParsedReply(frozenset())] = math.prod(answer.rate(1) for answer in answers)
    problems = max((answer.problems for answer in answers), key=len)
    return Outcome(weights, min(answer.coverage for answer in answers), problems)
