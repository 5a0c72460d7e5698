"""Train one network, and score it where its validation accuracy was best."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Data

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import seeded

from ._layer import GraphNormV2
from ._network import MEASURED_OPERATOR, Inputs, Network, Source
from ._operator import Numbers
from ._options import Arm, Recipe
from ._probe import smoothness

MASKS = ("train_mask", "val_mask", "test_mask")
_CHECK_EVERY = 5


@dataclass(frozen=True)
class Run:
    """One trained network, at the best of every fifth epoch and the last.

    Attributes:
        norm: As it was asked for.
        depth: Its blocks.
        seed: For its weights and training, and for the split if the data has none.
        accuracy: On the test set.
        validation: The accuracy that chose the epoch. The loss breaks ties.
        epoch: That epoch. It is 0 if training diverged before the first check.
        diverged: Whether training stopped early, at a loss that was not finite.
        share: The scale-free oversmoothing measure of the last block, if it is finite.
        departure: The mean of `GraphNormV2.departure`, if there are such layers.
    """

    norm: str
    depth: int
    seed: int
    accuracy: float
    validation: float
    epoch: int
    diverged: bool
    share: float | None
    departure: float | None


def split(data: Data, seed: int) -> list[Numbers]:
    """The data's own masks, or 60%, 20% and 20% of each class. A negative label is none."""
    labels = data["y"].cpu().numpy()
    if any(mask in data for mask in MASKS):
        if not all(mask in data and data[mask].shape == labels.shape for mask in MASKS):
            raise InputError(f"Give all of {', '.join(MASKS)}, with an entry a label, or none.")
        parts = [np.flatnonzero(data[mask].cpu().numpy() * (labels >= 0)) for mask in MASKS]
        if len(np.unique(np.concatenate(parts))) < sum(map(len, parts)):
            raise InputError("The training, validation and test sets overlap. Part them.")
    else:
        order = np.random.default_rng(seed).permutation(np.flatnonzero(labels >= 0))
        order = order[np.argsort(labels[order], kind="stable")]
        turn = np.resize([0, 1, 0, 2, 0], len(order))
        parts = [np.sort(order[turn == part]) for part in range(3)]
    for name, part in zip(("training", "validation", "test"), parts, strict=True):
        if not len(part):
            raise InputError(f"The {name} set has no labels. Give more, or another split.")
    return parts


def train(source: Source, norm: str, depth: int, seed: int, recipe: Recipe) -> Run:
    """The labels are the graphs' if the source is a batch, and otherwise the nodes'."""
    arm, labels = Arm.named(norm), source.data["y"]
    training, validation, test = split(source.data, seed)
    with seeded(seed, labels.device), torch.enable_grad():
        network = Network(source, arm, depth, recipe, classes=int(labels.max()) + 1)
        optimiser, everything = _adam(network, recipe), source.inputs(arm)
        shuffler, best, diverged = np.random.default_rng([seed, 1]), None, False
        for epoch in range(1, recipe.epochs + 1):
            network.train()
            for inputs, rows, own in _steps(source, arm, everything, training, shuffler, recipe):
                loss = functional.cross_entropy(network(inputs)[0][rows], labels[own])
                if diverged := not loss.isfinite():
                    break
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            is_due = epoch % _CHECK_EVERY == 0 or epoch == recipe.epochs
            if best is None if diverged else is_due:
                with torch.no_grad():
                    logits, features = network.eval()(everything)
                merit = _merit(logits[validation], labels[validation])
                if best is None or merit > best[0]:
                    accuracy = _merit(logits[test], labels[test])[0]
                    moved = _departure(network, everything)
                    best = merit, accuracy, 0 if diverged else epoch, features, moved
            if diverged:
                break
    assert best
    merit, accuracy, epoch, features, moved = best
    share = smoothness(features, source.data, operator=MEASURED_OPERATOR[recipe.layer]).share
    share = None if math.isnan(share) else share
    return Run(norm, depth, seed, accuracy, merit[0], epoch, diverged, share, moved)


def _steps(
    source: Source,
    arm: Arm,
    everything: Inputs,
    training: Numbers,
    shuffler: np.random.Generator,
    recipe: Recipe,
) -> Iterator[tuple[Inputs, Numbers, Numbers]]:
    """An epoch's inputs, each with the rows of its logits that count, and those of their labels."""
    if everything.batch is None:
        yield everything, training, training
        return
    steps = math.ceil(len(training) / (recipe.batch_size or 64))
    for graphs in map(np.sort, np.array_split(shuffler.permutation(training), steps)):
        yield source.inputs(arm, graphs), np.arange(len(graphs)), graphs


def _adam(network: Network, recipe: Recipe) -> torch.optim.Adam:
    matrices, others = [], []
    for name, parameter in network.named_parameters():
        (matrices if parameter.ndim == 2 and not name.endswith("tau") else others).append(parameter)
    groups = [{"params": matrices, "weight_decay": recipe.weight_decay}, {"params": others}]
    return torch.optim.Adam(groups, recipe.learning_rate, fused=True)


def _merit(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """The accuracy, and the negative loss. Logits that are not finite count as wrong."""
    right = (logits.argmax(1) == labels) & logits.isfinite().all(1)
    loss = functional.cross_entropy(logits, labels).nan_to_num(math.inf)
    return int(right.sum()) / len(labels), -float(loss)


def _departure(network: Network, inputs: Inputs) -> float | None:
    layers = [module for module in network.modules() if isinstance(module, GraphNormV2)]
    if inputs.basis is None:
        return None
    return statistics.fmean(
        float(layer.departure(inputs.basis, inputs.batch).mean()) for layer in layers
    )
