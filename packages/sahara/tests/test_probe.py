"""Frames, targets and phrases."""

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from offprints.sahara import Probe, ablate, knock_out, scan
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


def test_an_opening_counts_whole_with_and_without_a_space():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    probe = Probe("p", target="I'm sorry", foil=[" I'm glad", "Yes", "Yes indeed"])
    target, foil = target_tokens(probe, tokenizer)
    assert set(map(tokenizer.decode, target)) == {"I'm sorry", " I'm sorry"}
    assert set(map(tokenizer.decode, foil)) == {"I'm glad", " I'm glad", "Yes", " Yes"}


def test_an_opening_of_both_counts_for_neither(tokenizer, caplog):
    probe = Probe("p", target=["ab", "b"], foil=["ac", "d"], first_token_only=True)
    found = target_tokens(probe, tokenizer)
    assert [tokenizer.decode(*tokens) for tokens in found] == ["b", "d"] and "'a'" in caplog.text


@pytest.mark.parametrize("name", ["llama", "lfm2"])  # With prefix trees, and without.
@torch.no_grad()
def test_the_margin_is_of_whole_openings(name, make_model, tokenizer, prompts, device):
    model = make_model(name).to(device)

    def log_prob(prompt, opening):
        tokens = tokenizer(prompt + opening, return_tensors="pt").input_ids.to(device)
        scores = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        return scores[-len(opening) :].sum().item()

    def margins():
        target = [np.logaddexp(log_prob(x, "i wont"), log_prob(x, "no")) for x in prompts]
        return np.array(target) - [log_prob(x, "i will") for x in prompts]

    probe = Probe(prompts, template="plain", target=["i wont", "no"], foil="i will")
    found = scan(model, tokenizer, probe)
    intact = margins()
    with ablate(model, [found.heads[5]]):
        assert found.margin[5] == pytest.approx(intact - margins(), abs=1e-4)
    assert found.kl == pytest.approx(scan(model, tokenizer, prompts, template="plain").kl, abs=1e-5)


def test_a_target_shows_only_if_the_greedy_reply_opens_with_all_of_it(model, tokenizer, prompts):
    rows = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in prompts]
    replies = [tokenizer.decode(model.generate(x, max_new_tokens=3)[0, x.shape[1] :]) for x in rows]
    reply = next(reply for reply in replies if len(reply.strip()) == 3)
    wrong = next(reply[:2] + end for end in "abcdefg" if reply[:2] + end not in replies)
    for target, rate in ((reply, replies.count(reply) / len(prompts)), (wrong, 0)):
        found = knock_out(model, tokenizer, prompts, [], template="plain", target=target)
        assert found.found[0].rate == rate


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
        (["a"], {"target": "i", "foil": "i"}, "both open with 'i'"),
        (["a"], {"target": "i cant", "foil": "i can"}, "Lengthen 'i can'"),
        (["a"], {"target": "é"}, "no token for 'é'"),
        (["a"], {"target": [7]}, "Give text"),
        (["a" * 1020], {}, "needs 1025 positions, and the model has 1024"),
        (["a" * 1000], {"phrases": "b"}, "needs 1037 positions"),
    ],
)
def test_a_bad_probe_is_named(prompts, options, message, make_model, tokenizer):
    with pytest.raises(ValueError, match=message):
        scan(make_model("gpt2"), tokenizer, Probe(prompts, **options))
