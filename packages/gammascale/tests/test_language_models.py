"""A target for each token, and a stock GPT-2 with tied embeddings."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from offprints.gammascale import GammaScaled, Recipe, sweep, trace
from offprints.gammascale._method.batches import Batches
from offprints.shared.errors import InputError

RECIPE = Recipe(steps=6, batch_size=4, loss="cross-entropy", single_rate=True)


def gpt2():
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def bigram():
    return nn.Sequential(nn.Embedding(11, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 11))


def token_loss(logits, targets):
    return nn.functional.cross_entropy(logits.mT, targets)


@pytest.fixture
def text():
    tokens = torch.randint(11, (60, 7))
    return tokens, ((tokens + 1) % 11).masked_fill(torch.rand(60, 7) < 0.3, -100)


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.05), ("adam", 0.01)])
@pytest.mark.parametrize("build", [bigram, gpt2])
def test_a_cell_is_a_run_with_torchs_own_loss_and_optimiser(build, optimizer, lr, text):
    module, recipe = build().double(), replace(RECIPE, optimizer=optimizer)
    grid = {"gammas": [0.5, 2], "learning_rates": [lr], "resolution": None, "seeds": [0]}
    for cell in sweep(module, text, recipe=recipe, **grid).cells:
        model = GammaScaled(copy.deepcopy(module), gamma=cell.gamma)
        groups = [{"params": model.parameters(), "lr": lr, "eps": 1e-8 / cell.gamma}]
        torch_optimizer = (torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam)(groups)
        for step, (inputs, targets) in enumerate(batches := Batches(text, recipe, 0), 1):
            torch.manual_seed(step)  # The dropout masks.
            torch_optimizer.zero_grad()
            token_loss(model(inputs), targets).backward()
            torch_optimizer.step()
        inputs, targets = batches.held_out
        logits = model.eval()(inputs)
        assert cell.loss == pytest.approx(token_loss(logits, targets).item(), rel=1e-7)
        hits = (logits.argmax(-1) == targets).sum() / (targets >= 0).sum()
        assert cell.accuracy == pytest.approx(hits.item())


def test_the_search_finds_a_language_models_lazy_exponent():
    tokens = torch.randint(11, (200, 7))  # Targets with no noise would let any rate train.
    text = tokens, (tokens + torch.randint(3, (200, 7))) % 11
    recipe = replace(RECIPE, steps=20, optimizer="adam")
    found = sweep(bigram, text, recipe=recipe, gammas=[1e-5, 1e-4, 1e-3], seeds=[0])
    assert found.lazy.value == pytest.approx(1, abs=0.05)


def test_other_training_targets_are_not_taken_from_the_cache(text, tmp_path):
    options = {"recipe": RECIPE, "gammas": [1], "learning_rates": [0.5], "resolution": None}
    options |= {"seeds": [0], "cache": tmp_path}
    before = sweep(bigram, text, **options).cells
    *_, (last_inputs, _) = Batches(text, RECIPE, 0)
    text[1][(text[0] == last_inputs[0]).all(1)] = 3
    assert sweep(bigram, text, **options).cells != before


def test_what_does_not_fit_a_language_model_is_refused(text):
    tokens, targets = text
    labels = tokens.masked_fill(targets < 0, -100)  # Unshifted, as Hugging Face takes them.
    for words, call in {
        "cross-entropy": lambda: sweep(bigram, text, recipe=replace(RECIPE, loss="mse")),
        r"shape \(6,\), and its logits": lambda: sweep(bigram, (tokens, targets[:, 1:])),
        "are -100": lambda: sweep(bigram, (tokens, targets * 0 - 100), recipe=RECIPE),
        "only learn to copy": lambda: sweep(bigram, (tokens, labels), recipe=RECIPE),
        "single_rate=True": lambda: sweep(gpt2, text, recipe=replace(RECIPE, single_rate=False)),
        "`trace` needs": lambda: trace(bigram, text, [(1, 1)], recipe=RECIPE),
    }.items():
        with pytest.raises(InputError, match=words):
            call()


def test_at_gamma_1_a_kept_output_reproduces_plain_adamw(text):
    plain, curves = gpt2(), []
    for model in (GammaScaled(copy.deepcopy(plain), gamma=1, keep_output=True), plain):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
        for _ in range(8):
            optimizer.zero_grad()
            output = model(text[0])
            losses.append(token_loss(getattr(output, "logits", output), text[1]))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    assert curves[0].equal(curves[1]) and curves[0][-1] < curves[0][0]


def test_a_kept_output_starts_at_the_modules_and_scales_only_the_change(text):
    start = gpt2().eval()
    model = GammaScaled(copy.deepcopy(start), gamma=4, keep_output=True)
    initial = start(text[0]).logits
    assert model(text[0]).equal(initial)
    nn.init.normal_(model.module.lm_head.weight)
    expected = 0.75 * initial + 0.25 * model.module(text[0]).logits
    torch.testing.assert_close(model(text[0]), expected)
    with pytest.raises(InputError, match="keep_output=True"):
        GammaScaled(gpt2(), gamma=4).load_state_dict(model.state_dict())


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_token_ids_may_be_stored_compactly(dtype):
    tokens = torch.randint(11, (60, 8)).numpy()
    options = {"recipe": RECIPE, "gammas": [1], "learning_rates": [0.5], "resolution": None}
    expected, found = (
        sweep(bigram, (ids[:, :-1], ids[:, 1:]), **options, seeds=[0]).cells
        for ids in (tokens, tokens.astype(dtype))
    )
    assert found == expected


@pytest.mark.parametrize(("first_id", "length"), [(11, 8), (0, 12)])
def test_text_that_the_model_cannot_hold_names_both_causes(first_id, length):
    tokens = first_id + torch.randint(11, (60, length))
    with pytest.raises(InputError, match=r"vocabulary.*context length"):
        sweep(gpt2, (tokens[:, :-1], tokens[:, 1:]), recipe=RECIPE)
