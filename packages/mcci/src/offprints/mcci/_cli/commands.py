"""The work of `train`, `self-test` and `predict`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.image_sets import class_name
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.progress import tracker
from offprints.shared.torch_utils import tensor_digest

from .._adapters.images import LabelledImages
from .._adapters.spool import spooled
from .._method.classifier import map_batches
from .._method.config import Reference, Trigger
from .._method.load import save_classifier
from .._method.model import MCCI
from .._method.self_test import ARMS, Experiment, SelfTest, held_out, judge
from .._method.suspects import Suspects, find_suspects
from .._method.trainer import Trainer
from .report import TRAIN, describe_suspects, save_suspects
from .training_run import TrainingRun

logger = logging.getLogger(__name__)

_STORED = ("model.json", "model.safetensors", "suspects.html")


def run_training(
    run: TrainingRun,
    pictures: LabelledImages,
    out: Path,
    *,
    clean: Tensor | None,
    reference: Reference,
    retrain: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Train, list the suspects, retrain without them if asked to, and store the export."""
    key = content_key(
        run.key, reference, retrain, None if clean is None else tensor_digest([clean])
    )
    if overwrite:
        run.delete_unfinished()
    elif any((out / name).exists() for name in ("train.json", "suspects.json", *_STORED)):
        finished = TRAIN.read(out / "train.json") if (out / "train.json").exists() else {}
        if finished.get("key") != key:
            raise InputError(
                f"{out} holds the result of other images or options. Choose another --out, or add "
                "--overwrite."
            )
        if all((out / name).exists() for name in _STORED):
            return finished
    pixels, labels, model = pictures.pixels, pictures.labels, run.model._copy(defended=True)
    features = run.encode(pixels) if model.frozen else None
    losses = run.train("Training", Trainer(model, pictures, None, run.config, features))
    suspects = find_suspects(pictures, model=model)
    unexported = _logits(model, model.semantic.head, pixels, features)
    unexported += map_batches(model, pixels, model.indication)
    if retrained := retrain and suspects.alarm:
        model, keep = run.model._copy(defended=False), ~suspects.flagged
        kept_features = None if features is None else features[keep]
        rows = keep.nonzero()[:, 0]
        batches = (pixels[part] for part in rows.split(64))
        kept = spooled(batches, len(rows), pixels.shape[1:], np.uint8)
        run.train("Retraining", Trainer(model, kept, labels[keep], run.config, kept_features))
    plain = model.export(clean, reference=reference)
    exported = _logits(model, plain.get_submodule("head"), pixels, features)
    result = {
        "key": key,
        "classes": pictures.classes,
        "image_size": pictures.side,
        "recipe": asdict(run.config),
        "reference": None if retrained else reference,
        "retrained": retrained,
        "losses": losses,
        "own_spectrum": _agreement(unexported, labels, suspects),
        "exported": _agreement(exported, labels, suspects),
        "suspects": describe_suspects(suspects, pictures),
    }
    with replacing_files(out, last="model.json") as draft:
        save_suspects(suspects, pictures, draft)
        TRAIN.write(draft / "train.json", result)
        save_classifier(plain, run.spec, pictures.classes, pictures.side, draft)
    run.delete_unfinished()
    return result


def _logits(model: MCCI, head: torch.nn.Module, pixels: Tensor, features: Tensor | None) -> Tensor:
    if features is not None:
        return map_batches(model, features, head)
    with tracker("Checking") as update:
        return map_batches(
            model, pixels, lambda batch: head(model.semantic.features(batch)), progress=update
        )


def _agreement(logits: Tensor, labels: Tensor, suspects: Suspects) -> dict[str, float | None]:
    """The shares of the flagged and the other training images that are given their label."""
    agrees = (logits.argmax(dim=1) == labels).double()
    return {
        "flagged": float(agrees[suspects.flagged].mean()) if suspects.alarm else None,
        "others": float(agrees[~suspects.flagged].mean()),
    }


def run_self_test(
    run: TrainingRun, pictures: LabelledImages, trigger: Trigger, target: str | None, rate: float
) -> SelfTest:
    """Run the self-test. Each finished arm is cached in --out, so that a later run skips it."""
    if target not in (None, *pictures.classes):
        raise InputError(f"--target {target} is no class. Give one such as {pictures.classes[0]}.")
    attack = trigger, pictures.classes.index(target) if target else 0, rate
    cache = Cache(run.unfinished.with_name("cache")) if run.unfinished else None
    results: dict[str, Any] = {arm: cache and cache.get((run.key, attack, arm)) for arm in ARMS}
    if missing := [arm for arm in ARMS if not results[arm]]:
        experiment = Experiment(
            run.model, pictures.pixels, pictures.labels, *attack, run.config, run.encode
        )
        for arm in missing:
            with tracker(f"Training the {arm} model") as update:
                results[arm] = experiment.run(arm, update)
            if cache:
                cache.put((run.key, attack, arm), results[arm])
    run.delete_unfinished()
    truth = pictures.labels[held_out(pictures.labels, run.config.seed)]
    return judge(list(results.values()), truth, attack[1])


def run_prediction(
    plain: Any, names: list[str], pixels: Tensor, labels: list[Any]
) -> dict[str, Any]:
    """Each image's class, and the accuracy if all of them have labels that the model knows."""
    with tracker("Predicting") as update:
        best = map_batches(plain, pixels, progress=update).softmax(dim=1).max(dim=1)
    predicted = [plain.classes[number] for number in best.indices.tolist()]
    given = ["" if label is None else class_name(label) for label in labels]
    right = sum(class_name(a) == b for a, b in zip(predicted, given, strict=True))
    unknown = set(given) - set(map(class_name, plain.classes))
    if unknown and unknown != set(given):
        logger.warning("there is no accuracy, as %r is no class of the model.", min(unknown))
    rows = zip(names, predicted, best.values.tolist(), strict=True)
    return {
        "accuracy": None if unknown else right / len(predicted),
        "images": [{"file": f, "class": name, "probability": p} for f, name, p in rows],
    }
