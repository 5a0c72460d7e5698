"""Users' text, from a file, a gzip file or a pipe: UTF-8, or UTF-16 with a byte order mark."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..errors import InputError

# Bytes that cannot be decoded become NUL, which no text holds, so that one check finds their line.
codecs.register_error("offprints.nul", lambda error: ("\0", getattr(error, "end", 0)))


def is_pipe(path: Path) -> bool:
    """Whether it can be read only once. "-" is standard input."""
    return str(path) in ("-", "/dev/stdin") or path.is_fifo()


def source_name(path: Path) -> str:
    """What messages call a path."""
    return "standard input" if str(path) == "-" else str(path)


def content_suffix(path: Path) -> str:
    """The suffix that gives a file's kind, in lower case: ".csv" for "a.CSV" and for "a.csv.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


class TextReader:
    """Gives text in which every line ends with a line feed, and counts the lines.

    Attributes:
        name: What messages call the source.
        line: The number of the line that is read next, from 1.
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self.name, self.line = name, 1
        self._file, self._unread = file, io.StringIO()

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")

    def readline(self, limit: int = -1) -> str:
        """The next line, or its first `limit` characters. It is empty at the end."""
        return self._checked(self._unread.readline(limit) or self._file.readline(limit))

    def read(self, size: int = -1) -> str:
        """Whole lines of about `size` characters, or all the rest."""
        text = self._checked(self._unread.read() + self._file.read(size))
        return text if text.endswith("\n") else text + self.readline()

    def peek(self) -> str:
        """Skip blank lines, and give the next one without using it up. It is empty at the end."""
        self.unread(line := next((line for line in self if line.strip()), ""))
        return line

    def unread(self, text: str) -> None:
        """Put text back, to be read again."""
        self.line -= text.count("\n")
        self._unread = io.StringIO(text + self._unread.read())

    def _checked(self, text: str) -> str:
        if "\0" in text:
            line = self.line + text.count("\n", 0, text.index("\0"))
            raise InputError(f"{self.name}, line {line}: this is not UTF-8 text. Save it as UTF-8.")
        self.line += text.count("\n")
        return text.removesuffix("\x1a")  # The end-of-file mark that DOS's `copy` appends.


@contextmanager
def open_text(path: Path) -> Generator[TextReader]:
    """Read a file a piece at a time. A name that ends in .gz is unpacked, and "-" is stdin."""
    with ExitStack() as stack:
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        try:
            raw: Any = sys.stdin.buffer if str(path) == "-" else opener(path, "rb")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from error
        try:
            if str(path) != "-":
                stack.enter_context(raw)
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            file = io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", "offprints.nul")
            stack.callback(file.detach)  # Or it would close standard input.
            yield TextReader(file, source_name(path))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path}: this is no whole gzip file. Fetch it again.") from error


def read_text(path: Path) -> str:
    """All the text of a file, with every line ending as a line feed."""
    with open_text(path) as reader:
        return reader.read()
