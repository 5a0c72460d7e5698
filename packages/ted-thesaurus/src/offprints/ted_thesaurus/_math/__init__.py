"""Cosines, success rates and their intervals, as pure functions of arrays."""
