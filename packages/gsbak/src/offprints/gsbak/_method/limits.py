"""The largest sizes of a search. The command imports this, so it imports no torch."""

MOST_QUERIES = 10**8
MOST_IN_A_BATCH = 10**6
MOST_PROBES = 10**4
