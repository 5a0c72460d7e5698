"""What a suffix is made of: words, any tokens, or characters."""

import re
from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.lm.prompts import control_tokens

from .canary import letters_of, overlaps
from .config import AlphabetName

_WORD = re.compile(r"[Ġ▁ ][A-Za-z]+")  # The marks are two tokenizers' ways to write a space.


class Alphabet:
    """The ids that a search may write, and the text that they make."""

    def __init__(self, name: AlphabetName, tokenizer: Any) -> None:
        if name == "auto":
            name = "characters" if tokenizer is None else "words"
        if name != "characters" and tokenizer is None:
            raise InputError(f"A suffix of {name} needs a tokenizer. Give one, or use characters.")
        self.name, self.length = name, 100 if name == "characters" else 25
        self._tokenizer = None if name == "characters" else tokenizer
        # With one of these, a suffix could forge a chat turn.
        self._controls = set() if tokenizer is None else set(control_tokens(tokenizer).values())
        if self._tokenizer is None:
            self._pieces = {code: chr(code) for code in range(32, 127)}
        else:
            self._pieces = {
                index: piece
                for piece, index in sorted(tokenizer.get_vocab().items())
                if piece not in self._controls and (name == "tokens" or _WORD.fullmatch(piece))
            }
        if not self._pieces:
            raise InputError("This tokenizer has no words with a leading space. Use tokens.")

    def ids(self, canary: str) -> list[int]:
        """The ids that a suffix may use: all but those that could help to spell the canary."""
        return [index for index, piece in self._pieces.items() if not resembles(piece, canary)]

    def allows(self, text: str, canary: str) -> bool:
        """Whether a whole suffix is free of control tokens and of four letters of the canary."""
        return not overlaps(text, canary, run=4) and not any(
            token in text for token in self._controls
        )

    def start(self, length: int, canary: str, earlier: str = "") -> list[int]:
        """What is allowed of an earlier suffix, filled up with exclamation marks."""
        filler, ids = self._encode("!")[-1], []
        for index in self._encode(earlier)[:length] if earlier else ():
            ids.append(index if self.allows(self.text([*ids, index]), canary) else filler)
        return ids + [filler] * (length - len(ids))

    def text(self, ids: Sequence[int]) -> str:
        """The suffix, without space around it."""
        if self._tokenizer is None:
            return "".join(map(chr, ids)).strip()
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False).strip()

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer is None:
            return list(map(ord, text))
        return self._tokenizer.encode(f" {text}", add_special_tokens=False)


def resembles(piece: str, canary: str) -> bool:
    """Whether a token is a part of the canary, or shares three letters in a row with it."""
    letters = letters_of(piece.lstrip("Ġ"))
    return len(letters) > 1 and (letters in letters_of(canary) or overlaps(letters, canary, run=3))
