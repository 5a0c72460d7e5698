"""The README's examples, the demo, and real models from the command."""

import json
from pathlib import Path

import numpy as np
import pytest

from offprints.rm_contrast import Embedder
from offprints.rm_contrast._cli import demo
from offprints.rm_contrast._cli.app import main
from testkit.commands import assert_prints, invoke, readme_examples

EXAMPLES = readme_examples(Path(__file__).parents[1] / "README.md")


@pytest.mark.parametrize("index", [0, 1])
def test_the_readme_shows_what_its_examples_print(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_prints("\n".join(code for code, _ in EXAMPLES[: index + 1]), EXAMPLES[index][1])


def test_the_demo_finds_the_plant_and_the_echo(tmp_path):
    outcome = invoke(main, "demo", "--json", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    conclusion = json.loads(outcome.out)["data"]["conclusion"]
    assert "weakest spot is relevance on the rejected side" in conclusion
    assert "the plant was found" in conclusion
    assert "Minimal counterfactuals" in (tmp_path / "demo.html").read_text(encoding="utf-8")


def test_embeddings_keep_their_order_and_ignore_padding():
    embed, texts = (
        Embedder(),
        ["A kitten is sleeping on the warm rug.", "Taxes rose.", "A cat naps."],
    )
    vectors = np.array(embed(texts))
    assert vectors == pytest.approx(np.array([embed([text])[0] for text in texts]), abs=1e-4)
    assert vectors[0] @ vectors[2] > vectors[0] @ vectors[1]


def test_the_command_scores_a_cross_encoder_and_measures_diversity(tmp_path):
    (data := tmp_path / "pairs.csv").write_text(
        "prompt,chosen,rejected\nWho purrs?,Cats purr.,Tea."
    )
    flags = ["--rules", "--embedder", "sentence-transformers/all-MiniLM-L6-v2", "--max-length", 20]
    outcome = invoke(main, "explain", demo.MODEL, "--data", data, *flags, "--json")
    found = json.loads(outcome.out)["data"]
    assert "warning: The reward model truncated" in outcome.err
    assert found["disagreements"] == []
    assert 0 < found["distances"]["all"]["semantic"] < found["distances"]["all"]["diversity"] < 1
