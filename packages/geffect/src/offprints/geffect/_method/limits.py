"""The largest counts. The command imports this, so it imports no torch."""

MOST_EPOCHS = 10**5
MOST_STEPS = 10**8
MOST_IN_A_BATCH = 10**6
MOST_NEW_TOKENS = 10**6
