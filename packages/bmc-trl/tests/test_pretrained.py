"""The README's example, the demo, and what only a real tokenizer shows."""

import json
from pathlib import Path

import pytest

from offprints.bmc_trl._adapters.inspection import Token
from offprints.bmc_trl._cli import demo
from offprints.bmc_trl._cli.app import main
from offprints.bmc_trl._cli.html import _decode_tokens
from offprints.bmc_trl._method.stop_words import skipped_tokens
from offprints.shared import lm
from testkit.commands import assert_prints, invoke, readme_examples


@pytest.fixture(scope="module")
def tokenizer():
    return lm.load_tokenizer(demo.POLICY)


def test_the_readme_shows_what_its_example_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = readme_examples(Path(__file__).parents[1] / "README.md")
    assert_prints(*example)


def test_the_demo_trains_and_questions_each_arm(monkeypatch, tmp_path):
    for name, value in {"TOWNS": 3, "EPOCHS": 1}.items():
        monkeypatch.setattr(demo, name, value)
    outcome = invoke(main, "demo", "--json", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    _, dpo, bridging, modeling, both = json.loads(outcome.out)["data"]["arms"]
    assert dpo["marked_share"] == modeling["marked_share"] > 0.5
    assert bridging["marked_share"] == both["marked_share"] < 0.2
    assert (tmp_path / "demo.png").exists()


@pytest.mark.parametrize(
    ("stop_words", "expected"),
    [("mark", []), ("skip_bare", ["The"]), ("skip", ["The", " is", " not"])],
)
def test_the_authors_filter_misses_stop_words_in_mid_sentence(tokenizer, stop_words, expected):
    skipped = skipped_tokens(tokenizer, stop_words)
    ids = tokenizer.encode("The cat is not red")
    assert [tokenizer.decode([token]) for token in ids if token in skipped] == expected


def test_the_page_spells_characters_that_take_several_tokens(tokenizer):
    text = " naïve 日本語 🙂 , <b>"
    tokens = [Token(token, False, 0, 1, None) for token in tokenizer.encode(text)]
    pieces = [piece for piece, _ in _decode_tokens(tokens, tokenizer.encode("語"), tokenizer)]
    assert "".join(pieces) == text
    assert 5 < len(pieces) < len(tokens)
