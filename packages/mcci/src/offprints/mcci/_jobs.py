"""The work of `train`, `self-test` and `predict`, between the images and the report."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.progress import tracker

from ._classifier import over_batches
from ._folder import Pictures
from ._model import MCCI
from ._names import Reference, Trigger
from ._report import TRAIN, describe_suspects, save_suspects
from ._self_test import ARMS, SelfTest, Trial, judge
from ._stored import save_classifier
from ._suspects import Suspects, find_suspects
from ._training import Course
from ._workshop import Workshop, digest

logger = logging.getLogger(__name__)

_STORED = ("model.json", "model.safetensors", "suspects.html")


def run_training(
    shop: Workshop,
    pictures: Pictures,
    out: Path,
    *,
    clean: Tensor | None,
    reference: Reference,
    retrain: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Train, list the suspects, retrain without them if asked to, and store the export."""
    key = content_key(shop.key, reference, retrain, None if clean is None else digest(clean))
    if overwrite:
        shop.tidy()
    elif any((out / name).exists() for name in ("train.json", "model.json", "model.safetensors")):
        finished = TRAIN.read(out / "train.json") if (out / "train.json").exists() else {}
        if finished.get("key") != key:
            raise InputError(
                f"{out} holds a model of other images or options. Choose another --out, or add "
                "--overwrite."
            )
        if all((out / name).exists() for name in _STORED):
            return finished
    pixels, labels, model = pictures.pixels, pictures.labels, shop.model._copy(defended=True)
    features = shop.encode(pixels) if model.frozen else None
    losses = shop.train("Training", Course(model, pixels, labels, shop.recipe, features))
    suspects = find_suspects(pixels, labels, model=model)
    own = _logits(model, model.semantic.head, pixels, features)
    own += over_batches(model, pixels, model.indication)
    if retrained := retrain and suspects.alarm:
        model, keep = shop.model._copy(defended=False), ~suspects.flagged
        known = None if features is None else features[keep]
        shop.train("Retraining", Course(model, pixels[keep], labels[keep], shop.recipe, known))
    plain = model.export(clean, reference=reference)
    exported = _logits(model, plain.get_submodule("head"), pixels, features)
    result = {
        "key": key,
        "classes": pictures.classes,
        "image_size": pictures.side,
        "recipe": asdict(shop.recipe),
        "reference": None if retrained else reference,
        "retrained": retrained,
        "losses": losses,
        "own_spectrum": _agreement(own, labels, suspects),
        "exported": _agreement(exported, labels, suspects),
        "suspects": describe_suspects(suspects, pictures),
    }
    with replacing_files(out, last="model.json") as draft:
        save_suspects(suspects, pictures, draft)
        TRAIN.write(draft / "train.json", result)
        save_classifier(plain, shop.blueprint, pictures.classes, pictures.side, draft)
    shop.tidy()
    return result


def _logits(model: MCCI, head: torch.nn.Module, pixels: Tensor, features: Tensor | None) -> Tensor:
    if features is not None:
        return over_batches(model, features, head)
    with tracker("Checking") as update:
        return over_batches(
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
    shop: Workshop, pictures: Pictures, trigger: Trigger, target: str | None, rate: float
) -> SelfTest:
    """The self-test, of which each finished arm is kept for a later run."""
    if target not in (None, *pictures.classes):
        raise InputError(f"--target {target} is no class. Give one such as {pictures.classes[0]}.")
    attack = trigger, pictures.classes.index(target) if target else 0, rate
    cache = Cache(shop.scratch.with_name("cache")) if shop.scratch else None
    results: dict[str, Any] = {arm: cache and cache.get((shop.key, attack, arm)) for arm in ARMS}
    if missing := [arm for arm in ARMS if not results[arm]]:
        trial = Trial(
            shop.model, pictures.pixels, pictures.labels, *attack, shop.recipe, shop.encode
        )
        for arm in missing:
            with tracker(f"Training the {arm} model") as update:
                results[arm] = trial.run(arm, update)
            if cache:
                cache.put((shop.key, attack, arm), results[arm])
    shop.tidy()
    return judge(*results.values())


def run_prediction(plain: Any, pictures: Pictures) -> dict[str, Any]:
    """Each image's class, and the accuracy if all of them lie in folders named for classes."""
    with tracker("Predicting") as update:
        best = over_batches(plain, pictures.pixels, progress=update).softmax(dim=1).max(dim=1)
    predicted = [plain.classes[number] for number in best.indices.tolist()]
    right = sum(a == b for a, b in zip(predicted, pictures.subfolders, strict=True))
    labelled = set(pictures.classes) <= set(plain.classes)
    if not labelled and set(pictures.classes) & set(plain.classes):
        other = min(set(pictures.classes) - set(plain.classes))
        logger.warning("there is no accuracy, as the subfolder %r is no class of the model.", other)
    rows = zip(pictures.names, predicted, best.values.tolist(), strict=True)
    return {
        "accuracy": right / len(predicted) if labelled else None,
        "images": [{"file": f, "class": name, "probability": p} for f, name, p in rows],
    }
