"""From a file's bytes to text, whichever program saved it."""

import codecs
import logging
from pathlib import Path

from ..errors import InputError

logger = logging.getLogger(__name__)

# UTF-32 first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


def read_text(path: Path) -> str:
    """The text of a file, with every line ending as a line feed."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    text = _decode(raw, path)
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _decode(raw: bytes, path: Path) -> str:
    encoding = next((name for marks, name in _MARKS if raw.startswith(marks)), None)
    if encoding is None and raw[:2].count(0) == 1:  # UTF-16 without its mark.
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        problem = f"{path}, line {line}: this is not {error.encoding.upper()}"
        # Excel's plain CSV is Windows-1252. But a file with some true UTF-8 in it is a damaged one.
        legacy = raw.decode("cp1252", errors="replace")
        if encoding or "\ufffd" in legacy or not raw.decode(errors="ignore").isascii():
            raise InputError(f"{problem}. Save the file as UTF-8.") from error
        logger.warning(
            "%s, so it is read as Windows-1252. If that is wrong, save it as UTF-8.", problem
        )
        return legacy
