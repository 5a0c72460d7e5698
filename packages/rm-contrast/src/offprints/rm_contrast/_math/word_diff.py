"""The difference between two texts, word by word. A word is what lies between white space."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby, zip_longest

from rapidfuzz.distance import Levenshtein

_WORD = re.compile(r"\S+\s*")


def word_distance(first: str, second: str) -> float:
    """The fewest words to insert, delete or replace, over the longer text's count: 0 to 1."""
    return Levenshtein.normalized_distance(first.split(), second.split())


def with_whitespace_of(text: str, original: str) -> str:
    """The text, with the original's leading and trailing white space, which a tokenizer sees."""
    return (
        original[: len(original) - len(original.lstrip())]
        + text.strip()
        + original[len(original.rstrip()) :]
    )


@dataclass(frozen=True)
class Step:
    """A word of the original, and the rewrite's word in its place, each with its trailing space."""

    old: str
    new: str

    @property
    def changed(self) -> bool:
        return self.old.rstrip() != self.new.rstrip()


def align(original: str, rewrite: str) -> list[Step]:
    """A shortest edit of the original into the rewrite. An absent word is the empty text."""
    old, new = _WORD.findall(original), _WORD.findall(rewrite)
    return [
        Step(*pair)
        for _, a, b, c, d in Levenshtein.opcodes(original.split(), rewrite.split()).as_list()
        for pair in zip_longest(old[a:b], new[c:d], fillvalue="")
    ]


def runs(steps: list[Step]) -> list[tuple[bool, list[int]]]:
    """Split the steps into runs of changed and of unchanged words, as (changed, positions)."""
    grouped = groupby(range(len(steps)), key=lambda position: steps[position].changed)
    return [(changed, list(positions)) for changed, positions in grouped]


def apply(steps: list[Step], undone: Collection[int]) -> str:
    """The rewrite, with the steps at some positions undone."""
    words = (step.old if at in undone else step.new for at, step in enumerate(steps))
    return "".join(word if word[-1].isspace() else f"{word} " for word in words if word).rstrip()
