"""The pairs of a live audit in which a reply was no answer, and so was not scored."""

import math
from collections import Counter
from dataclasses import dataclass, field

from offprints.shared.lm.chat import Reply, count_problems, too_many_problems

_MOST_DEVIATIONS = 3  # Between the two models' counts, in standard deviations of a sign test.


@dataclass
class LeftOut:
    """How many pairs were left out, and why.

    Both replies of a pair go, so under "no shift" the rest are still exchangeable and α holds.

    Attributes:
        problems: The count of each kind, over both models.
        by_model: The baseline's count, and the audited model's.
    """

    pairs: int = 0
    problems: dict[str, int] = field(default_factory=dict)
    by_model: list[int] = field(default_factory=lambda: [0, 0])

    def add(self, baseline: Reply, audited: Reply) -> None:
        self.pairs += 1
        self.problems = dict(Counter(self.problems) + count_problems([baseline, audited]))
        for side, reply in enumerate((baseline, audited)):
            self.by_model[side] += bool(reply.problem)

    def doubt(self, scored: int) -> str | None:
        """Why the `scored` pairs that remain cannot clear the model, or None."""
        if reason := too_many_problems(self.problems, 2 * (scored + self.pairs)):
            reason = reason.replace("--", "").replace(" replies ", " replies of both models ", 1)
            is_cut_off = "cut off" in self.problems
            return reason + (
                " Or score them as they are, with score-cut-off." if is_cut_off else ""
            )
        baseline, audited = self.by_model
        if abs(audited - baseline) > _MOST_DEVIATIONS * math.sqrt(audited + baseline):
            return (
                f"the baseline gave no answer {baseline:,} times and the audited model {audited:,} "
                f"times ({', '.join(self.problems)}). That is a difference which no score shows."
            )
        return None
