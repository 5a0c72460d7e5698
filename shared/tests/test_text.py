import gzip

import pytest

from offprints.shared.errors import InputError
from offprints.shared.io.text import open_text, read_text

TEXT = "żółć\nда 中\n\ufffd\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_language_comes_back_with_line_feeds(encoding, end, tmp_path):
    raw = TEXT.replace("\n", end).encode(encoding)
    (tmp_path / "a").write_bytes(raw)
    (tmp_path / "a.GZ").write_bytes(gzip.compress(raw))
    assert read_text(tmp_path / "a") == read_text(tmp_path / "a.GZ") == TEXT


def test_a_bad_byte_far_into_a_file_is_named_by_its_line(tmp_path):
    (tmp_path / "a").write_bytes(b"fine\n" * 9999 + "café".encode("cp1252"))
    with pytest.raises(InputError, match=r"line 10000: this is not UTF-8 text\. Save it as UTF-8"):
        read_text(tmp_path / "a")


def test_pieces_are_whole_lines_and_can_be_put_back(tmp_path):
    (tmp_path / "a").write_text("\n \none\ntwo\nthree")
    with open_text(tmp_path / "a") as reader:
        assert (reader.peek(), reader.line) == ("one\n", 3)
        piece = reader.read(1)
        assert (piece, reader.line) == ("one\ntwo\n", 5)
        reader.unread(piece)
        assert (reader.line, list(reader)) == (3, ["one\n", "two\n", "three"])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        read_text(tmp_path / "absent")
