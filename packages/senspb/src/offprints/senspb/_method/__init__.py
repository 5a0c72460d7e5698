"""Decide a question: real rows, local search and bounds first, and then a solver."""
