"""The README's examples and the demo, on real pretrained models."""

import json
from pathlib import Path

import pytest

from offprints.chipo_trl._cli import demo
from offprints.chipo_trl._cli.app import main
from testkit.commands import assert_prints, invoke, readme_examples

TRAINING, ARRAYS = readme_examples(Path(__file__).parents[1] / "README.md")


@pytest.mark.parametrize(("code", "shown"), [TRAINING, ARRAYS], ids=["training", "arrays"])
def test_the_readme_shows_what_its_example_prints(code, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_prints(code, shown)


def test_the_demo_trains_and_measures_each_arm(monkeypatch, tmp_path):
    sizes = {"PAIRS": 4, "BATCH_SIZE": 4, "STEPS": 2, "STOPS": (1,), "SAMPLES": 8, "TIMED_STEPS": 1}
    for name, value in (sizes | {"MAX_KL": 1e-6}).items():
        monkeypatch.setattr(demo, name, value)
    outcome = invoke(main, "demo", "--json", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    data = json.loads(outcome.out)["data"]
    reference, *arms, braked = data["points"]
    assert reference["kl"]["mean"] == 0 and braked["step"] < 2
    assert [(arm["method"], arm["step"]) for arm in arms] == [
        ("DPO", 1),
        ("DPO", 2),
        ("χPO", 1),
        ("χPO", 2),
    ]
    assert all(arm["kl"]["mean"] > 0 and 0 < arm["reward"]["mean"] < 1 for arm in arms)
    assert f"stops and keeps step {braked['step']}" in data["conclusion"]
    assert (tmp_path / "sweep.png").exists()
