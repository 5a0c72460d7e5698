"""Many graphs from a folder of TU-format text files."""

import logging
import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.records import read_text

from ._files import Loaded, both_ways

logger = logging.getLogger(__name__)


class _Rows:
    """The numbers in one of the files. With semicolons or tabs between them, a comma is decimal."""

    def __init__(self, path: Path, *, width: int | None, count: int | None = None) -> None:
        text = read_text(path).replace('"', "").replace("\N{MINUS SIGN}", "-")
        if re.search(r"\d *[;\t] *[-+.,\d]", text):
            text = text.replace(",", ".")
        self.path, self.lines, rows, whole = path, [], [], width is not None
        for number, line in enumerate(text.split("\n"), 1):
            if not (line := line.strip().rstrip(",; \t")):
                continue
            self.lines.append(number)
            cells = re.split(r"\s*[,;]\s*|\s+", line)
            try:
                row = [float(cell) for cell in cells]
            except ValueError:
                row = [math.nan] * len(cells)
            width = width or len(row)
            fits = all(abs(each) < 2**53 and not (whole and each % 1) for each in row)
            if len(row) != width or not fits:
                each = f"{width} whole number{'s' * (width > 1)}"
                raise InputError(
                    f"{self.where(-1)}: found {line!r:.60}. Each line needs "
                    f"{each if whole else 'equally many finite numbers'}, and there is no header."
                )
            rows.append(row)
        if count is not None and len(rows) != count:
            raise InputError(f"{path}: found {len(rows)} lines of numbers. Give {count}.")
        self.values = np.array(rows, np.int64 if whole else float).reshape(len(rows), width or 0)

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def refuse(self, bad: NDArray[np.bool_] | np.bool_, problem: str) -> None:
        if bad.any():
            raise InputError(f"{self.where(int(bad.argmax()))}: {problem}")


def read_folder(folder: Path) -> Loaded:
    """Features are the one-hot node labels, followed by any node attributes."""
    found = [path for place in (folder, folder / "raw") for path in place.glob("[!.]*_A.txt")]
    if not found and any(any(place.glob("ind.*.graph")) for place in (folder, folder / "raw")):
        raise InputError(
            f"{folder}: Planetoid's files are pickles, which can run code, so they are not read. "
            "Give CSV files, or use PyG's Planetoid from Python."
        )
    if len(found) != 1:
        raise InputError(
            f"{folder}: found {len(found)} files named NAME_A.txt, here or in raw/. Give the "
            "folder of one data set in TU format, or a file of edges."
        )

    def part(kind: str) -> Path:
        return found[0].with_name(f"{found[0].name.removesuffix('A.txt')}{kind}.txt")

    indicator, links = _Rows(part("graph_indicator"), width=1), _Rows(found[0], width=2)
    if not (nodes := len(indicator.lines)):
        raise InputError(f"{indicator.path}: the file is empty. Give each node's graph.")
    numbers, owner = np.unique(indicator.values[:, 0], return_inverse=True)
    indicator.refuse(numbers[owner] != owner + 1, "graphs must be numbered from 1, without gaps.")
    ends = links.values - 1
    links.refuse(((ends < 0) | (ends >= nodes)).any(axis=1), f"the nodes are 1 to {nodes}.")
    links.refuse(owner[ends[:, 0]] != owner[ends[:, 1]], "these nodes are in two graphs.")

    features, labels = [], None
    if part("node_labels").exists():
        kinds = _classes(_Rows(part("node_labels"), width=1, count=nodes))
        features.append((kinds[:, None] == np.arange(kinds.max() + 1)).astype(float))
    if part("node_attributes").exists():
        features.append(_Rows(part("node_attributes"), width=None, count=nodes).values)
    if part("graph_labels").exists():
        labels = _classes(_Rows(part("graph_labels"), width=1, count=len(numbers)))
    if not len(ends):
        logger.warning("%s: there are no edges.", links.path)
    edges, _ = both_ways(ends, np.ones(len(ends)), links.where)
    joined = np.hstack(features) if features else None
    return Loaded(nodes, edges, features=joined, labels=labels, owner=owner)


def _classes(rows: _Rows) -> NDArray[np.int64]:
    return np.unique(rows.values[:, 0], return_inverse=True)[1]
