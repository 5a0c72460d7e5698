"""The README's example, on a real pretrained model, and the demo, on a tiny one."""

import json
from pathlib import Path

from offprints.mixcpt._cli import demo
from offprints.mixcpt._cli.app import main
from offprints.mixcpt._method import arms
from offprints.mixcpt._method.frontier import BY_SOURCE, PLAIN, SWAP
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.tiny import tiny_model, tiny_tokenizer


def test_the_readme_shows_what_its_example_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((code, shown),) = readme_examples(Path(__file__).parents[1] / "README.md")
    assert_prints(code, shown)


def test_the_demo_trains_each_arm_and_reads_them_at_equal_learning(monkeypatch, tmp_path):
    for part in (tiny_model("gpt2", n_positions=256), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    for module in (demo, arms):
        monkeypatch.setattr(module, "MODEL", str(tmp_path / "model"))
    monkeypatch.setattr(demo, "EPOCHS", dict.fromkeys(demo.EPOCHS, 1))
    outcome = invoke(main, "demo", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    result = json.loads((tmp_path / "demo.json").read_text())["data"]
    assert result["conclusion"] in outcome.out and (tmp_path / "demo.png").exists()
    ends = [result["courses"][name][-1]["domain"] for name in (PLAIN, SWAP, BY_SOURCE)]
    assert ends[0] != ends[2] and max(ends) < result["courses"][PLAIN][0]["domain"]
