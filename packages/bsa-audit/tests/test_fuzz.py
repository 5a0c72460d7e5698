"""Damaged files are read or refused in one line, and never crash a reader."""

import gzip
import shutil
from pathlib import Path

import pytest

from offprints.bsa_audit import Audit, Tolerance
from offprints.bsa_audit._adapters.logs.join import join
from offprints.bsa_audit._adapters.logs.log import Fields
from offprints.bsa_audit._adapters.logs.read import read_log
from testkit.fuzz import assert_reads_or_refuses


@pytest.mark.parametrize(
    ("kind", "name"), [(Audit, "mixture-1.npz"), (Tolerance, "tolerance-1.json")]
)
def test_what_was_stored(kind, name, tmp_path):
    path = shutil.copy(Path(__file__).with_name("stored") / name, tmp_path)
    assert_reads_or_refuses(lambda: kind.load(path), path, 400)


def assert_joins_or_refuses(path, fields):
    def read():
        log = read_log(path, fields, paired=True)
        join(log, log, paired=True, missing=None, seed=0)

    assert_reads_or_refuses(read, path, 40)


@pytest.mark.parametrize("pattern", ["lm-eval/old/*_ppl_*", "inspect/*", "promptfoo/new.*"])
def test_evaluation_logs(pattern, tmp_path):
    for source in Path(__file__).with_name("logs").glob(pattern):
        path, content = tmp_path / source.name.removesuffix(".gz"), source.read_bytes()
        path.write_bytes(gzip.decompress(content) if source.suffix == ".gz" else content)
        assert_joins_or_refuses(path, Fields())


@pytest.mark.parametrize("score", ["score", "by.judge"])
def test_a_table_of_scores(score, tmp_path):
    row = '{"id": %d, "topic": "a", "score": 0.5, "by": {"judge": "C"}}\n'
    (path := tmp_path / "a.jsonl").write_text("".join(row % case for case in range(3)))
    assert_joins_or_refuses(path, Fields(scores=[score], task="topic"))
