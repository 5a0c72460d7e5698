import errno
import json
import math
from dataclasses import dataclass
from pathlib import Path

import pytest

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import Format
from offprints.shared.io.spreadsheet import write_csv

SCORES = Format("test/scores", 2, ["offprints-shared"])


@dataclass
class Score:
    value: float
    source: Path


def test_a_result_is_strict_json_with_its_provenance(tmp_path):
    SCORES.write(tmp_path / "new" / "a.json", [Score(math.nan, Path("β.csv"))])
    document = json.loads((tmp_path / "new" / "a.json").read_text())
    assert (document["format"], document["version"]) == ("test/scores", 2)
    assert "offprints-shared" in document["provenance"]
    assert SCORES.read(tmp_path / "new" / "a.json") == [{"value": None, "source": "β.csv"}]


@pytest.mark.parametrize(
    ("writer", "message"),
    [(Format("test/scores", 3), "Upgrade"), (Format("test/other", 1), "test/other")],
)
def test_a_newer_or_a_foreign_format_is_refused(writer, message, tmp_path):
    writer.write(tmp_path / "a.json", 1)
    with pytest.raises(InputError, match=message):
        SCORES.read(tmp_path / "a.json")


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    SCORES.write(tmp_path / "a.json", 1)
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a.json") as draft:
        draft.write_text("{")
        raise KeyboardInterrupt
    assert SCORES.read(tmp_path / "a.json") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_a_failed_write_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(OSError) as failure, atomic_write(tmp_path / "a.json"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert failure.value.filename == str(tmp_path / "a.json")


def test_a_spreadsheet_runs_no_cell_of_ours(tmp_path):
    write_csv(tmp_path / "a.csv", ["=name", "n"], [["@sum", -1], ["\tx", "a-b"]])
    assert (tmp_path / "a.csv").read_text().splitlines() == ["'=name,n", "'@sum,-1", "'\tx,a-b"]


def test_a_full_disk_is_reported_with_one_file_name(tmp_path):
    with pytest.raises(OSError) as raised, atomic_write(tmp_path / "result"):
        raise OSError(errno.ENOSPC, "No space")
    assert str(raised.value).endswith(f"No space: {str(tmp_path / 'result')!r}")
