"""Damaged files are read or refused in one line, and never crash a reader."""

import json

from offprints.geffect._method.rows import read_rows
from testkit.fuzz import assert_reads_or_refuses


def test_rows(tmp_path):
    row = {
        "question": "Q",
        "answer": "Al",
        "perturbed_answer": ["Bo"],
        "paraphrased_answer": "A",
    }
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert_reads_or_refuses(lambda: read_rows(path, "forget"), path, 400)
