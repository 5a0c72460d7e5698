"""The scaling rules, toy models, losses and metrics, as pure functions."""
