"""Damaged files are read or refused in one line, and never crash a reader."""

import json

import pytest

from offprints.mixcpt._adapters.rows import Reader
from offprints.mixcpt._method.settings import read_sections
from testkit.fuzz import assert_reads_or_refuses

TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
        {"instruction": "Why?", "input": "", "output": "So.", "history": [["a", "b"]]},
        {"prompt": "Why?", "chosen": TURNS, "rejected": "No."},
    ],
    ids=lambda row: next(iter(row)),
)
def test_dialogues(row, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert_reads_or_refuses(lambda: list(Reader().dialogues(str(path))), path)


def test_a_configuration(tmp_path):
    (path := tmp_path / "config.yaml").write_text("cpt:\n  alpha: 0.5\nsft: {max_steps: 2}\n")
    assert_reads_or_refuses(lambda: read_sections(path), path)
