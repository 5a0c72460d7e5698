"""The text files of a graph data set in TU format. No pickle beside them is opened."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .text import read_text

logger = logging.getLogger(__name__)

Numbers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Table:
    """The numbers in a file, and the line of each row."""

    path: Path
    values: NDArray[np.float64]
    lines: Sequence[int]

    def where(self, row: int) -> str:
        """The file and line of a row."""
        return f"{self.path}, line {self.lines[row]}"

    def refuse(self, bad: NDArray[np.bool_] | np.bool_, problem: str) -> None:
        """Name the first bad row, if there is one."""
        if bad.any():
            row = int(bad.argmax())
            found = ", ".join(f"{value:.15g}" for value in self.values[row])
            raise InputError(f"{self.where(row)}: found {found:.60}. {problem}")

    def integers(self, width: int) -> Numbers:
        """The rows, which must be this many whole numbers each."""
        wanted = "one whole number" if width == 1 else f"{width} whole numbers"
        broken = ((self.values % 1 != 0) | (np.abs(self.values) > 2**53)).any(axis=1)
        self.refuse(broken | (self.values.shape[1] != width), f"Each line needs {wanted}.")
        return self.values.astype(np.int64).reshape(-1, width)


def read_table(path: Path) -> Table:
    """Rows of finite numbers. With semicolons or tabs between them, a comma is a decimal mark."""
    text = re.sub('["\u200b\ufeff]', "", read_text(path)).replace("\N{MINUS SIGN}", "-")
    if (";" in text or "\t" in text) and re.search(r"\d *[;\t] *[-+.,\d]", text):
        text = text.replace(",", ".")
    table = _read_regular(path, text) or _read_by_lines(path, text)
    table.refuse(~np.isfinite(table.values).all(axis=1), "Only finite numbers can be used.")
    return table


def _read_regular(path: Path, text: str) -> Table | None:
    """The usual file, read in bulk: each line has as many numbers, with commas between them."""
    if not (lines := text.rstrip().split("\n"))[0]:
        return None
    try:
        values = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    return Table(path, values, range(1, len(lines) + 1)) if len(values) == len(lines) else None


def _read_by_lines(path: Path, text: str) -> Table:
    rows, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not (cells := line.rstrip(",; \t\xa0").lstrip()):
            continue
        try:
            rows.append([float(cell) for cell in re.split(r"\s*[,;]\s*|\s+", cells)])
        except ValueError:
            if not rows and not re.search(r"(^|[,;\t])\s*[-+.]?\d", cells):
                logger.warning("%s, line %d: %.60r is skipped as a title.", path, number, cells)
                continue
            raise InputError(
                f"{path}, line {number}: found {cells!r:.60}. Give a number in every cell."
            ) from None
        lines.append(number)
        if len(rows[-1]) != len(rows[0]):
            raise InputError(
                f"{path}, line {number}: found {len(rows[-1])} numbers, but line {lines[0]} has "
                f"{len(rows[0])}. Give every line the same number."
            )
    return Table(path, np.array(rows).reshape(len(rows), -1 if rows else 0), lines)


def find_prefix(folder: Path) -> Path:
    """The path that all files of the data set begin with."""
    if not folder.is_dir():
        raise InputError(f"{folder}: this is no folder. Give the one that holds NAME_A.txt.")
    found = [path for place in (folder, folder / "raw") for path in place.glob("[!.]*_A.txt")]
    if len(found) != 1:
        names = " and ".join(sorted(str(path.relative_to(folder)) for path in found))
        raise InputError(
            f"{folder}: found {names or 'no NAME_A.txt, here or in raw/'}. Give the folder of one "
            "data set in TU format."
        )
    return found[0].with_name(found[0].name.removesuffix("_A.txt"))


def part(prefix: Path, kind: str) -> Path:
    """One file of the data set."""
    return prefix.with_name(f"{prefix.name}_{kind}.txt")


def read_optional(prefix: Path, kind: str, rows: int) -> Table | None:
    """A file with a row for each node, edge or graph, if it is there."""
    if not (path := part(prefix, kind)).exists():
        return None
    if len((table := read_table(path)).values) != rows:
        item = kind.partition("_")[0]
        raise InputError(
            f"{path}: found {len(table.values)} lines of numbers for {rows} {item}s. Give one for "
            f"each {item}."
        )
    return table


def read_owners(prefix: Path) -> Numbers:
    """The graph of each node, from 0."""
    table = read_table(part(prefix, "graph_indicator"))
    if not table.lines:
        raise InputError(f"{table.path}: the file is empty. Give each node's graph, one a line.")
    owner = table.integers(1)[:, 0]
    table.refuse(owner < 1, "TU files count graphs from 1.")
    gap = owner > np.unique(owner).searchsorted(owner) + 1
    table.refuse(gap, "A graph before that one has no node. Number the graphs without gaps.")
    return owner - 1


def edge_ends(table: Table, owner: Numbers) -> Numbers:
    """The ends of each edge in `NAME_A.txt`, from 0."""
    ends, nodes = table.integers(2) - 1, len(owner)
    outside = ((ends < 0) | (ends >= nodes)).any(axis=1)
    table.refuse(outside, f"The graph indicator has the nodes 1 to {nodes}. Use those.")
    u, v = ends.T
    table.refuse(owner[u] != owner[v], "These nodes are in two graphs. Check the graph indicator.")
    if not len(ends):
        logger.warning("%s: there are no edges.", table.path)
    return ends
