"""Damaged files are read or refused in one line, and never crash a reader."""

import json
import shutil
from pathlib import Path

import pytest

from offprints.rm_contrast import Bank, Explanation, explain
from offprints.rm_contrast._cli.inputs import read_attributes, read_comparisons
from testkit.fuzz import assert_reads_or_refuses


def test_a_stored_explanation(tmp_path):
    path = shutil.copy(Path(__file__).with_name("explain-v1.json"), tmp_path)
    assert_reads_or_refuses(lambda: Explanation.load(path), path)


def test_a_bank(words, tmp_path):
    path = shutil.copy(Path(__file__).with_name("bank-v1.jsonl"), tmp_path)
    pairs = [("Why?", "It is so. It just is. Truly so.", "No. Never.")]
    assert_reads_or_refuses(lambda: explain(words, pairs, rewriter=Bank(path)), path)


@pytest.mark.parametrize("read", [read_comparisons, read_attributes])
def test_comparisons_and_attributes(read, tmp_path):
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    row = {"chosen": turns, "rejected": turns, "name": "tone", "may_decline": True}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert_reads_or_refuses(lambda: read(path), path)
