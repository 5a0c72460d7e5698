"""SmolLM2-135M is no labeller or judge, and the trials on known answers must show that."""

from pathlib import Path

import pytest

from offprints.shared.errors import InputError
from offprints.ted_thesaurus import embed_phrases, llm_judge, load_chat
from offprints.ted_thesaurus._cli.app import main
from testkit.commands import invoke
from testkit.tiny import tiny_model, tiny_tokenizer


def find(url, *flags, llm="smol"):
    options = {
        "prompts": ["why"],
        "setting": "steering",
        "max_new_tokens": 3,
        "method": "gradients",
    }
    embed_phrases(tiny_model(), tiny_tokenizer(), ["sad", "very odd"], **options).save("run")
    return invoke(
        *(main, "find", "run", "--similar", -1, "--dissimilar", -1, "--out", "out"),
        *("--endpoint", url, "--llm", llm, *flags),
    )


def test_a_weak_labeller_is_refused(plain):
    find(plain, "--llm-max-new-tokens", 16).assert_refused("of 8 plain pairs")
    assert Path("out/replies.jsonl").read_text().count('"finish_reason"') == 16
    assert not Path("out/llm-labels.csv").exists()


def test_a_weak_judge_is_refused(plain):
    with pytest.raises(InputError, match="of 8 plain comparisons"):
        llm_judge(load_chat("smol", endpoint=plain, max_new_tokens=16))


def test_a_thought_is_no_label(thinking):
    find(thinking, "--llm-max-new-tokens", 4).assert_refused("16 of 16 replies are no answer")


def test_a_rejected_request_is_no_label(small):
    find(small, "--llm-system", "word " * 300).assert_refused("16 rejected as too long")


def test_another_model_is_not_taken_for_the_labeller(plain):
    find(plain, "--llm-max-new-tokens", 2, llm="big").assert_refused("answers as 'smol'")
