"""Sizes far beyond real use, which the commands and the Python functions refuse."""

MOST_GROUPS = 1000
MOST_NODES = 20_000
MOST_EPOCHS = 10**5
MOST_PER_BATCH = 10**6
MOST_EDGES = 10**6  # Of an explanation.
MOST_FLIPS = 1000
MOST_TRIES = 10**6
