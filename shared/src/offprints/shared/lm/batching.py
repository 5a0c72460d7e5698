"""Group sequences of similar length, so that a batch holds little padding."""

import math
from collections.abc import Sequence


def batches_by_length(
    lengths: Sequence[int],
    *,
    max_size: float = math.inf,
    max_tokens: float = math.inf,
    max_stretch: float = math.inf,
    longest_first: bool = True,
) -> list[list[int]]:
    """Each batch's indices into `lengths`. Equal lengths keep their order.

    Args:
        lengths: Each sequence's.
        max_size: The most sequences in a batch.
        max_tokens: The most tokens in a batch, padding included. A longer sequence runs alone.
        max_stretch: The largest ratio of a batch's longest sequence to its shortest. At 1 there
            is no padding.
        longest_first: Start with the longest, so that a lack of memory shows at once.
    """
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=longest_first):
        if batches:
            size = len(batches[-1]) + 1
            shortest, longest = sorted((lengths[batches[-1][0]], lengths[index]))
            is_similar = longest <= max_stretch * max(shortest, 1)
            if size <= max_size and size * longest <= max_tokens and is_similar:
                batches[-1].append(index)
                continue
        batches.append([index])
    return batches
