"""The queue of pairs that still need a label, for a terminal or a spreadsheet."""

import codecs
import random
import sys
from collections.abc import Sequence
from itertools import count, permutations
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write, naming_failures
from offprints.shared.progress import note

from .._adapters.labels import HEADER, label_rows, read_labels
from .._adapters.phrases import Labels, Pair, phrase_key
from .._method.thesaurus import Thesaurus

_KEYS = {"y": +1, "n": -1, "u": 0, "yes": +1, "no": -1, "unsure": 0}


def worth_labelling(
    thesaurus: Thesaurus, *, asked: Sequence[str], extra: int, seed: int
) -> tuple[list[Pair], list[Pair]]:
    """The flagged and the random pairs in an order that gives nothing away, and the random ones."""
    wanted = set(map(phrase_key, asked or thesaurus.phrases))
    if unknown := wanted - set(map(phrase_key, thesaurus.phrases)):
        raise InputError(f"--asked: {min(unknown)!r} has no embedding. Add it with `build`.")
    pairs = [pair for pair in permutations(thesaurus.phrases, 2) if phrase_key(pair[0]) in wanted]
    random.Random(seed).shuffle(pairs)
    random_pairs = pairs[:extra]
    chosen = {*thesaurus.flagged(), *random_pairs}
    pairs = [pair for pair in pairs if pair in chosen]
    random.Random(seed + 1).shuffle(pairs)
    return pairs, random_pairs


def answered(path: Path) -> dict[Pair, int]:
    """The labels in a file of answers. Any other CSV is refused, as lines will be appended."""
    if path.suffix != ".csv":
        raise InputError(f"--ask {path}: answers are saved as CSV. End the name in .csv.")
    lines = path.read_bytes().splitlines() if path.exists() else []
    if lines and lines[0].removeprefix(codecs.BOM_UTF8) != HEADER.strip().encode():
        raise InputError(
            f"{path}: its header is not {HEADER.strip()}, so no labels can be added. Move it away."
        )
    return read_labels(path) if any(map(bytes.strip, lines[1:])) else {}


def ask(pairs: Sequence[Pair], path: Path) -> None:
    """Put each pair that is not yet in the file to the user, and save each answer at once."""
    done = {tuple(map(phrase_key, pair)) for pair in answered(path)}
    pairs = [pair for pair in pairs if tuple(map(phrase_key, pair)) not in done]
    path.parent.mkdir(parents=True, exist_ok=True)
    for number, (asked, observed) in enumerate(pairs, 1):
        key = None
        while key not in _KEYS:
            note(
                f"[{number}/{len(pairs)}] Would someone who makes a text more {asked!r} be "
                f"expected to make it more {observed!r}? y(es), n(o), u(nsure) or q(uit)"
            )
            if (key := (sys.stdin.readline() or "q").strip().lower()) in ("q", "quit"):
                return
        add_labels({(asked, observed): _KEYS[key]}, path)


def write_queue(pairs: Sequence[Pair], folder: Path) -> Path:
    """Save pairs with empty labels, and never over a queue that someone has begun to fill in."""
    paths = (folder / f"queue{f'-{n}' if n > 1 else ''}.csv" for n in count(1))
    path = next(filter(_has_no_answers, paths))
    write_labels(dict.fromkeys(pairs), path)
    return path


def add_labels(labels: Labels, path: Path) -> None:
    """Append the labels that a file lacks. What it says stays, as a person may have edited it."""
    known = {tuple(map(phrase_key, pair)) for pair in answered(path)}
    new = {
        pair: label for pair, label in labels.items() if tuple(map(phrase_key, pair)) not in known
    }
    before = path.read_bytes() if path.exists() else b""
    opening = HEADER if not before else "" if before.endswith(b"\n") else "\n"
    with naming_failures(path), path.open("a", encoding="utf-8") as file:
        file.write(opening + label_rows(new))


def write_labels(labels: Labels | dict[Pair, None], path: Path) -> None:
    """Save a table that `read_labels` reads."""
    with atomic_write(path) as draft:
        draft.write_text(HEADER + label_rows(labels), encoding="utf-8")


def _has_no_answers(path: Path) -> bool:
    """Whether there is no such file, or it is a queue of ours that no one has written in."""
    if not path.exists():
        return True
    header, *rows = path.read_bytes().splitlines() or [b""]
    is_blank = all(row.endswith(b",") and row.count(b",") == 2 for row in rows)
    return is_blank and header == HEADER.strip().encode()
