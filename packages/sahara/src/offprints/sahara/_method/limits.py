"""The largest sizes that the functions and the flags take. It is light, for `--help` to import."""

MOST_BATCH_TOKENS = 10**8
MOST_DRAWS = 10**4
MOST_LENGTH = 10**6  # Of a reply, in tokens or characters.
MOST_RANK = 10**5
