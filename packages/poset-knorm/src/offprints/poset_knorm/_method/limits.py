"""Sizes far beyond real use, which the commands and the Python functions refuse."""

MOST_DRAWS = 10**7
MOST_COORDINATES = 10**9  # Of all draws together.
MOST_RECORDS = 10**6  # Of one person.
MOST_GROUPS = 10**5
MOST_COUNTS = 10**7  # Of all groups together.
LAST_HEADER_LINE = 10**6
