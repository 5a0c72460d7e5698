"""Damaged files are read or refused in one line, and never crash a reader."""

import shutil
from pathlib import Path

from offprints.gsbak import Result
from testkit.fuzz import assert_reads_or_refuses


def test_a_stored_result(tmp_path):
    path = shutil.copy(Path(__file__).with_name("fast-v1.safetensors"), tmp_path)
    assert_reads_or_refuses(lambda: Result.load(path), path, 700)
