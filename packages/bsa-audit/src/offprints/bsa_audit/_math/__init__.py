"""The bets, witnesses and ranks, as compiled functions of arrays."""
