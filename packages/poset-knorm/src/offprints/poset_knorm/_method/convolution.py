"""Exact draws of whole numbers with a given sum."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np


class Convolution:
    """Numbers k_1, ..., k_m, each choice with the weight `tables[0][k_1] * ... * tables[-1][k_m]`.

    Attributes:
        weights: For each sum, the weight of all its choices, over `factor`.
        factor: What the weights were divided by, to keep the integers short.
    """

    def __init__(self, tables: Sequence[Sequence[int]]) -> None:
        self._halves: tuple[Convolution, Convolution] | None = None
        if len(tables) == 1:
            self.factor: int = math.gcd(*tables[0])
            self.weights: list[int] = [weight // self.factor for weight in tables[0]]
            return
        middle = len(tables) // 2
        left, right = self._halves = Convolution(tables[:middle]), Convolution(tables[middle:])
        self.factor = left.factor * right.factor
        self.weights = np.convolve(
            np.array(left.weights, dtype=object), np.array(right.weights, dtype=object)
        ).tolist()

    def draw(self, total: int, rng: Random) -> list[int]:
        """Numbers that add up to `total`, in proportion to their weight."""
        if self._halves is None:
            return [total]
        left, right = self._halves
        ticket = rng.randrange(self.weights[total])
        share = max(0, total + 1 - len(right.weights))
        while (ticket := ticket - left.weights[share] * right.weights[total - share]) >= 0:
            share += 1
        return left.draw(share, rng) + right.draw(total - share, rng)
