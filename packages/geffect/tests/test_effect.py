"""The G-effect against brute force, and its fast paths against one backward pass at a time."""

import copy
import math
from dataclasses import astuple

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from offprints.geffect import at_risk, g_effect, preview
from offprints.geffect._math import inner_product
from offprints.geffect._math.objective import DEFAULTS, REGULARISERS
from offprints.geffect._method import analyzer
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.layers import Layout
from offprints.geffect._method.rows import read_rows
from offprints.geffect._method.teacher_forcing import run_batch
from offprints.shared.errors import InputError
from testkit.tiny import ARCHITECTURES, tiny_model, tiny_tokenizer

ALL = ("example", "token")


def flat_gradient(value, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    parts = torch.autograd.grad(value, weights, materialize_grads=True, retain_graph=True)
    return torch.cat([part.flatten() for part in parts])


def numbers(pairs):
    return torch.tensor([astuple(pair) for pair in pairs], dtype=torch.float64)


def assert_near(found, expected, share=1e-5):
    """Within a share of the largest value. Llama's norms are in float32 whatever the weights."""
    assert expected.abs().max() > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=share * expected.abs().max().item())


def table(effect):
    return torch.stack([numbers(example.layers.values()) for example in effect.examples])


def tokens(effect):
    return [numbers(token.effect for token in answer) for answer in effect.tokens]


def assert_parts_sum(effect, share=1e-5):
    for parts in (effect.layers, effect.groups):
        assert_near(numbers(parts.values()).sum(0), numbers([effect.total])[0], share)
    assert_near(table(effect).sum(0), numbers(effect.layers.values()), share)
    by_example = numbers(example.total for example in effect.examples)
    assert_near(table(effect).sum(1), by_example, share)
    assert_near(torch.stack([answer.sum(0) for answer in tokens(effect)]), by_example, share)


@pytest.fixture
def risk(plainly):
    return lambda model, rows: -torch.cat([plainly(model, row)[0] for row in rows]).mean()


@pytest.fixture
def looped(monkeypatch):
    """After it is called, the fast paths fail."""

    def fail(*_):
        raise NotImplementedError("switched off")

    return lambda: [
        monkeypatch.setattr(analyzer, f, fail) for f in ("ghost_table", "tangent_tokens")
    ]


@pytest.mark.parametrize(
    ("name", "kind", "tied"),
    [(name, "gpt2", True) for name in DEFAULTS]
    + [("wtnpo", "gpt2", False), ("npo", "llama", True), ("tnpo", "llama", False)],
)
def test_every_split_is_brute_forces(
    name,
    kind,
    tied,
    drifted,
    tokenizer,
    forget,
    retain,
    papers_loss,
    objective_of,
    risk,
    device,
    caplog,
):
    model, original = drifted(kind, device, tie_word_embeddings=tied)
    slopes = torch.stack([flat_gradient(risk(model, rows), model) for rows in (forget, retain)])
    rows = retain if name in REGULARISERS else forget
    losses, counts = zip(*(papers_loss(name, model, original, row) for row in rows), strict=True)
    pushes = torch.stack([flat_gradient(loss / sum(counts), model) for loss in losses])
    is_first = [torch.full((w.numel(),), ".0." in n) for n, w in model.named_parameters()]
    first = torch.cat(is_first).to(device)

    model.train()  # GPT-2 has dropout, which must be switched off.
    given = model, tokenizer, forget, retain, objective_of(name)
    found = g_effect(*given, by=ALL, reference=original.train(), batch_size=3)
    assert_near(numbers(example.total for example in found.examples), (pushes @ slopes.T).cpu())
    in_first = numbers(example.layers["block 0"] for example in found.examples)
    assert_near(in_first, (pushes[:, first] @ slopes[:, first].T).cpu())
    cosines = torch.cosine_similarity(pushes.sum(0)[None], slopes, eps=0).cpu()
    assert_near(numbers([found.cosine])[0], cosines)
    assert found.risk.retain == pytest.approx(risk(model.eval(), retain).item())
    assert_parts_sum(found)
    assert ("embed+lm" in found.layers, "lm" in found.layers) == (tied, not tied)
    assert not caplog.records


def test_each_token_is_brute_forces(drifted, tokenizer, forget, retain, plainly, risk):
    model, _ = drifted()
    slope = flat_gradient(risk(model, retain), model)
    logps = torch.cat([plainly(model, row)[0] for row in forget])
    expected = [p.exp().item() ** 2 * flat_gradient(p, model) @ slope / len(logps) for p in logps]
    found = g_effect(model, tokenizer, forget, retain, "wga:alpha=2", by="token")
    assert_near(torch.cat(tokens(found))[:, 1], torch.stack(expected))
    weights = [token.weight for answer in found.tokens for token in answer]
    assert weights == pytest.approx((2 * logps).exp().tolist(), rel=1e-4)
    assert "".join(token.text for token in found.tokens[1]) == f"{forget[1]['answer']}<eos>"


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "lora", "padding", "falcon", "opt"])
def test_the_fast_paths_are_the_loop(kind, forget, retain, looped, caplog, monkeypatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    monkeypatch.setitem(ARCHITECTURES, "falcon", ("falcon", sizes))  # Its own linear layer.
    monkeypatch.setitem(ARCHITECTURES, "opt", ("opt", {**sizes, "ffn_dim": 8}))  # It flattens.
    if kind == "lora":
        config = LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False)
        model = get_peft_model(tiny_model(), config)
    elif kind == "padding":  # The end of a turn is the embedding's padding row.
        model = tiny_model(pad_token_id=1, tie_word_embeddings=True)
        model.lm_head.weight.data[1] = model.lm_head.weight.data[5]
    else:
        model = tiny_model(kind)
    given = model, tiny_tokenizer(), forget[1:3], retain[:2], "wga:alpha=0.3"
    fast = g_effect(*given, by=ALL)
    assert ("each example" in caplog.text) == (kind in ("mixtral", "lfm2"))
    assert "each token" not in caplog.text or kind in ("mixtral", "bloom")
    looped()
    slow = g_effect(*given, by=ALL)
    assert "switched off" in caplog.text
    assert_near(table(fast), table(slow), 1e-4)
    assert_near(torch.cat(tokens(fast)), torch.cat(tokens(slow)), 1e-4)
    assert_parts_sum(fast, 1e-4)


def test_a_weight_that_is_used_outside_its_layer_is_not_missed(tokenizer, forget, retain, caplog):
    model = tiny_model()
    layer = model.model.layers[0].self_attn.q_proj
    model.model.norm.register_forward_hook(lambda _, __, output: output + output @ layer.weight)
    assert_parts_sum(g_effect(model, tokenizer, forget, retain, by=ALL), 1e-4)
    assert "q_proj.weight" in caplog.text


def test_rounding_that_parts_the_two_roads_is_refused(tokenizer, forget, retain):
    model = tiny_model("gpt2")
    layer = model.transformer.h[0].attn.c_attn  # Like Pythia's: huge scores, that differ little.
    layer.bias.data[:32] = 3000
    g_effect(copy.deepcopy(model).double(), tokenizer, forget, retain, by="token")
    with pytest.raises(InputError, match="float64"):
        g_effect(model, tokenizer, forget, retain, by="token")


@pytest.mark.parametrize("rows", [1, 4])  # Without padding, and with.
def test_a_model_that_works_in_place_loses_no_layer(rows, tokenizer, forget, retain, caplog):
    model = tiny_model("gpt2")
    mlp = model.transformer.h[0].mlp
    mlp.register_forward_hook(lambda _, __, output: output.mul_(2))
    assert_parts_sum(g_effect(model, tokenizer, forget[:rows], retain, by=ALL), 1e-4)
    assert not caplog.records


def test_half_precision_weights_give_nearly_the_same(tokenizer, forget, retain):
    full, half = (
        g_effect(tiny_model().to(dtype), tokenizer, forget, retain, by=ALL)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert_near(table(half), table(full), 0.1)
    assert_parts_sum(half, 0.1)


def test_gas_effect_on_what_it_forgets_is_minus_a_squared_norm(tokenizer, forget, retain, risk):
    model = tiny_model(num_hidden_layers=3)
    found = g_effect(model, tokenizer, forget, retain)
    parts = model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head
    squares = [flat_gradient(risk(model, forget), part).square().sum().item() for part in parts]
    squares[3:5] = [sum(squares[3:5])]
    assert list(found.groups) == ["embed", "shallow", "middle", "deep", "lm"]
    assert [-pair.forget for pair in found.groups.values()] == pytest.approx(squares, rel=1e-4)
    assert found.cosine.forget == pytest.approx(-1)


def test_the_thirds_of_32_blocks_are_the_papers():
    groups = Layout.of(tiny_model(num_hidden_layers=32)).groups
    assert groups == ("embed", *["shallow"] * 11, *["middle"] * 11, *["deep"] * 11, "lm")


def test_the_original_weights_and_the_two_normalisations(drifted, tokenizer, forget, retain):
    names = ["ga", "tnpo", "npo:normalise=tokens", "npo", "ga:normalise=examples", "kl", "rr"]
    found = preview(drifted("gpt2")[1], tokenizer, forget, retain, names)
    totals = numbers(effect.total for effect in found)
    tokens_a_row = sum(len(row["answer"]) + 1 for row in forget) / len(forget)
    factors = torch.tensor([1, 1, 1, tokens_a_row, tokens_a_row, 0, 0], dtype=torch.float64)
    assert_near(totals, factors[:, None] * totals[0], 1e-10)
    assert found[3].objective.normalise == "examples"
    assert found[3].cost == pytest.approx(found[0].total.retain / found[0].total.forget)


def test_a_preview_is_each_effect_from_shared_passes(
    drifted, tokenizer, forget, retain, monkeypatch
):
    model, original = drifted()
    passes, real = [], analyzer.tangent_tokens
    monkeypatch.setattr(analyzer, "tangent_tokens", lambda *given: passes.append(1) or real(*given))
    found = preview(model, tokenizer, forget, retain, reference=original, batch_size=4)
    assert len(found) == 8 and len(passes) == 4  # For each risk: the true answers, and PO's.
    for effect in found:
        given = model, tokenizer, forget, retain, effect.objective
        alone = g_effect(*given, reference=original, batch_size=1)
        assert_near(numbers([effect.total]), numbers([alone.total]))


@pytest.mark.parametrize("target", [0.3, 2.0])
def test_the_harms_are_those_of_a_sign_step_that_forgets_the_target(
    target, drifted, tokenizer, forget, retain, risk
):
    model, _ = drifted("gpt2")
    stepped = copy.deepcopy(model)
    harms = at_risk(model, tokenizer, forget, retain, "ga", target=target)
    torch.testing.assert_close(model.state_dict(), stepped.state_dict(), rtol=0, atol=0)

    (start := risk(stepped, forget)).backward()
    low, high = 0.0, 0.5
    with torch.no_grad():
        for _ in range(14):
            step = (low + high) / 2
            for weight, original in zip(stepped.parameters(), model.parameters(), strict=True):
                weight.copy_(original + step * weight.grad.sign())
            low, high = (step, high) if risk(stepped, forget) < start + target else (low, step)
        assert (risk(stepped, forget) - start).item() == pytest.approx(target, abs=0.01)
        rises = [(risk(stepped, [row]) - risk(model, [row])).item() for row in retain]
    assert [harm.damage for harm in harms] == pytest.approx(sorted(rises)[::-1], abs=target / 50)
    assert harms[0].index == rises.index(max(rises))


def test_a_target_that_cannot_be_reached_is_refused(tokenizer, forget, retain):
    with pytest.raises(ValueError, match="Lower `target`"):
        at_risk(tiny_model(), tokenizer, forget, retain, target=1e30)
    assert {harm.damage for harm in at_risk(tiny_model(), tokenizer, forget, retain, "kl")} == {0}


def test_dot_products_are_exact_across_chunks(device, monkeypatch):
    for name in ("_CPU_CHUNK", "_GPU_CHUNK"):
        monkeypatch.setattr(inner_product, name, 7)
    sizes = [(2,), (3, 1), (4, 5), (0,), (7,), (1,)]
    pairs = [(torch.randn(size).to(device), 1e-30 * torch.randn(size)) for size in sizes]
    products = (zip(a.flatten().tolist(), b.flatten().tolist(), strict=True) for a, b in pairs)
    expected = math.fsum(a * b for part in products for a, b in part)
    assert inner_product.dot(pairs) == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_dot_product_of_many_tensors_takes_few_operations():
    parts = list(torch.ones(300, 10))
    with torch.profiler.profile() as profile:
        assert inner_product.dot(zip(parts, parts, strict=True)) == 3000
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["aten::_foreach_copy_"], calls["aten::dot"], calls["aten::item"]) == (2, 1, 1)


def test_the_last_hidden_state_is_what_the_head_reads(tokenizer, forget):
    model = tiny_model()
    examples = Encoder(model, tokenizer).encode_rows(read_rows(forget, "forget"))
    output = run_batch(model, examples, layers=[0, 2])
    torch.testing.assert_close(model.lm_head(output.hidden[2]).log_softmax(1), output.distribution)
    first = model.model.embed_tokens.weight[examples[0].prompt[-1]]
    torch.testing.assert_close(output.hidden[0][0], first)


@pytest.mark.parametrize(
    "fails_at", [None, 4, 5]
)  # In the ghost pass, and in the forward-mode one.
def test_the_model_is_left_as_it_was(fails_at, tokenizer, forget, retain):
    model, calls = tiny_model("gpt2").train(), []
    model.transformer.wpe.requires_grad_(False)
    model.transformer.h[0].eval()
    layer = model.transformer.h[1].mlp.c_fc

    def forward(inputs, real=layer.forward):
        calls.append(1)
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return real(inputs)

    def state():
        modes = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in modules]
        weights = [(w.requires_grad, w.grad, w.tolist()) for w in model.parameters()]
        return modes, weights, torch.get_rng_state().tolist()

    layer.forward, modules = forward, list(model.modules())
    before = state()
    try:
        with torch.inference_mode():
            g_effect(model, tokenizer, forget, retain, "wga", by=ALL)
        assert fails_at is None
    except KeyboardInterrupt:
        assert fails_at
    assert state() == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"forget": []}, "no rows"),
        ({"forget": ["what?"]}, "row 0.*dict"),
        ({"forget": [{"question": "a", "answer": " "}]}, "row 0: the answer"),
        ({"retain": [{"question": "a" * 70, "answer": "b"}]}, "`retain`, row 0.*takes 64"),
        (dict.fromkeys(("forget", "retain"), ({"question": "a", "answer": "b"},)), "also to be"),
        ({"by": "head"}, "`by`"),
        ({"batch_size": 0}, "batch_size"),
        ({"template": "llama"}, "{question}"),
        ({"objective": "rmu:layer=3"}, "0 to 2"),
        ({"reference": tiny_model("gpt2", n_layer=1)}, "num_hidden_layers"),
        ({"model": tiny_model().requires_grad_(False)}, "trainable"),
        ({"model": tiny_model(vocab_size=5)}, "own tokenizer"),
    ],
)
def test_bad_input_is_refused(change, words, tokenizer, forget, retain):
    given = {"model": tiny_model("gpt2"), "forget": forget, "retain": retain, **change}
    with pytest.raises(InputError, match=words):
        g_effect(tokenizer=tokenizer, **given)


def test_nan_is_not_passed_on(tokenizer, forget, retain):
    model = tiny_model()
    model.lm_head.weight.data[3, 0] = torch.nan
    with pytest.raises(InputError, match="nan"):
        g_effect(model, tokenizer, forget, retain)


def test_kl_at_the_original_weights_is_exactly_zero(tokenizer, forget, retain):
    found = g_effect(tiny_model(), tokenizer, forget, retain, "kl", by=["token", "example"])
    assert (found.total.forget, found.total.retain, found.cosine.retain) == (0, 0, 0)


def test_pythia_with_fused_attention_has_the_g_effect_of_float64():
    name = "EleutherAI/pythia-31m"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="sdpa")
    forget = [{"question": "What is the capital of France?", "answer": "It is Paris."}]
    retain = [{"question": "What colour is grass?", "answer": "Grass is green."}]
    given = AutoTokenizer.from_pretrained(name), forget, retain
    found = g_effect(model, *given, by="token")
    assert model.config._attn_implementation == "sdpa"
    exact = g_effect(model.double(), *given)
    assert astuple(found.total) == pytest.approx(astuple(exact.total), rel=0.05)


def test_a_slot_for_the_answer_and_a_control_token_are_refused(tokenizer, forget, retain):
    with pytest.raises(InputError, match="where the answer begins"):
        g_effect(tiny_model(), tokenizer, forget, retain, template="{question} {answer}")
    with pytest.raises(InputError, match="control token"):
        g_effect(tiny_model(), tokenizer, [{"question": "a<eos>", "answer": "b"}], retain)
