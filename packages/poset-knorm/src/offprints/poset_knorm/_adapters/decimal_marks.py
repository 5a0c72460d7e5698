"""Whether numbers such as 1.234 may have been misread. It can only refuse, and changes no count."""

from collections.abc import Hashable
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.records.chunks import pc

from .columns import has_byte, texts_in

_OTHER = {".": ",", ",": "."}


class DecimalMarks:
    """Collects what the columns of numbers show about their decimal mark."""

    def __init__(self) -> None:
        self._shown: set[str] = set()  # The marks that can only be decimal in some cell.
        self._doubtful: dict[
            str, Hashable
        ] = {}  # For each mark, a column in which it may be either.
        self._decimals = "."

    def see(self, column: Hashable, cells: Any, decimals: str) -> None:
        """Take some cells, in which the marks in `decimals` were read as decimal."""
        self._decimals, texts = decimals, texts_in(cells)
        if texts is None or (decimals == "." and not has_byte(texts, ",")):
            return
        for mark, other in _OTHER.items():
            if (decimals != "." and mark in self._shown) or not has_byte(texts, mark):
                continue
            if _any_match(texts, rf"^\s*[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}\s*$"):
                self._doubtful.setdefault(mark, column)
            before = rf"(^\s*[+-]?0?|\d{{4}}|[{other}]\d{{3}})"
            if _any_match(texts, rf"[{mark}](\d\d?|\d{{4,}})\s*$|{before}[{mark}]\d+\s*$"):
                self._shown.add(mark)

    def check(self) -> None:
        """Refuse if no other cell bears the reading out, or if one speaks against it."""
        for mark, column in self._doubtful.items():
            if "," in self._shown if self._decimals == "." else mark not in self._shown:
                raise InputError(
                    f"The column {column!r} has numbers in which {mark!r} could be the decimal "
                    "mark or stand between thousands. Give the mark as `decimal` (--decimal)."
                )


def _any_match(texts: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())
