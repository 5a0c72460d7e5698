"""The README's example and the demo, on real pretrained models."""

import json
from pathlib import Path

from offprints.mixcpt import _demo
from offprints.mixcpt._cli import main
from offprints.mixcpt._frontier import MIXCPT, PLAIN, UNSWAPPED
from testkit.commands import assert_prints, invoke, readme_examples


def test_the_readme_shows_what_its_example_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((code, shown),) = readme_examples(Path(__file__).parents[1] / "README.md")
    assert_prints(code, shown)


def test_the_demo_trains_each_arm_and_reads_them_at_equal_learning(monkeypatch, tmp_path):
    monkeypatch.setattr(_demo, "HANDBOOK", [_demo.HANDBOOK[0][:40]])
    monkeypatch.setattr(_demo, "EVERYDAY", [_demo.EVERYDAY[0][:40]])
    monkeypatch.setattr(_demo, "EPOCHS", dict.fromkeys(_demo.EPOCHS, 1))
    monkeypatch.setattr(_demo, "TRAINED", "transformer.h.5.")
    outcome = invoke(main, "demo", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    result = json.loads((tmp_path / "demo.json").read_text())["data"]
    assert result["conclusion"] in outcome.out and (tmp_path / "demo.png").exists()
    ends = [result["courses"][name][-1]["domain"] for name in (PLAIN, UNSWAPPED, MIXCPT)]
    assert ends[0] != ends[2] and max(ends) < result["courses"][PLAIN][0]["domain"]
