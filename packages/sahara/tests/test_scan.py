"""Scans and searches, against one whole forward pass for each head and prompt."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from offprints.sahara import Probe, Scan, ablate, scan, search, ships, subspace_angle
from offprints.sahara._adapters import packing
from offprints.sahara._method.runner import AblationRunner
from offprints.shared.lm import prefix_tree
from testkit.tiny import tiny_model


@torch.no_grad()
def ends(model, tokenizer, prompts, heads=(), **options):
    """Each prompt alone: the logits and the final hidden state at its last position."""
    inputs = [tokenizer(prompt, return_tensors="pt").to(model.device) for prompt in prompts]
    hidden, norm = [], [module for module in model.modules() if "Norm" in type(module).__name__]
    with ablate(model, heads, **options):
        handles = [
            module.register_forward_hook(lambda *call: hidden.append(call[2])) for module in norm
        ]
        found = [(model(**encoded).logits[0, -1], hidden[-1][0, -1]) for encoded in inputs]
    for handle in handles:
        handle.remove()
    return [torch.stack(column).cpu() for column in zip(*found, strict=True)]


def assert_is_plain(found, model, tokenizer, prompts, *, rank=1, **options):
    logits, hidden = ends(model, tokenizer, prompts)
    for row, head in enumerate(found.heads):
        after, moved = ends(model, tokenizer, prompts, [*found.group, head], **options)
        assert found.kl[row] == pytest.approx(ships(logits, after).numpy(), rel=5e-3, abs=1e-7)
        angles = [
            subspace_angle(hidden, moved, rank=rank, space=s) for s in ("prompts", "features")
        ]
        assert [found.angle[row], found.feature_angle[row]] == pytest.approx(angles, abs=5e-3)
    assert found.kl.max() > 1e-4


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "mistral", "qwen3", "gemma2", "gemma3", "gpt2", "gpt-neox", "phi3"),
        *("gemma4", "gpt-neo", "mixtral", "lfm2", "llama+lora"),
    ],
)
def test_a_scan_equals_whole_passes(family, make_model, tokenizer, prompts, device, caplog):
    model, probe = make_model(family).to(device), Probe(prompts, template="plain")
    found = scan(model, tokenizer, probe, batch_tokens=130)
    assert "scan is slower" not in caplog.text and len(found.heads) == (
        8 if family == "lfm2" else 12
    )
    assert_is_plain(found, model, tokenizer, prompts)


@pytest.mark.parametrize(("batch_tokens", "attention"), [(1, "sdpa"), (None, "eager")])
def test_so_it_does_with_other_options(batch_tokens, attention, make_model, tokenizer, prompts):
    model, options = make_model("llama", attention=attention), {"mode": "scale", "epsilon": 0.3}
    probe = Probe(prompts, template="plain")
    found = scan(
        model, tokenizer, probe, rank=2, layers=[2, 1], batch_tokens=batch_tokens, **options
    )
    assert found.heads == tuple((layer, head) for layer in (1, 2) for head in range(4))
    assert_is_plain(found, model, tokenizer, prompts, rank=2, **options)


def test_a_scan_does_far_less_work(model, tokenizer):
    work = []
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda _, __, out: work.append(out.shape[:2].numel()))
    runner = AblationRunner(model, tokenizer, ["abc", "abd"], mode="uniform", epsilon=0.0)
    effects_of = runner.added_head_effects([])
    assert runner._can_batch and [len(row.tree) for row in runner.rows] == [12]  # Not 16.
    work.clear()
    for layer in range(3):
        effects_of([(layer, head) for head in range(4)])
    assert sum(work) == 12 * (4 * (3 + 2 + 1) + 2)  # Each head from its layer on, and the trunk.


def test_a_model_that_cannot_fork_takes_whole_passes(model, tokenizer, prompts, caplog):
    first, _, last = model.model.layers
    kept = []  # A state that goes past the blocks between, as shared keys do.
    first.mlp.register_forward_hook(lambda _, __, out: kept.append(out))
    last.mlp.register_forward_hook(lambda _, __, out: out + kept.pop())
    found = scan(model, tokenizer, Probe(prompts, template="plain"))
    assert "slower" in caplog.text
    assert_is_plain(found, model, tokenizer, prompts)


def test_a_tree_that_changes_the_output_is_not_used(make_model, tokenizer, prompts, monkeypatch):
    monkeypatch.setattr(prefix_tree, "_known_obstacle", lambda _: None)  # Only the trial is left.
    model = make_model("lfm2")
    assert_is_plain(
        scan(model, tokenizer, Probe(prompts, template="plain")), model, tokenizer, prompts
    )


def test_on_longrope_a_short_and_a_long_prompt_score_as_they_do_alone(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope |= {"original_max_position_embeddings": 6, "rope_theta": 100.0, "factor": 8.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=48)
    prompts = ["the", "to sea", "the long one"]
    probe = Probe(prompts, template="plain")
    assert_is_plain(scan(model, tokenizer, probe), model, tokenizer, prompts)
    rows = AblationRunner(model, tokenizer, probe, mode="uniform", epsilon=0.0).rows
    assert [list(row.ends) for row in rows] == [[0, 1], [2]]


def test_a_row_stays_within_gpt_neos_window(make_model, tokenizer):
    model, prompts = make_model("gpt-neo"), ["abcd", "abef", "abgh", "abij"]
    probe = Probe(prompts, template="plain")
    assert_is_plain(scan(model, tokenizer, probe), model, tokenizer, prompts)
    rows = AblationRunner(model, tokenizer, probe, mode="uniform", epsilon=0.0).rows
    assert [len(row.tree) for row in rows] == [6, 6]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=9))
def test_in_a_tree_each_prompt_sees_itself_alone(prompts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_EXTRA_TOKENS", 5)
        rows = packing.pack_prompts(prompts, max_prompt=6, max_row=10)
    assert sorted(index for row in rows for index in row.ends) == list(range(len(prompts)))
    for row in rows:
        beginnings = {tuple(prompts[i][:n]) for i in row.ends for n in range(1, 8)}
        assert len(row.tree) == len(beginnings) <= 10
        inputs = row.inputs(torch.float32, "cpu")
        for index, end in row.ends.items():
            seen = torch.arange(len(row.tree)) <= end
            if "position_ids" in inputs:
                seen = inputs["attention_mask"][0, 0, end] == 0
                assert inputs["position_ids"][0, seen].tolist() == list(range(seen.sum()))
            assert inputs["input_ids"][0, seen].tolist() == prompts[index]


def test_nothing_moves_at_epsilon_one_or_for_a_head_without_output(model, tokenizer, prompts):
    probe = Probe(prompts, target="a")
    found = scan(model, tokenizer, probe, epsilon=1.0)
    assert max(found.kl.max(), abs(found.margin).max(), found.angle.max() / 100) < 1e-5
    model.model.layers[1].self_attn.o_proj.weight.data[:, 6:12] = 0
    assert [head for head, kl in scan(model, tokenizer, probe).scores().items() if kl < 1e-9] == [
        (1, 1)
    ]


def test_a_scan_leaves_the_model_as_it_was_also_when_interrupted(
    make_model, tokenizer, prompts, state_of
):
    model = make_model("gpt2").train()  # It has dropout.
    model.transformer.h[0].forward = wrapped_forward = model.transformer.h[0].forward
    state, calls = state_of(model), []
    first, second = (scan(model, tokenizer, prompts, batch_tokens=1) for _ in range(2))
    assert (first.kl == second.kl).all() and state_of(model) == state

    def interrupt(*_):
        calls.append(0)
        if len(calls) == 18:  # In a pass that skips the first block.
            assert model.transformer.h[0].forward is not wrapped_forward
            raise KeyboardInterrupt

    with model.transformer.ln_f.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        scan(model, tokenizer, prompts, batch_tokens=1)
    assert state_of(model) == state and model.transformer.h[0].forward is wrapped_forward


def test_the_scores_over_prompts(model, tokenizer, prompts):
    probe = Probe(prompts[:4], controls=prompts[4:], template="plain", target=["a", "b"], foil="c")
    found, (logits, hidden) = scan(model, tokenizer, probe), ends(model, tokenizer, prompts)
    after, moved = ends(model, tokenizer, prompts, [(1, 3)])
    kl = ships(logits, after).numpy()
    odds = [
        special.logsumexp(rows[:4, 3:5], axis=1) - rows[:4, 5].numpy() for rows in (logits, after)
    ]
    expected = {
        "kl": kl[:4].mean(),
        "specificity": kl[:4].mean() - kl[4:].mean(),
        "margin": (odds[0] - odds[1]).mean(),
        "angle": subspace_angle(hidden[:4], moved[:4]),
        "appearances": ((found.kl > found.kl[7]).sum(axis=0) < 10)[:4].sum(),
    }
    scores = {name: found.scores(name)[1, 3] for name in expected}
    assert scores == pytest.approx(expected, rel=1e-3)
    assert sum(found.scores("appearances").values()) == 10 * 4


def made(values, controls=0):
    values = np.array(values, dtype=float)
    probe = Probe(["p"] * (values.shape[1] - controls), controls=["c"] * controls)
    heads, angles = tuple((0, head) for head in range(len(values))), np.zeros(len(values))
    return Scan(probe, "uniform", 0, 1, (1, len(values)), (), heads, values, None, angles, angles)


def test_of_equal_heads_the_earlier_comes_first():
    found = made([[1], [2], [1], [2]])
    assert found.top(9) == [(0, 1), (0, 3), (0, 0), (0, 2)] == found.top(4, "appearances")


def test_an_interval_is_as_wide_as_the_standard_error_says():
    values = np.random.default_rng(0).normal(size=(1, 800)) + np.repeat([5, 2], 400)
    found, on_prompts, controls = made(values, controls=400), values[0, :400], values[0, 400:]
    for score, variance in (
        ("kl", on_prompts.var()),
        ("specificity", on_prompts.var() + controls.var()),
    ):
        half = 1.96 * (variance / 400) ** 0.5
        centre = found.scores(score)[0, 0]
        assert found.interval((0, 0), score) == pytest.approx(
            (centre - half, centre + half), abs=0.01
        )
    assert found.interval((0, 0), "angle") is None and made([[1.0]]).interval((0, 0)) is None


@pytest.mark.parametrize("score", ["angle", "kl"])
def test_sahara_is_the_greedy_search_against_the_intact_model(score, model, tokenizer, prompts):
    calls, prompts = [], prompts[:4]
    probe = Probe(prompts, template="plain")
    found = search(
        model, tokenizer, probe, score=score, batch_tokens=130, progress=lambda *c: calls.append(c)
    )
    (logits, hidden), group = ends(model, tokenizer, prompts), []

    def value(head):
        after, moved = ends(model, tokenizer, prompts, [*group, head])
        return subspace_angle(hidden, moved) if score == "angle" else ships(logits, after).mean()

    for step in range(3):
        values = {head: float(value(head)) for head in found.boards[0].heads if head not in group}
        group.append(max(values, key=values.get))
        assert found.boards[step].scores(score) == pytest.approx(values, rel=1e-3, abs=1e-3)
        assert found.scores[step] == pytest.approx(values[group[-1]], rel=1e-3)
    assert list(found.heads) == group and group[:1] == scan(model, tokenizer, probe).top(1, score)
    assert calls == sorted(calls) and calls[-1] == (33, 33)


def test_sahara_adds_a_head_even_when_the_score_falls(model, tokenizer, prompts):
    found = search(model, tokenizer, prompts, steps=12, score="angle")
    assert len(set(found.heads)) == 12 and min(np.diff(found.scores)) < 0


def test_a_saved_scan_loads_whole(model, tokenizer, tmp_path):
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why"}]
    found = search(model, tokenizer, Probe([chat, "how"], controls=["a"], target="b")).boards[1]
    found.save(tmp_path / "scan.json")
    np.testing.assert_equal(vars(Scan.load(tmp_path / "scan.json")), vars(found))
    found.plot(tmp_path / "heads.svg", "margin")
    assert "margin" in (tmp_path / "heads.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "margin"}, "needs a target"),
        ({"score": "specificity"}, "needs control prompts"),
        ({"score": "angle", "rank": 6}, "more prompts than its rank"),
        ({"score": "ships"}, "Use one of kl"),
        ({"steps": 13}, "from 1 to 12"),
        ({"rank": 7}, "from 1 to 6"),
        ({"layers": [5]}, "layers go from 0 to 2"),
        ({"layers": []}, "`layers` is empty"),
        ({"batch_tokens": 0}, "`batch_tokens` is 0"),
    ],
)
def test_bad_options_are_named(options, message, model, tokenizer, prompts):
    with pytest.raises(ValueError, match=message):
        search(model, tokenizer, prompts, **options)


def test_a_model_without_logits_or_with_broken_ones_is_refused(model, tokenizer, prompts):
    with pytest.raises(ValueError, match="gives no logits"):
        scan(model.model, tokenizer, prompts)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(ValueError, match="logits are not finite"):
        scan(model, tokenizer, prompts)
