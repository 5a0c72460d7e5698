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
    for name, value in {"PAIRS": 4, "EPOCHS": 1, "SAMPLES": 8, "ARMS": demo.ARMS[:2]}.items():
        monkeypatch.setattr(demo, name, value)
    outcome = invoke(main, "demo", "--json", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    reference, *arms = json.loads(outcome.out)["data"]["points"]
    assert reference["kl"]["mean"] == 0
    assert [arm["method"] for arm in arms] == ["DPO", "χPO"]
    assert all(arm["kl"]["mean"] > 0 and 0 < arm["reward"]["mean"] < 1 for arm in arms)
    assert (tmp_path / "sweep.png").exists()
