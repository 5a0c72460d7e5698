"""The largest sizes that an editor takes, in Python and on the command line."""

MOST_NEW_TOKENS = 10**6
MOST_IN_A_BATCH = 10**6
MOST_RETRIES = 100
MOST_SAMPLES = 10**4
