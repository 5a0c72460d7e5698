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

from .._adapters.seeds import derived_seed
from .._math.holdout import held_out
from .._method.classifier import VotingClassifier
from .._method.evaluation import measure_labels
from .._method.training import TrainingSet
from .inputs import GraphDataset
from .load import Encoding, Network, TrainedModel, fitted_pgexplainer
from .options import TrainOptions

_CHECKPOINT = TensorFormat("xgnncert/checkpoint", 1, "Add --overwrite to start anew.")


def run_training(
    dataset: GraphDataset,
    options: TrainOptions,
    out: Path,
    device: torch.device,
    dtype: str,
    *,
    fixed_features: bool,
    max_nodes: int,
    overwrite: bool,
) -> TrainedModel:
    """Train the model that these options describe, or resume its training, and save it."""
    encoding, key = Encoding.of(dataset), content_key(dataset.key, options)
    if dtype != "float32":  # Which leaves the keys of release 0.1 as they were.
        key = content_key(key, dtype)
    if fixed_features:
        key = content_key(key, "fixed features")
    shape = {"layer": options.layer, "width": options.width, "depth": options.depth}
    classifier = VotingClassifier(
        Network(encoding.features, len(encoding.classes), **shape, seed=options.seed).to(
            device, getattr(torch, dtype)
        ),
        groups=options.groups,
        padding=options.padding,
        hash=options.hash,
        seed=options.seed,
        max_nodes=max_nodes,
        fixed_features=fixed_features,
    )
    graphs = encoding.graphs(dataset, range(len(dataset)), classifier)
    if (out / "model.json").exists() and not overwrite:
        finished = TrainedModel.load(out, max_nodes=max_nodes)
        _check_same_run(finished.training.get("key"), key, out)
        return finished
    test_numbers = held_out(
        np.array([int(graph["y"]) for graph in graphs]), options.held_out, options.seed
    )
    train_graphs = [
        graphs[number] for number in np.setdiff1d(range(len(graphs)), test_numbers).tolist()
    ]
    training_set = TrainingSet.of(
        classifier, train_graphs, options.hybrids, options.batch_size, balance=options.balance
    )
    checkpoint = out / "checkpoint.safetensors"
    if overwrite and not _is_resumable(checkpoint, key):
        checkpoint.unlink(missing_ok=True)
    losses = _train(training_set, options, checkpoint, key)
    training = {
        "key": key,
        "data": dataset.name,
        "options": asdict(options),
        "fixed_features": fixed_features,
        "graphs": len(train_graphs),
        "held_out": test_numbers,
        "losses": losses,
        "test": asdict(measure_labels(classifier, [graphs[n] for n in test_numbers]))
        if test_numbers
        else None,
    }
    order = np.random.default_rng(options.seed).permutation(len(train_graphs))
    with_edges = [
        train_graphs[number] for number in order if len(training_set.graphs[number].edges)
    ]
    pgexplainer = fitted_pgexplainer(classifier, with_edges, options.seed) if with_edges else None
    trained = TrainedModel(classifier, pgexplainer, encoding, shape, training)
    with replacing_files(out, last="model.json") as draft:
        trained.save(draft)
    checkpoint.unlink()
    return trained


def _train(
    training_set: TrainingSet, options: TrainOptions, checkpoint: Path, key: str
) -> list[float]:
    model = training_set.classifier.model
    optimizer = torch.optim.Adam(model.parameters(), lr=options.learning_rate)
    losses = _load_checkpoint(checkpoint, key, model, optimizer) if checkpoint.exists() else []
    with tracker("Epochs") as update:
        for epoch in range(len(losses), options.epochs):
            update(epoch, options.epochs)
            losses.append(training_set.train_epoch(optimizer, derived_seed(options.seed, epoch)))
            _save_checkpoint(checkpoint, key, model, optimizer, losses)
    return losses


def _save_checkpoint(
    path: Path, key: str, model: torch.nn.Module, optimizer: torch.optim.Adam, losses: list[float]
) -> None:
    tensors = training_state(model.state_dict(), optimizer)
    _CHECKPOINT.write(path, tensors, key=key, losses=json.dumps(losses))


def _is_resumable(path: Path, key: str) -> bool:
    """Whether a checkpoint is there, and belongs to this run."""
    try:
        return _CHECKPOINT.read(path)[1].get("key") == key
    except InputError:
        return False


def _load_checkpoint(
    path: Path, key: str, model: torch.nn.Module, optimizer: torch.optim.Adam
) -> list[float]:
    tensors, metadata = _CHECKPOINT.read(path)
    _check_same_run(metadata.get("key"), key, path.parent)
    model.load_state_dict(restore_training(tensors, optimizer))
    losses = json.loads(metadata["losses"])
    note(f"Resuming after epoch {len(losses)}.")
    return losses


def _check_same_run(found: object, expected: object, out: Path) -> None:
    if found != expected:
        raise InputError(
            f"{out} holds a model of other data or options. Choose another --out, or add "
            "--overwrite."
        )
