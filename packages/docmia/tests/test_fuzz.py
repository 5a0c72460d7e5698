"""Damaged files are read or refused in one line, and never crash a reader."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from offprints.docmia import Audit, read_documents
from testkit.fuzz import assert_reads_or_refuses


def test_a_stored_audit(tmp_path):
    path = shutil.copy(Path(__file__).with_name("audit-v1.json"), tmp_path)
    assert_reads_or_refuses(lambda: Audit.load(path), path, 700)


@pytest.mark.parametrize("name", ["pool.jsonl", "docvqa.json", "pool.csv"])
def test_documents(name, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    row = {"image": "a.png", "question": "Who?", "answers": ["Al", "Bo"], "member": True}
    texts = {
        "pool.jsonl": f"{json.dumps(row)}\n{json.dumps(row | {'question': 'Why?'})}",
        "docvqa.json": json.dumps({"dataset_name": "docvqa", "data": [row]}),
        "pool.csv": 'image,question,answers,member\na.png,Who?,"[""Al"", ""Bo""]",yes\n',
    }
    (path := tmp_path / name).write_text(texts[name])
    assert_reads_or_refuses(lambda: read_documents(path), path)
