"""Damaged files are read or refused in one line, and never crash a reader."""

import json
from string import ascii_lowercase

from offprints.sahara import Fingerprint, Probe, Scan, fingerprint, scan
from offprints.sahara._cli.inputs import read_prompts
from testkit.fuzz import assert_reads_or_refuses


def test_stored_results(model, tokenizer, prompts, tmp_path):
    probe, path = (
        Probe(prompts, controls=["b"], target="a", phrases=list(ascii_lowercase), max_new_tokens=2),
        tmp_path / "result.json",
    )
    fingerprint(model, tokenizer, probe, [(0, 1), (1, 2)]).save(path)
    assert_reads_or_refuses(lambda: Fingerprint.load(path), path, 300)
    scan(model, tokenizer, probe, layers=[1]).save(path)
    assert_reads_or_refuses(lambda: Scan.load(path), path, 300)


def test_prompts(tmp_path):
    rows = [{"prompt": "Why?"}, {"prompt": [{"role": "user", "content": "How?"}]}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_reads_or_refuses(lambda: read_prompts(path), path)
