"""Compare ways of training at equal learning: at equal steps, forgetting less is learning less."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

PLAIN, UNSWAPPED, MIXCPT = "plain training", "distillation, no swap", "Mix-CPT"

Reading = Mapping[str, float]  # A step, and the loss on each text: "domain", "general", ...
Course = Sequence[Reading]  # From the starting model on.


def at_equal_learning(courses: Mapping[str, Course]) -> dict[str, dict[str, float]]:
    """Each course where it first reaches the lowest domain loss that all of them reach."""
    level = max(min(reading["domain"] for reading in course) for course in courses.values())
    return {name: _crossing(course, level) for name, course in courses.items()}


def conclude(start: Reading, level: Mapping[str, Reading]) -> str:
    """What one run's result of `at_equal_learning` shows."""
    if level[MIXCPT]["domain"] >= start["domain"]:
        return "One of the ways learnt nothing, so they cannot be compared."
    verdicts = []
    for control in (PLAIN, UNSWAPPED):
        gap = level[MIXCPT]["general"] - level[control]["general"]
        amount = "as much" if abs(gap) < 0.01 else f"{abs(gap):.2f} {'less' if gap < 0 else 'more'}"
        verdicts.append(f'{amount} {"as" if abs(gap) < 0.01 else "than"} "{control}"')
    return (
        f"For the same learning, Mix-CPT forgot {' and '.join(verdicts)}. This is one small run: "
        "the README has three seeds on real text."
    )


def _crossing(course: Course, level: float) -> dict[str, float]:
    for before, after in pairwise(course):
        if before["domain"] > level >= after["domain"]:
            share = (before["domain"] - level) / (before["domain"] - after["domain"])
            return {name: (1 - share) * before[name] + share * after[name] for name in before}
    return dict(course[0])  # Some course never got below the start.
