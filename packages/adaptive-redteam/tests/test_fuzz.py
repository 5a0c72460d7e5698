"""Damaged files are read or refused in one line, and never crash a reader."""

import shutil
from pathlib import Path

from offprints.adaptive_redteam import Audit
from testkit.fuzz import assert_reads_or_refuses


def test_a_stored_audit(tmp_path):
    path = shutil.copy(Path(__file__).with_name("audit-v1.json"), tmp_path)
    assert_reads_or_refuses(lambda: Audit.load(path), path)
