"""The classifier of an audit, and its images with any true labels."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.cli.user_code import load_function
from offprints.shared.devices import choose_device
from offprints.shared.errors import InputError
from offprints.shared.io.image_sets import ImageSet
from offprints.shared.io.records import read_records
from offprints.shared.progress import note

from .._adapters.deployed import from_function, from_onnx
from .._adapters.load import Classifier, load_classifier
from .options import ModelFlags, Options


@dataclass(frozen=True)
class Sample:
    """An image's path within its folder, its 8-bit pixels as the model sees them, and its goal."""

    name: str
    pixels: Tensor
    labels: list[int] | None
    targets: list[int] | None


def load_model(flags: ModelFlags, pictures: ImageSet, size: int | None) -> Classifier:
    """The classifier that the flags name."""
    name = flags.function or flags.model or ""
    if not (flags.function or flags.is_onnx):
        trust = flags.trust_remote_code
        return load_classifier(name, size, flags.device, dtype=flags.dtype, trust_remote_code=trust)
    example = next(iter(pictures)).read()
    if flags.is_onnx:
        return from_onnx(
            Path(name), example, size=size, mean=flags.mean, std=flags.std, scores=flags.scores
        )
    return from_function(
        name,
        load_function(name, "--function"),
        example,
        size=size,
        scores=flags.scores,
        device=choose_device(flags.device or "cpu", dtype=flags.dtype),
        dtype=getattr(torch, flags.dtype),
    )


def read_samples(
    pictures: ImageSet,
    table: Path | None,
    classifier: Classifier,
    options: Options,
    *,
    own_labels: bool,
) -> list[Sample]:
    """Read all images now, so that a bad one stops the audit before it costs anything."""
    targets = [classifier.class_number(text, "--targets") for text in options.targets]
    if len(set(targets)) < len(targets):
        raise InputError("--targets names a class twice. Give distinct classes.")
    labels = {}
    if table:
        labels = _read_labels(table, pictures.names, classifier)
    elif own_labels:
        labels = _own_labels(pictures, classifier)
    if classifier.multilabel and not labels and not targets:
        raise InputError(f"{classifier.name} is a multi-label model. Give --labels or --targets.")
    pixels = pictures.map(lambda image: classifier.pixels(image.read()), torch.get_num_threads())
    samples = []
    for name, image in zip(pictures.names, pixels, strict=True):
        truth = labels.get(name)
        most = len(classifier.classes) - (len(truth) if truth and not targets else 1)
        if options.k > most:
            raise InputError(f"--k is {options.k}, but {name} has only {most} other classes.")
        samples.append(Sample(name, image, truth, targets or None))
    if others := [path for path in pictures.left_out if not (table and path.samefile(table))]:
        note(f"Files left out as no images: {len(others)}, such as {others[0].name}.")
    return samples


def _own_labels(pictures: ImageSet, classifier: Classifier) -> dict[str, list[int]]:
    """The labels that come with the images."""
    names, count = pictures.class_names or [], len(classifier.classes)
    if len(names) == count and classifier.classes == [str(number) for number in range(count)]:
        classifier = replace(classifier, classes=names)  # The data set names the model's outputs.
    labels = {}
    for name, row, label in zip(pictures.names, pictures.rows, pictures.labels, strict=True):
        if label in (None, []):
            raise InputError(f"{row.where}: the image has no label. Give it one, or remove it.")
        labels[name] = sorted(_class_numbers(label, classifier, row.where))
    return labels


def _class_numbers(label: object, classifier: Classifier, where: str) -> set[int]:
    """The classes of a label, or of a list of them. A spreadsheet may write 3 as 3.0."""
    values = label if isinstance(label, list) else [label]
    texts = (re.sub(r"^(\d+)[.,]0$", r"\1", str(value).strip()) for value in values)
    return {classifier.class_number(text, where) for text in texts}


def _read_labels(table: Path, names: list[str], classifier: Classifier) -> dict[str, list[int]]:
    known, labels = {_normalised_path(name): name for name in names}, defaultdict(set)
    for record in read_records(table, required=["file", "label"]):
        file, label = record.fields["file"], record.fields["label"]
        if (name := known.get(_normalised_path(str(file)))) is None:
            raise InputError(
                f"{record.where}: {file!r:.80} is not among the images. Give its path within "
                f"--images, such as {names[0]!r}."
            )
        labels[name] |= _class_numbers(label, classifier, record.where)
    if missing := [name for name in names if name not in labels]:
        raise InputError(f"{table}: {missing[0]} has no label. Add a row, or remove the image.")
    return {name: sorted(numbers) for name, numbers in labels.items()}


def _normalised_path(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/").removeprefix("./"))
