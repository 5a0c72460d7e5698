"""Damaged files are read or refused in one line, and never crash a reader."""

import shutil
from pathlib import Path

from offprints.ted_thesaurus import Embeddings, read_labels, wordnet_labels
from offprints.ted_thesaurus._cli.app import main
from offprints.ted_thesaurus._cli.formats import Findings
from testkit.commands import invoke
from testkit.fuzz import assert_reads_or_refuses


def test_stored_embeddings(tmp_path):
    path = shutil.copy(Path(__file__).with_name("embeddings-v1.safetensors"), tmp_path)
    assert_reads_or_refuses(lambda: Embeddings.load(path), path, 700)


LABELS = "asked,observed,label\nwitty,rude,no\nwitty,funny,1\n"


def test_labels(tmp_path):
    (path := tmp_path / "labels.csv").write_text(LABELS)
    assert_reads_or_refuses(lambda: read_labels(path), path)


def test_wordnet(tmp_path):
    (path := tmp_path / "data.adj").write_text(
        "00000001 00 a 02 happy 0 glad(p) 1 001 ! 00000002 a 0101 | x\n"
        "00000002 00 s 01 sad 0 002 ! 00000001 a 0101 & 00000001 a 0000 | x\n"
    )
    assert_reads_or_refuses(lambda: wordnet_labels(["happy", "glad", "sad"], path), path, 400)


def test_stored_findings(made_up, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made_up({"witty": 0, "rude": 10, "funny": 170}).save("run/embeddings.safetensors")
    Path("labels.csv").write_text(LABELS)
    flags = "--labels", "labels.csv", "--similar", 0.9, "--dissimilar", -0.9, "--out", "out"
    assert invoke(main, "find", "run", *flags).code == 0
    assert_reads_or_refuses(lambda: Findings.load(Path("out")), "out/find.json", 700)
