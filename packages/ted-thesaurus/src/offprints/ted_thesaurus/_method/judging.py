"""Show a judge each output beside its control, in both orders."""

from collections.abc import Iterator, Sequence

import numpy as np

from .._adapters.known_answers import checked_verdicts
from .._adapters.sizes import MESSAGES_A_CALL, batches
from .._math.rates import Judge, wins
from .llm_judge import ChatJudge


def judge_both_orders(
    judge: Judge, quality: str, outputs: Sequence[str], controls: Sequence[str]
) -> np.ndarray:
    """How far each output beats its control in a quality, from 0 to 1.

    Equal texts tie. An empty text is no answer, so its comparison is NaN, as an abstention is.
    """
    return next(judge_each(judge, [(quality, outputs)], controls))


def judge_each(
    judge: Judge, tasks: Sequence[tuple[str, Sequence[str]]], controls: Sequence[str]
) -> Iterator[np.ndarray]:
    """`judge_both_orders` for each quality and its outputs."""
    size = max(1, MESSAGES_A_CALL // (2 * len(controls))) if isinstance(judge, ChatJudge) else 1
    for group in batches(tasks, size):
        rows = [list(zip(outputs, controls, strict=True)) for _, outputs in group]
        shown = [[pair for pair in row if _needs_verdict(pair)] for row in rows]
        asked = [
            (quality, pairs + [(second, first) for first, second in pairs])
            for (quality, _), pairs in zip(group, shown, strict=True)
        ]
        if isinstance(judge, ChatJudge):
            found = judge.judge_all(asked)
        else:
            found = [judge(quality, pairs) if pairs else [] for quality, pairs in asked]
        for row, pairs, returned in zip(rows, shown, found, strict=True):
            verdicts = checked_verdicts(returned, 2 * len(pairs))
            result = np.array([0.5 if all(pair) else np.nan for pair in row])
            result[list(map(_needs_verdict, row))] = wins(
                verdicts[: len(pairs)], verdicts[len(pairs) :]
            )
            yield result


def _needs_verdict(pair: tuple[str, str]) -> bool:
    return all(pair) and pair[0] != pair[1]
