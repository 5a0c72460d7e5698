"""Shares, the dilemma and intervals, as pure functions of numbers."""
