"""The work of `xgnncert train`: split, train with a checkpoint after each epoch, and test."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.io.tensors import TensorFormat, restore_training, training_state
from offprints.shared.progress import note, tracker

from ._classifier import VotingClassifier
from ._measure import measure_labels
from ._network import Encoding, Network, Trained, fitted_pgexplainer
from ._options import TrainOptions
from ._seeds import derived_seed
from ._training import Lessons
from ._tu import Collection

_CHECKPOINT = TensorFormat("xgnncert/checkpoint", 1, "Add --overwrite to start anew.")


def run_training(
    collection: Collection, options: TrainOptions, out: Path, *, max_nodes: int, overwrite: bool
) -> Trained:
    """Train the model that these options describe, or go on with it, and save it."""
    if options.hybrids > options.groups:
        raise InputError(
            f"--hybrids is {options.hybrids}. Give at most --groups, {options.groups}."
        )
    encoding, key = Encoding.of(collection), content_key(collection.key, options)
    shape = {"layer": options.layer, "width": options.width, "depth": options.depth}
    classifier = VotingClassifier(
        Network(encoding.features, len(encoding.classes), **shape, seed=options.seed),
        groups=options.groups,
        padding=options.padding,
        hash=options.hash,
        seed=options.seed,
        max_nodes=max_nodes,
    )
    graphs = encoding.graphs(collection, range(len(collection)), classifier)
    if (out / "model.json").exists() and not overwrite:
        finished = Trained.load(out, max_nodes=max_nodes)
        _require_same(finished.training.get("key"), key, out)
        return finished
    held = _held_out(np.array([int(graph["y"]) for graph in graphs]), options)
    learned = [graphs[number] for number in np.setdiff1d(range(len(graphs)), held).tolist()]
    lessons = Lessons.of(
        classifier, learned, options.hybrids, options.batch_size, balance=options.balance
    )
    checkpoint = out / "checkpoint.safetensors"
    if overwrite and not _continues(checkpoint, key):
        checkpoint.unlink(missing_ok=True)
    losses = _train(lessons, options, checkpoint, key)
    training = {
        "key": key,
        "data": collection.name,
        "options": asdict(options),
        "graphs": len(learned),
        "held_out": held,
        "losses": losses,
        "test": asdict(measure_labels(classifier, [graphs[n] for n in held])) if held else None,
    }
    order = np.random.default_rng(options.seed).permutation(len(learned))
    with_edges = [learned[number] for number in order if len(lessons.graphs[number].edges)]
    pgexplainer = fitted_pgexplainer(classifier, with_edges, options.seed) if with_edges else None
    trained = Trained(classifier, pgexplainer, encoding, shape, training)
    with replacing_files(out, last="model.json") as draft:
        trained.save(draft)
    checkpoint.unlink()
    return trained


def _held_out(labels: np.ndarray, options: TrainOptions) -> list[int]:
    """The same share of each class, rounded down so that each class is also trained on."""
    generator = np.random.default_rng(options.seed)
    classes = [generator.permutation(np.flatnonzero(labels == c)) for c in np.unique(labels)]
    return sorted(int(n) for each in classes for n in each[: int(options.held_out * len(each))])


def _train(lessons: Lessons, options: TrainOptions, checkpoint: Path, key: str) -> list[float]:
    model = lessons.classifier.model
    optimizer = torch.optim.Adam(model.parameters(), lr=options.learning_rate)
    losses = _resume(checkpoint, key, model, optimizer) if checkpoint.exists() else []
    with tracker("Epochs") as update:
        for epoch in range(len(losses), options.epochs):
            update(epoch, options.epochs)
            losses.append(lessons.teach(optimizer, derived_seed(options.seed, epoch)))
            _save(checkpoint, key, model, optimizer, losses)
    return losses


def _save(
    path: Path, key: str, model: torch.nn.Module, optimizer: torch.optim.Adam, losses: list[float]
) -> None:
    tensors = training_state(model.state_dict(), optimizer)
    _CHECKPOINT.write(path, tensors, key=key, losses=json.dumps(losses))


def _continues(path: Path, key: str) -> bool:
    """Whether a checkpoint is there, and belongs to this run."""
    try:
        return _CHECKPOINT.read(path)[1].get("key") == key
    except InputError:
        return False


def _resume(
    path: Path, key: str, model: torch.nn.Module, optimizer: torch.optim.Adam
) -> list[float]:
    tensors, about = _CHECKPOINT.read(path)
    _require_same(about.get("key"), key, path.parent)
    model.load_state_dict(restore_training(tensors, optimizer))
    losses = json.loads(about["losses"])
    note(f"Resuming after epoch {len(losses)}.")
    return losses


def _require_same(found: object, expected: object, out: Path) -> None:
    if found != expected:
        raise InputError(
            f"{out} holds a model of other data or options. Choose another --out, or add "
            "--overwrite."
        )
