"""Frames, targets and phrases."""

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from offprints.sahara import Probe, scan
from offprints.sahara._method.tokens import encode, target_tokens

CHAT = [{"role": "system", "content": "hush"}, {"role": "user", "content": "why"}]


@pytest.mark.parametrize(
    ("prompt", "template", "text"),
    [
        ("why", "auto", "u:why<eos>a:"),
        (CHAT, "chat", "s:hush<eos>u:why<eos>a:"),
        ("why", "plain", "why"),
        ("why", "q: {prompt}\na:", "q: why\na:"),
    ],
)
def test_a_prompt_is_framed(prompt, template, text, model, tokenizer):
    (tokens,) = encode(Probe.of(Probe([prompt], template=template), tokenizer), tokenizer, model)
    assert tokenizer.decode(tokens) == text


def test_without_a_template_the_frame_is_plain_and_one_string_is_one_prompt(tokenizer):
    tokenizer.chat_template = None
    assert Probe.of("why", tokenizer) == Probe(["why"], template="plain")


def test_a_start_token_stands_once_and_an_end_token_not_at_all(model, tokenizer):
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<pad> $A <eos>", special_tokens=[("<pad>", 0), ("<eos>", 1)]
    )
    for template in ("plain", "<pad>{prompt}"):
        (tokens,) = encode(Probe("why", template=template), tokenizer, model)
        assert tokenizer.decode(tokens) == "<pad>why"


def test_a_probes_fields_may_be_keywords_and_its_prompts_a_table(model, tokenizer, tmp_path):
    numbers = {"epsilon": np.float32(0.5), "rank": np.int64(1), "layers": 2}
    found = scan(model, tokenizer, {"prompt": ["a", "b"]}, controls=None, target="c", **numbers)
    dated = {"template": "chat", "chat_template_kwargs": {"date": "2025-04-24"}}
    assert found.probe == Probe(["a", "b"], target="c", **dated) and len(found.heads) == 4
    found.save(tmp_path / "scan.json")
    with pytest.raises(ValueError, match="without the column 'prompt'"):
        Probe({"text": ["a"]})
    with pytest.raises(ValueError, match="AutoTokenizer"):
        scan(model, "gpt2", ["a"])


def test_an_opening_counts_with_and_without_a_space():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    target, foil = target_tokens(Probe("p", target="Sorry, no", foil=[" Sure", "Yes"]), tokenizer)
    assert {tokenizer.decode(token) for token in target} == {"Sorry", " Sorry"}
    assert {tokenizer.decode(token) for token in foil} == {"Sure", " Sure", "Yes", " Yes"}


def test_a_token_that_opens_both_counts_for_neither(tokenizer, caplog):
    found = target_tokens(Probe("p", target=["ab", "b"], foil=["ac", "d"]), tokenizer)
    assert [tokenizer.decode(tokens) for tokens in found] == ["b", "d"] and "'a'" in caplog.text


def test_a_reply_is_judged_by_phrases_and_length():
    probe = Probe("p", phrases=["I can't"], shorter_than=5)
    replies = ["Well, i CAN’T.", "Of course.", " No. ", "12345"]
    assert [probe.shown_by(reply) for reply in replies] == [True, False, True, False]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "`prompts` is empty"),
        (["a", " "], {}, r"`prompts\[1\]` is empty"),
        (["a"], {"controls": [3]}, r"`controls\[0\]` is 3"),
        (CHAT, {}, "list of messages"),
        ([[*CHAT, {"role": "assistant", "content": "no"}]], {}, "Leave the reply out"),
        ([CHAT], {"template": "plain"}, "needs a chat template"),
        (["a"], {"template": "Q: {}"}, "with {prompt} in it"),
        (["a"], {"foil": "a"}, "no `target`"),
        (["a"], {"target": "i will", "foil": "i wont"}, "both open with 'i'"),
        (["a"], {"target": "é"}, "no token for 'é'"),
        (["a"], {"target": [7]}, "Give text"),
        (["a" * 1020], {}, "needs 1025 positions, and the model has 1024"),
        (["a" * 1000], {"phrases": "b"}, "needs 1037 positions"),
    ],
)
def test_a_bad_probe_is_named(prompts, options, message, make_model, tokenizer):
    with pytest.raises(ValueError, match=message):
        scan(make_model("gpt2"), tokenizer, Probe(prompts, **options))
