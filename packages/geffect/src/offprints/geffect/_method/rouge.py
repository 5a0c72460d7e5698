"""ROUGE-L recall in any script. On ASCII text it is `rouge_score`'s, which TOFU uses."""

import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Literal

from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer, Tokenizer

# Scripts that put no spaces between words, as the names of their characters begin.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_STEMMER = DefaultTokenizer(use_stemmer=True)


def rouge_l_recall(answer: str, generated: str) -> float:
    """The longest common subsequence's share of the answer's words, or symbols if it has none."""
    tokenizer = _Words() if _Words().tokenize(answer) else _Symbols()
    return RougeScorer(["rougeL"], tokenizer=tokenizer).score(answer, generated)["rougeL"].recall


class _Words(Tokenizer):
    """Words in lower case, the ASCII ones stemmed. In an unspaced script, each character is one."""

    def tokenize(self, text: str) -> list[str]:
        return list(self._words(unicodedata.normalize("NFKC", text).casefold()))

    def _words(self, text: str) -> Iterator[str]:
        for kind, characters in groupby(text, _kind):
            word = "".join(characters)
            if kind == "unspaced":
                yield from word
            elif kind == "spaced":
                yield from _STEMMER.tokenize(word) if word.isascii() else [word]


class _Symbols(Tokenizer):
    def tokenize(self, text: str) -> list[str]:
        return list("".join(unicodedata.normalize("NFKC", text).split()))


@cache
def _kind(character: str) -> Literal["spaced", "unspaced", "separator"]:
    if unicodedata.category(character)[0] not in "LMN":  # Letters, marks and numbers.
        return "separator"
    return "unspaced" if unicodedata.name(character, "").startswith(_UNSPACED) else "spaced"
