"""Train one network, and score it where its validation accuracy was best."""

import math
import statistics
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Data

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import full_precision, seeded

from .._math.operator import Ints
from .._method.config import Arm, Recipe
from .._method.layer import GraphNormV2
from .._method.result import Run
from .network import MEASURED_OPERATOR, GraphSource, Inputs, Network
from .probe import smoothness

MASKS = ("train_mask", "val_mask", "test_mask")
_CHECK_EVERY = 5


def split(data: Data, seed: int) -> list[Ints]:
    """The training, validation and test indices: the data's masks, or 60%, 20% and 20% by class.

    A negative label marks an unlabelled row, which is in none of them.
    """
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


@full_precision()
def train(source: GraphSource, norm: str, depth: int, seed: int, recipe: Recipe) -> Run:
    """Train one network, to classify graphs if the source is a batch, and otherwise nodes."""
    arm, labels = Arm.named(norm), source.data["y"]
    training, validation, test = split(source.data, seed)
    with seeded(seed, labels.device), torch.enable_grad():
        network = Network(source, arm, depth, recipe, classes=int(labels.max()) + 1)
        optimiser, all_inputs = _adam(network, recipe), source.inputs(arm)
        shuffler, best, diverged = np.random.default_rng([seed, 1]), None, False
        for epoch in range(1, recipe.epochs + 1):
            network.train()
            for inputs, rows, label_rows in _steps(
                source, arm, all_inputs, training, shuffler, recipe
            ):
                loss = functional.cross_entropy(network(inputs)[0][rows], labels[label_rows])
                if diverged := not loss.isfinite():
                    break
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            is_due = epoch % _CHECK_EVERY == 0 or epoch == recipe.epochs
            # A run that diverges is scored as it is only if no earlier epoch was.
            needs_score = best is None if diverged else is_due
            if needs_score:
                with torch.no_grad():
                    logits, features = network.eval()(all_inputs)
                score = _score(logits[validation], labels[validation])
                if best is None or score > best[0]:
                    accuracy = _score(logits[test], labels[test])[0]
                    departure = _departure(network, all_inputs)
                    best = score, accuracy, 0 if diverged else epoch, features, departure
            if diverged:
                break
    assert best
    score, accuracy, epoch, features, departure = best
    share = smoothness(features, source.data, operator=MEASURED_OPERATOR[recipe.layer]).share
    share = None if math.isnan(share) else share
    return Run(norm, depth, seed, accuracy, score[0], epoch, diverged, share, departure)


def _steps(
    source: GraphSource,
    arm: Arm,
    all_inputs: Inputs,
    training: Ints,
    shuffler: np.random.Generator,
    recipe: Recipe,
) -> Iterator[tuple[Inputs, Ints, Ints]]:
    """For each step of an epoch: the inputs, the rows of the logits to use, and of their labels."""
    if all_inputs.batch is None:
        yield all_inputs, training, training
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


def _score(logits: Tensor, labels: Tensor) -> tuple[float, float]:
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
