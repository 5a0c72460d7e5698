"""The work of `xgnncert train`: split, train with a checkpoint after each epoch, and test."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from offprints.shared.cli import note, tracker
from offprints.shared.errors import InputError
from offprints.shared.results import content_key, replacing

from ._classifier import VotingClassifier
from ._measure import measure_labels
from ._network import Encoding, Network, Trained, fitted_pgexplainer
from ._options import TrainOptions
from ._seeds import derived_seed
from ._training import Lessons
from ._tu import Collection

_CHECKPOINT_FORMAT = "xgnncert/checkpoint 1"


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
    (out / "model.json").unlink(missing_ok=True)  # Only now, so that a failure keeps an old model.
    trained.save(out)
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
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    for number, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{number}/{name}": value for name, value in state.items()}
    about = {"format": _CHECKPOINT_FORMAT, "key": key, "losses": json.dumps(losses)}
    with replacing(path) as draft:
        save_file(tensors, draft, about)


def _continues(path: Path, key: str) -> bool:
    """Whether a checkpoint is there, and belongs to this run."""
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("key") == key
    except (OSError, SafetensorError):
        return False


def _resume(
    path: Path, key: str, model: torch.nn.Module, optimizer: torch.optim.Adam
) -> list[float]:
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path}: this file is damaged. Add --overwrite to start anew.") from error
    _require_same((about.get("format"), about.get("key")), (_CHECKPOINT_FORMAT, key), path.parent)
    parts: dict[str, dict[str, Any]] = {}
    for name, value in load_file(path).items():
        owner, _, field = name.partition("/")
        parts.setdefault(owner, {})[field] = value
    model.load_state_dict(parts.pop("model"))
    state = {int(number): fields for number, fields in parts.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    losses = json.loads(about["losses"])
    note(f"Resuming after epoch {len(losses)}.")
    return losses


def _require_same(found: object, expected: object, out: Path) -> None:
    if found != expected:
        raise InputError(
            f"{out} holds a model of other data or options. Choose another --out, or add "
            "--overwrite."
        )
