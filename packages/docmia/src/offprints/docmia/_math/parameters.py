"""Choices that the formulas take. This module is light, so that `--help` can import it."""

from typing import Literal

Clustering = Literal["k-means", "mixture"]

MOST_STEPS = 10**5
