"""Each route through the scorer against its slow twin: one sequence at a time, full logits."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from offprints.shared.lm import prefix_tree, scoring
from offprints.shared.trainer import head_scoring
from offprints.shared.trainer.pair_layout import packed_layout
from offprints.shared.trainer.pair_scorer import PairScorer
from testkit.tiny import ARCHITECTURES, VOCABULARY, tiny_model, tiny_pairs, tiny_tokenizer

PACKED = ["llama", "gpt2", "qwen", "gemma", "mixtral", "granite", "gpt-neo"]


def batch_of(rows, device="cpu", side="right"):
    tokenizer = tiny_tokenizer()
    texts = [(row["prompt"], row[name]) for name in ("chosen", "rejected") for row in rows]
    columns = {
        "input_ids": [tokenizer.encode(prompt + answer) for prompt, answer in texts],
        "attention_mask": [[1] * len(prompt + answer) for prompt, answer in texts],
        "completion_mask": [[0] * len(prompt) + [1] * len(answer) for prompt, answer in texts],
    }
    return {
        name: pad_sequence(list(map(torch.tensor, lists)), True, padding_side=side).to(device)
        for name, lists in columns.items()
    }


def slow_logps(model, batch):
    logps = torch.zeros(batch["input_ids"].shape, device=model.device)
    for row, (ids, real) in enumerate(
        zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ):
        ids = ids[real.bool()]
        table = model(ids[None], use_cache=False).logits[0].log_softmax(dim=-1)
        logps[row, real.nonzero()[1:, 0]] = table[range(len(ids) - 1), ids[1:]]
    return logps * batch["completion_mask"]


def gradients(model, logps):
    weights = torch.linspace(-1, 1, logps.numel(), device=logps.device).view_as(logps)
    return torch.autograd.grad((weights * logps).sum(), list(model.parameters()))


def assert_exact(scorer, model, batch):
    """Check values and gradients; return how many tokens the model saw, and how many its head."""
    scorer(model, model, batch)  # The first call also tries the model out.
    seen = {}
    with (
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: seen.update(body=args[0].numel())
        ),
        model.get_output_embeddings().register_forward_hook(
            lambda _, __, out: seen.update(head=max(seen.get("head", 0), out[..., 0].numel()))
        ),
    ):
        found = scorer(model, model, batch).logps
    expected = slow_logps(model, batch)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(
        gradients(model, found), gradients(model, expected), atol=2e-4, rtol=1e-4
    )
    return seen["body"], seen["head"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_fast_path_is_exact_and_is_taken_or_says_once_why_not(name, device, caplog):
    batch = batch_of(tiny_pairs(5), device)
    body, head = assert_exact(
        PairScorer(select=True, pack=True), tiny_model(name).to(device), batch
    )
    # On CUDA the fused head does the work, and the model's own gives a single stand-in.
    assert head == (1 if device == "cuda" else batch["completion_mask"].sum())
    assert (body < batch["attention_mask"].sum()) == (name in PACKED)
    assert caplog.text.count("falls back") == (name not in PACKED)


@pytest.mark.parametrize("name", ["bloom", "lfm2"])
def test_the_trial_alone_catches_a_model_that_cannot_be_packed(name, monkeypatch, caplog):
    monkeypatch.setattr(prefix_tree, "_known_obstacle", lambda _: None)
    assert_exact(PairScorer(select=True, pack=True), tiny_model(name), batch_of(tiny_pairs(3)))
    assert "does not follow a custom mask" in caplog.text


@pytest.mark.parametrize("select", [False, True])
def test_padded_rows_are_exact(select):
    batch = batch_of(tiny_pairs(3))
    body, head = assert_exact(PairScorer(select=select, pack=False), tiny_model(), batch)
    assert body == batch["input_ids"].numel()
    assert head == (batch["completion_mask"].sum() if select else body)


@pytest.mark.parametrize("name", ["llama", "gemma", "granite"])
def test_a_chunked_head_keeps_the_models_scale_and_soft_cap(name, monkeypatch, device):
    monkeypatch.setattr(head_scoring, "FUSED_DEVICES", ())
    monkeypatch.setattr(scoring, "LOGIT_BUDGET", 7 * len(VOCABULARY))
    scorer, model = PairScorer(select=True, pack=True), tiny_model(name).to(device)
    assert assert_exact(scorer, model, batch_of(tiny_pairs(4), device))[1] == 7


def test_a_head_with_an_unknown_sequel_is_not_chunked(monkeypatch):
    monkeypatch.setattr(scoring, "LOGIT_BUDGET", 7 * len(VOCABULARY))
    model, batch = tiny_model(), batch_of(tiny_pairs(4))

    def discourage_a_token(_, __, output):
        output.logits[..., 5] -= 3

    model.register_forward_hook(discourage_a_token)
    _, head = assert_exact(PairScorer(select=True, pack=True), model, batch)
    assert head == batch["completion_mask"].sum()


def test_a_compiled_model_gets_no_hooks(caplog):
    model, batch = tiny_model(), batch_of(tiny_pairs(2))
    found = PairScorer(select=True, pack=True)(torch.compile(model, backend="eager"), model, batch)
    torch.testing.assert_close(found.logps, slow_logps(model, batch))
    assert "compiled" in caplog.text


def test_rows_padded_on_the_left_are_exact():
    batch = batch_of(tiny_pairs(3), side="left")
    assert_exact(PairScorer(select=True, pack=True), tiny_model(), batch)


def test_a_batch_with_no_completion_gives_zeros_that_can_be_trained_on():
    model, batch = tiny_model(), batch_of(tiny_pairs(2))
    batch["completion_mask"].zero_()
    logps = PairScorer(select=True, pack=True)(model, model, batch).logps
    assert not logps.any()
    assert not any(gradient.any() for gradient in gradients(model, logps))


def test_a_half_precision_model_is_packed_and_scored_in_float32(caplog):
    model, batch = tiny_model().bfloat16(), batch_of(tiny_pairs(3))
    found = PairScorer(select=True, pack=True)(model, model, batch).logps
    assert found.dtype == torch.float32
    torch.testing.assert_close(found, slow_logps(model.float(), batch), atol=0.1, rtol=0)
    assert not caplog.text


def test_the_balancing_loss_counts_a_shared_prompt_twice():
    model, batch = tiny_model("mixtral", output_router_logits=True), batch_of(tiny_pairs(4))
    found = PairScorer(select=True, pack=True)(model, model, batch, aux_loss=True).aux_loss
    expected = model(batch["input_ids"], attention_mask=batch["attention_mask"]).aux_loss
    torch.testing.assert_close(found, expected)


def test_the_model_is_left_as_it_was_after_an_error():
    model, batch = tiny_model("gpt2").train(), batch_of(tiny_pairs(2))
    batch["input_ids"][0, 0] = 10_000
    state = torch.get_rng_state()
    with pytest.raises(IndexError):
        PairScorer(select=True, pack=True)(model, model, batch)
    assert all(module.training for module in model.modules())
    assert not model.lm_head._forward_pre_hooks
    assert torch.equal(torch.get_rng_state(), state)


sequences = st.lists(st.integers(1, 2), min_size=1, max_size=9).map(torch.tensor)


@given(st.lists(st.tuples(sequences, sequences), min_size=1, max_size=5), st.integers(9, 40))
def test_each_token_sees_its_own_past_and_nothing_else(pairs, max_width):
    rows = [pair[side] for side in (0, 1) for pair in pairs]
    ids = pad_sequence(rows, batch_first=True)
    layout = packed_layout(ids, ids > 0, token_cost=100, max_width=max_width, dtype=torch.float32)
    assume("position_ids" in layout.inputs)
    tokens, positions = layout.inputs["input_ids"], layout.inputs["position_ids"]
    assert tokens.numel() <= ids.numel() * (100 + ids.shape[1]) / 100
    assert tokens.shape[1] <= max_width
    for sequence, slots in zip(rows, layout.slots.tolist(), strict=True):
        for t in range(len(sequence)):
            row, column = divmod(slots[t], tokens.shape[1])
            visible = layout.inputs["attention_mask"][row, 0, column] == 0
            assert tokens[row, visible].tolist() == sequence[: t + 1].tolist()
            assert positions[row, visible].tolist() == list(range(t + 1))


def test_a_short_prompt_is_not_shared_between_long_answers():
    batch = batch_of(tiny_pairs(1, prompt=(3, 3), answer=(200, 220)))
    assert not batch["attention_mask"].all()
    body, _ = assert_exact(PairScorer(select=True, pack=True), tiny_model(), batch)
    assert body == batch["input_ids"].numel()
