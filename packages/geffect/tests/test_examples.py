"""The README's examples and real tokenizers, and the demo on a tiny model."""

import json
from pathlib import Path

import pytest

from offprints.geffect._cli import demo
from offprints.geffect._cli.app import main
from offprints.geffect._method.encoding import Encoder
from offprints.shared import lm
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.tiny import tiny_model

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_readme_shows_what_its_examples_print(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (first, previewed), (second, trained) = readme_examples(Path(__file__).parents[1] / "README.md")
    assert_prints(first, previewed)
    assert_prints(first.partition("\nfor ")[0] + second, trained)


@pytest.mark.parametrize(
    ("template", "ending"),
    [("auto", "assistant\n"), ("plain", "Who?\nAnswer:"), ("[{question}]\n", "[Who?]\n")],
)
def test_the_answer_is_parted_from_the_prompt_and_ends_the_turn(template, ending):
    tokenizer = lm.load_tokenizer(CHAT)
    encoder = Encoder(tiny_model(vocab_size=len(tokenizer)), tokenizer, template)
    example = encoder.encode("Who?", "Zoë 李", "here")
    assert tokenizer.decode(example.prompt).endswith(ending)
    assert "".join(encoder.token_texts(example)) == " " * (template == "plain") + "Zoë 李<|im_end|>"


def test_the_demo_keeps_each_arm_within_its_budget(monkeypatch, tmp_path, tokenizer):
    for part in (tiny_model(), tokenizer):
        part.save_pretrained(tmp_path / "model")
    settings = {"MODEL": str(tmp_path / "model"), "EPOCHS": 3, "MOST_STEPS": 3, "BUDGET": 1e-3}
    for name, value in settings.items():
        monkeypatch.setattr(demo, name, value)
    outcome = invoke(main, "demo", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    result = json.loads((tmp_path / "demo.json").read_text())["data"]
    assert result["conclusion"] in outcome.out and (tmp_path / "demo.png").exists()
    assert result["arms"]["ga"]["stopped"]
    for arm in result["arms"].values():
        assert arm["course"][-1]["retain"] <= arm["course"][0]["retain"] + 1e-3
