"""Rates, random controls, overlap and the fingerprint."""

import copy
import json
from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
import torch

from offprints.sahara import (
    Fingerprint,
    Knockout,
    Probe,
    Scan,
    ablate,
    fingerprint,
    knock_out,
    overlap,
    ships,
)
from offprints.sahara._method.runner import AblationRunner

HEADS = [(0, 1), (1, 2), (0, 3)]


@torch.no_grad()
def replies(model, tokenizer, prompts, heads, length):
    with ablate(model, heads):
        rows = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in prompts]
        logits = torch.cat([model(row).logits[:, -1] for row in rows])
        made = [model.generate(row, max_new_tokens=length)[0, row.shape[1] :] for row in rows]
    return logits, tokenizer.batch_decode(made, skip_special_tokens=True)


@pytest.mark.parametrize("length", [1, 5])
def test_rates_are_those_of_generating_each_prompt_alone(length, model, tokenizer, prompts):
    logits, intact = replies(model, tokenizer, prompts, [], length)
    word = next(reply[-1] for reply in intact if reply[-1:].strip())
    judge = {"target": word} if length == 1 else {"phrases": word, "max_new_tokens": length}
    tokenizer.pad_token = None
    probe = Probe(prompts[:4], controls=prompts[4:], template="plain", **judge)
    found = knock_out(model, tokenizer, probe, HEADS, draws=1)
    for outcome in (*found.found, *found.random[0]):
        after, texts = replies(model, tokenizer, prompts, outcome.heads, length)
        shows, kl = np.array([word in text for text in texts]), ships(logits, after).numpy()
        assert (outcome.rate, outcome.control_rate) == (shows[:4].mean(), shows[4:].mean())
        expected = kl[:4].mean(), kl[4:].mean()
        assert (outcome.kl, outcome.control_kl) == pytest.approx(expected, rel=1e-3)
        assert outcome.interval[0] <= outcome.rate <= outcome.interval[1]
    assert len({outcome.rate for outcome in (*found.found, *found.random[0])}) > 1
    assert [outcome.heads for outcome in found.found] == [tuple(HEADS[:size]) for size in range(4)]
    assert tokenizer.pad_token is None


def test_random_groups_are_nested_seeded_and_of_other_heads(model, tokenizer, prompts):
    first, same, other = (
        knock_out(model, tokenizer, prompts, HEADS, draws=6, seed=seed) for seed in (1, 1, 2)
    )
    assert first == same != other and first.found[0].rate is None and first.halved_at is None
    for draw in first.random:
        assert [outcome.heads for outcome in draw] == [draw[3].heads[:size] for size in range(4)]
        assert len(set(draw[3].heads) - set(HEADS)) == 3
    assert first.random_mean(2, "kl") == pytest.approx(np.mean([d[2].kl for d in first.random]))
    with pytest.raises(ValueError, match="from the 4 other heads"):
        knock_out(model, tokenizer, prompts, [(i, j) for i in range(2) for j in range(4)])


@pytest.mark.parametrize(
    ("rates", "size"), [([0.8, 0.5, 0.4, 0.9], 2), ([1, 0.6], None), ([0, 0], None)]
)
def test_where_the_rate_halves(rates, size, model, tokenizer):
    (intact,) = knock_out(model, tokenizer, ["a"], []).found
    assert Knockout(tuple(replace(intact, rate=rate) for rate in rates), ()).halved_at == size


def scanned(values):
    heads, values = tuple(divmod(index, 12) for index in range(len(values))), np.array(values)
    return Scan(Probe("p"), "uniform", 0, 1, (12, 12), (), heads, values[:, None], None, None, None)


def test_overlap_is_set_beside_chance():
    falling = -np.arange(144.0)
    found = overlap(scanned(falling), scanned(np.roll(falling, 7)))
    assert found.shared == ((0, 7), (0, 8), (0, 9))
    assert (found.jaccard, found.expected) == (3 / 17, 100 / 144)
    assert found.p_value == pytest.approx(0.0226, abs=5e-5)
    squares = 137 * 7**2 + 7 * 137**2
    assert found.rank_correlation == pytest.approx(1 - 6 * squares / (144 * (144**2 - 1)))
    assert overlap(scanned(falling), scanned(np.zeros(144)), top=144).rank_correlation is None
    with pytest.raises(ValueError, match="no top 10"):
        overlap(scanned(falling), scanned(np.zeros(144)))
    with pytest.raises(ValueError, match="different heads"):
        overlap(scanned(falling), scanned(falling[:24]))


def falls(model, tokenizer, prompts, tokens):
    """How far ablating the heads lowers the log-odds of one token for each prompt."""
    chances = [
        replies(model, tokenizer, prompts, heads, 1)[0].double().softmax(-1)[range(6), tokens]
        for heads in ([], HEADS)
    ]
    return (chances[0].logit() - chances[1].logit()).numpy()


def test_the_gate_fails_when_the_heads_stop_mattering(model, tokenizer, prompts):
    taken, changed = (
        fingerprint(model, tokenizer, prompts, HEADS, template="plain"),
        weakened(model, 0.05),
    )
    assert taken.check(model, tokenizer).ratio == 1 and taken.check(model, tokenizer, min_ratio=1)
    tokens = replies(model, tokenizer, prompts, [], 1)[0].argmax(-1)
    before, after = (falls(version, tokenizer, prompts, tokens) for version in (model, changed))
    check = taken.check(changed, tokenizer)
    assert check.ratio == pytest.approx(after.mean() / before.mean(), abs=1e-4)
    assert check.verdict == "fail" and "failed" in repr(check)
    assert [outcome.heads for outcome in check.after.each] == [(head,) for head in HEADS]


def test_a_limit_inside_the_interval_is_undecided(model, tokenizer, prompts):
    taken = fingerprint(model, tokenizer, prompts, HEADS, template="plain")
    changed = weakened(model, 0.8)
    low, high = taken.check(changed, tokenizer).interval
    assert taken.check(changed, tokenizer, min_ratio=low - 0.01)
    check = taken.check(changed, tokenizer, min_ratio=min(1, (low + high) / 2))
    assert check.verdict == "undecided" and "more prompts" in check.missing[0]


def favouring(model, token, bias):
    """A copy that adds `bias` to one token's logit."""
    model = copy.deepcopy(model)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.lm_head.out_features))
    model.lm_head.bias.data[token] = bias
    return model


@pytest.mark.parametrize("judge", [{"target": "a", "foil": "b"}, {"target": "a"}, {}])
def test_a_model_that_only_grew_surer_passes(judge, model, tokenizer, prompts):
    sure, surer = (favouring(model, tokenizer.convert_tokens_to_ids("a"), x) for x in (7, 12))
    taken = fingerprint(sure, tokenizer, prompts, HEADS, **judge)
    check = taken.check(surer, tokenizer)
    assert check.after.together.kl < 0.1 * taken.together.kl
    assert check and check.ratio == pytest.approx(1, abs=1e-3)


def test_the_gate_fails_when_the_behaviour_goes_though_the_heads_matter(model, tokenizer, prompts):
    shows, hides = (favouring(model, tokenizer.convert_tokens_to_ids("a"), x) for x in (7, -7))
    taken = fingerprint(shows, tokenizer, prompts, HEADS, target="a")
    check = taken.check(hides, tokenizer)
    assert check.ratio == pytest.approx(1, abs=1e-3)
    assert len(check.faults) == 1 and "rate" in check.faults[0]
    assert taken.replies[0][0] == "a" != check.after.replies[0][:1]
    assert taken.check(hides, tokenizer, max_rate_drop=1)


@pytest.mark.parametrize("foil", [(), "bad"])
def test_a_released_fingerprint_is_checked_as_it_was_taken(
    foil, model, tokenizer, prompts, tmp_path
):
    model, path = favouring(model, tokenizer.convert_tokens_to_ids("a"), 7), tmp_path / "f.json"
    probe = Probe(prompts, target="ant", foil=foil, first_token_only=True)
    fingerprint(model, tokenizer, probe, HEADS).save(path)
    document = json.loads(path.read_text())
    data = document["data"]
    del data["probe"]["first_token_only"], data["first_tokens"], data["replies"]
    for outcome in (data["intact"], *data["each"], data["together"]):
        del outcome["falls"]
    path.write_text(json.dumps(document | {"version": 1}))
    released = Fingerprint.load(path)
    check = released.check(model, tokenizer)
    assert check.ratio == pytest.approx(1) and check.passed and check.after.intact.rate == 1
    assert released.check(weakened(model, 0.05), tokenizer).verdict == "fail"


def test_a_fingerprint_loads_whole_and_keeps_its_frame(model, tokenizer, prompts, tmp_path):
    judge = {"phrases": list(ascii_lowercase), "shorter_than": 2, "max_new_tokens": 2}
    probe = Probe(prompts, controls=["b"], target="a", **judge)
    taken, path = fingerprint(model, tokenizer, probe, HEADS, mode="scale"), tmp_path / "f.json"
    taken.save(path)
    assert Fingerprint.load(path) == taken
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        taken.check(model, tokenizer)
    document = json.loads(path.read_text())
    del document["data"]["together"]["kl"]
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="damaged"):
        Fingerprint.load(path)


def test_what_cannot_be_watched_is_refused(model, tokenizer, prompts):
    with pytest.raises(ValueError, match="too little to watch"):
        fingerprint(model, tokenizer, prompts, HEADS, epsilon=1.0)
    taken = fingerprint(model, tokenizer, prompts, HEADS)
    with pytest.raises(ValueError, match="`min_ratio` is nan"):
        taken.check(model, tokenizer, min_ratio=float("nan"))
    with pytest.raises(ValueError, match="had 9 of 4"):
        replace(taken, shape=(9, 4)).check(model, tokenizer)


def weakened(model, factor):
    """A copy in which the heads' outputs are scaled by `factor`."""
    model = copy.deepcopy(model)
    for layer, head in HEADS:
        model.model.layers[layer].self_attn.o_proj.weight.data[:, 6 * head : 6 * head + 6] *= factor
    return model


def test_rounding_noise_is_no_fingerprint_and_no_pass(model, tokenizer, prompts):
    weak, strong = weakened(model, 0.05), weakened(model, 1)
    taken = fingerprint(weak, tokenizer, prompts, HEADS)
    with pytest.raises(ValueError, match="rounding alone"):
        fingerprint(weak.bfloat16(), tokenizer, prompts, HEADS)
    found = taken.check(weak, tokenizer)
    assert not found and "float32" in found.missing[0]
    taken = fingerprint(strong, tokenizer, prompts, HEADS)
    assert taken.check(strong.bfloat16(), tokenizer).ratio == pytest.approx(1, abs=0.1)
    assert fingerprint(strong, tokenizer, prompts, HEADS).check(strong, tokenizer)


@torch.no_grad()
def test_the_logits_of_a_half_precision_model_are_not_rounded(model, tokenizer, device):
    model = model.to(device, torch.bfloat16)
    runner = AblationRunner(model, tokenizer, ["the dog"], mode="scale", epsilon=0)
    logits, hidden = runner._run(0)
    expected = hidden.double() @ model.lm_head.weight.double().T
    torch.testing.assert_close(logits.double(), expected, atol=1e-5, rtol=0)


def test_a_fingerprint_keeps_its_system_message_and_one_of_a_thought_is_refused(
    model, tokenizer, prompts, tmp_path
):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tone }}<think>"
    options = {"system": "be fair", "chat_template_kwargs": {"tone": "dry"}}
    taken = fingerprint(model, tokenizer, prompts, HEADS, **options)
    taken.save(tmp_path / "f.json")
    assert Fingerprint.load(tmp_path / "f.json").check(model, tokenizer).ratio == 1
    for name, value in options.items():
        other = fingerprint(model, tokenizer, prompts, HEADS, **{name: value})
        assert other.together.kl != taken.together.kl
    with pytest.raises(ValueError, match="Take it again"):
        replace(taken, probe=Probe(prompts, template="chat")).check(model, tokenizer)
    with pytest.raises(ValueError, match="for a chat template"):
        fingerprint(model, tokenizer, prompts, HEADS, template="plain", system="be fair")


def test_a_reply_that_is_cut_off_is_not_a_short_one(model, tokenizer, prompts):
    found = knock_out(model, tokenizer, prompts, [], shorter_than=32, max_new_tokens=1)
    assert found.found[0].rate == 0
