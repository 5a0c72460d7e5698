"""Damaged files are read or refused in one line, and never crash a reader."""

import shutil
from pathlib import Path

import pytest

from offprints.bsa_audit import Audit, Tolerance
from testkit.fuzz import assert_reads_or_refuses


@pytest.mark.parametrize(
    ("kind", "name"), [(Audit, "mixture-1.npz"), (Tolerance, "tolerance-1.json")]
)
def test_what_was_stored(kind, name, tmp_path):
    path = shutil.copy(Path(__file__).with_name("stored") / name, tmp_path)
    assert_reads_or_refuses(lambda: kind.load(path), path, 400)
