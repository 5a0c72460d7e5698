"""Sizes far beyond real use, which the commands and the Python functions refuse."""

MOST_STEPS = 10**7
MOST_PER_BATCH = 10**6
MOST_SEEDS = 1000
MOST_CELLS = 10**7  # Seeds times γ times learning rates.
MOST_DEPTH = 1000
MOST_WIDTH = 2**16
