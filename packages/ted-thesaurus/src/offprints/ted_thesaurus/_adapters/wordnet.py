"""A semantic thesaurus from WordNet's adjectives. It is thin: most pairs get no label."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.text import read_text

from .phrases import Pair, phrase_key


@dataclass(frozen=True)
class _Synset:
    words: list[str]
    links: dict[str, list[str]]  # By WordNet's symbol, the offsets of other synsets.


def wordnet_labels(phrases: Iterable[str], path: Path | str) -> dict[Pair, int]:
    """Label related adjectives +1 and opposed ones -1, in both orders and over all their senses.

    Synonyms and the links similar-to and see-also are related. Antonyms are opposed, and so is
    whatever is similar to one of them, against the other. A pair that is both gets 0.

    Args:
        phrases: Those to label.
        path: WordNet's file `data.adj`, or its folder.
    """
    synsets = _read(Path(path) / "data.adj" if Path(path).is_dir() else Path(path))
    spelling = {phrase_key(phrase): phrase for phrase in phrases}
    votes = defaultdict(set)
    for offset, synset in synsets.items():
        links = synset.links
        opposed = [*links["!"], *(far for near in links["&"] for far in synsets[near].links["!"])]
        for label, others in ((+1, [offset, *links["&"], *links["^"]]), (-1, opposed)):
            words = [spelling[word] for word in synset.words if word in spelling]
            related = [
                spelling[w] for other in others for w in synsets[other].words if w in spelling
            ]
            for first, second in product(words, related):
                votes[first, second].add(label)
                votes[second, first].add(label)
    return {pair: sum(signs) for pair, signs in sorted(votes.items()) if pair[0] != pair[1]}


def _read(path: Path) -> dict[str, _Synset]:
    synsets = {}
    advice = "Give WordNet's data.adj, or its folder."
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip() and not line.startswith(" "):  # The licence is indented.
            try:
                offset, _, _, count, *rest = line.partition("|")[0].split()
                end = 2 * int(count, 16)
                words = [
                    phrase_key(word.partition("(")[0].replace("_", " ")) for word in rest[:end:2]
                ]
                links = defaultdict(list)
                for start in range(end + 1, end + 1 + 4 * int(rest[end]), 4):
                    symbol, target, part_of_speech, _ = rest[start : start + 4]
                    links[symbol] += [target] if part_of_speech in "as" else []
            except (ValueError, IndexError):
                raise InputError(f"{path}, line {number}: this is no synset. {advice}") from None
            synsets[offset] = _Synset(words, links)
    targets = {
        linked for synset in synsets.values() for mark in "!&^" for linked in synset.links[mark]
    }
    if not synsets or targets - synsets.keys():
        raise InputError(f"{path}: this is empty or cut short. {advice}")
    return synsets
