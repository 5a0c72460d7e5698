"""Hold graphs out for a test, and score the labels that they get."""

import numpy as np

from .partition import IntArray


def held_out(labels: np.ndarray, share: float, seed: int) -> list[int]:
    """The test split: the same share of each class, rounded down to leave some for training."""
    generator = np.random.default_rng(seed)
    classes = [generator.permutation(np.flatnonzero(labels == c)) for c in np.unique(labels)]
    chosen = [members[: int(share * len(members))] for members in classes]
    return sorted(np.concatenate(chosen).tolist())


def balanced_accuracy(labels: IntArray, truth: IntArray) -> float:
    """The mean recall of the classes that occur."""
    return float(np.mean([np.mean(labels[truth == c] == c) for c in np.unique(truth)]))
