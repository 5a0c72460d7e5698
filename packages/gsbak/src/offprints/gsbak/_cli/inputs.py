"""The images of an audit, with their true labels if a table gives them."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.images import read_image
from offprints.shared.io.records import read_records
from offprints.shared.progress import note

from .._adapters.load import Classifier
from .options import Options


@dataclass(frozen=True)
class Sample:
    """An image's path within its folder, its 8-bit pixels as the model sees them, and its goal."""

    name: str
    pixels: Tensor
    labels: list[int] | None
    targets: list[int] | None


def read_samples(
    folder: Path,
    paths: list[Path],
    others: list[Path],
    table: Path | None,
    classifier: Classifier,
    options: Options,
) -> list[Sample]:
    """Read all images now, so that a bad one stops the audit before it costs anything."""
    targets = [classifier.class_number(text, "--targets") for text in options.targets]
    if len(set(targets)) < len(targets):
        raise InputError("--targets names a class twice. Give distinct classes.")
    if classifier.multilabel and table is None and not targets:
        raise InputError(f"{classifier.name} is a multi-label model. Give --labels or --targets.")
    names = [path.relative_to(folder).as_posix() for path in paths]
    labels = _read_labels(table, names, classifier) if table else {}
    samples = []
    for name, path in zip(names, paths, strict=True):
        truth = labels.get(name)
        most = len(classifier.classes) - (len(truth) if truth and not targets else 1)
        if options.k > most:
            raise InputError(f"--k is {options.k}, but {name} has only {most} other classes.")
        samples.append(Sample(name, classifier.pixels(read_image(path)), truth, targets or None))
    if others := [path for path in others if not (table and path.samefile(table))]:
        note(f"Files left out as no images: {len(others)}, such as {others[0].name}.")
    return samples


def _read_labels(table: Path, names: list[str], classifier: Classifier) -> dict[str, list[int]]:
    known, labels = {_normalised_path(name): name for name in names}, defaultdict(set)
    for record in read_records(table, required=["file", "label"]):
        file, label = record.fields["file"], record.fields["label"]
        if (name := known.get(_normalised_path(str(file)))) is None:
            raise InputError(
                f"{record.where}: {file!r:.80} is not among the images. Give its path within "
                f"--images, such as {names[0]!r}."
            )
        for value in label if isinstance(label, list) else [label]:
            text = re.sub(r"^(\d+)[.,]0$", r"\1", str(value).strip())  # As a spreadsheet writes it.
            labels[name].add(classifier.class_number(text, record.where))
    if missing := [name for name in names if name not in labels]:
        raise InputError(f"{table}: {missing[0]} has no label. Add a row, or remove the image.")
    return {name: sorted(numbers) for name, numbers in labels.items()}


def _normalised_path(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/").removeprefix("./"))
