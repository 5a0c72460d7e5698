"""Sizes far beyond real use, which the commands and the Python functions refuse."""

MOST_PAIRS = 10**7  # To generate, or to plan a calibration for.
MOST_PER_BATCH = 10**5
MOST_NEW_TOKENS = 10**6
MOST_REPEATS = 1000
MOST_RESAMPLES = 10**6  # Of a permutation test. A smaller α than these can reach is undecided.
MOST_METRICS = 10_000  # Counted once for each task.
