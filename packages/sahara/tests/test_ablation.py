"""The hooks, against edits of the weights and against the attention patterns."""

import copy
from dataclasses import replace

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModel

from offprints.sahara import ablate
from offprints.sahara._adapters import heads as head_finder
from testkit.tiny import tiny_config

FAMILIES = [
    *(
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma",
        "gemma2",
        "gemma3",
        "gemma4",
        "gpt2",
        "gpt-neox",
    ),
    *("phi3", "olmo2", "mixtral", "llama+lora", "gpt2+lora"),
]
TOKENS = torch.randint(3, 40, (2, 4), generator=torch.Generator().manual_seed(0))


def edited(model, family, heads, mode, epsilon):
    """A copy with the same ablation in its weights."""
    model = copy.deepcopy(model)
    model = model.merge_and_unload() if "lora" in family else model
    for layer, head in heads:
        if family.startswith("gpt2"):
            attention, columns = model.transformer.h[layer].attn, slice(4 * head, 4 * head + 4)
            query = [attention.c_attn.weight[:, columns], attention.c_attn.bias[columns]]
            output = attention.c_proj.weight[columns]
        elif family == "gpt-neox":
            attention = model.gpt_neox.layers[layer].attention
            query = [
                parameter[12 * head : 12 * head + 4]
                for parameter in attention.query_key_value.parameters()
            ]
            output = attention.dense.weight[:, 4 * head : 4 * head + 4]
        else:
            attention = model.model.layers[layer].self_attn
            columns = slice(attention.head_dim * head, attention.head_dim * (head + 1))
            source = {"phi3": "qkv_proj", "olmo2": "q_norm"}.get(family, "q_proj")
            query = [weight[columns] for weight in getattr(attention, source).parameters()]
            output = attention.o_proj.weight[:, columns]
        for weight in query if mode == "uniform" else [output]:
            weight.data *= epsilon
    return model


@pytest.mark.parametrize("mode", ["uniform", "scale"])
@pytest.mark.parametrize("family", [*FAMILIES, "gpt-oss"])
@torch.no_grad()
def test_hooks_equal_a_weight_edit_and_leave_nothing(family, mode, make_model, state_of, device):
    model, tokens = make_model(family).to(device), TOKENS.to(device)
    model = model.double() if "lora" in family else model  # Merging an adapter rounds.
    heads, intact, state = [(0, 3), (1, 1), (1, 2)], model(tokens).logits, state_of(model)
    # A norm whose weight all heads share would undo any edit but one to zero.
    is_normed = family in ("qwen3", "gemma3", "gemma4") and mode == "uniform"
    for epsilon in (0.0,) if is_normed else (0.0, 1e-5, 0.4):
        with ablate(model, heads, mode=mode, epsilon=epsilon):
            found = model(tokens).logits
        expected = edited(model, family, heads, mode, epsilon)(tokens).logits
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
        assert (found - intact).abs().max() > 1e-3
    with ablate(model, heads, mode=mode, epsilon=1.0):
        assert model(tokens).logits.equal(intact)
    assert state_of(model) == state and model(tokens).logits.equal(intact)


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
@torch.no_grad()
def test_with_a_query_norm_a_whole_layer_equals_an_edit_of_the_norm(family, make_model):
    model = make_model(family)
    with ablate(model, [(1, head) for head in range(4)], epsilon=0.4):
        found = model(TOKENS).logits
    weight, offset = model.model.layers[1].self_attn.q_norm.weight, family == "gemma3"
    weight.copy_(0.4 * (weight + offset) - int(offset))
    torch.testing.assert_close(found, model(TOKENS).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_one_pattern_goes_flat_and_the_others_stay(family, make_model):
    model = make_model(family, attention="eager")
    before = model(TOKENS, output_attentions=True).attentions[1]
    with ablate(model, [(1, 2)]):
        after = model(TOKENS, output_attentions=True).attentions[1]
    flat = (torch.ones(4, 4).tril() / torch.arange(1, 5)[:, None]).expand(2, 4, 4)
    torch.testing.assert_close(after[:, 2], flat, atol=1e-3, rtol=0)
    assert after[:, [0, 1, 3]].equal(before[:, [0, 1, 3]])
    assert (before[:, 2] - flat).abs().max() > 0.01


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-neox"])
def test_generating_with_a_cache_is_ablated_too(family, make_model):
    model, heads = make_model(family), [(layer, head) for layer in range(3) for head in (0, 3)]

    def last_logits(model):
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
        return model.generate(TOKENS, output_logits=True, **options).logits[-1]

    with ablate(model, heads, epsilon=0.0):
        found = last_logits(model)
    assert found.equal(last_logits(edited(model, family, heads, "uniform", 0.0)))
    assert not found.allclose(last_logits(model), atol=1e-3)


def test_an_exception_leaves_nothing(model, state_of):
    model.train()
    state = state_of(model)
    with pytest.raises(KeyboardInterrupt), ablate(model, [(0, 0)]):
        raise KeyboardInterrupt
    assert state_of(model) == state


@torch.no_grad()
def test_a_head_named_twice_is_ablated_once_and_blocks_nest(model):
    with ablate(model, [(0, 1), (0, 1), (2, 0)], epsilon=0.5):
        expected = model(TOKENS).logits
    with ablate(model, torch.tensor([[0, 1]]), epsilon=0.5), ablate(model, [(2, 0)], epsilon=0.5):
        assert model(TOKENS).logits.equal(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@torch.no_grad()
def test_other_precisions_and_a_bare_decoder_pass_the_check(dtype, model):
    with ablate(model.to(dtype).model, [(0, 1)], epsilon=0.0):
        found = model(TOKENS).logits
    assert found.equal(edited(model, "llama", [(0, 1)], "uniform", 0.0)(TOKENS).logits)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("bloom", "BloomForCausalLM cannot be ablated"),
        ("bert", "no attention with a known query"),
    ],
)
def test_other_attention_is_refused(family, message, make_model, state_of):
    model = make_model(family)
    state = state_of(model)
    with pytest.raises(ValueError, match=message), ablate(model, [(0, 0)]):
        pass
    assert state_of(model) == state


def test_sinks_that_are_not_known_are_found_out(make_model, monkeypatch):
    found = head_finder._attention_layer
    monkeypatch.setattr(
        head_finder, "_attention_layer", lambda *given: replace(found(*given), sinks=None)
    )
    with pytest.raises(ValueError, match="mean of its values"), ablate(make_model("gpt-oss"), []):
        pass


def test_an_unknown_query_norm_is_found_out(make_model, monkeypatch):
    monkeypatch.setattr("offprints.sahara._adapters.heads._QUERIES", ("q_proj",))
    for family, message in (("qwen3", "undoes the scaling"), ("olmo2", "moves other heads")):
        with pytest.raises(ValueError, match=message), ablate(make_model(family), []):
            pass


def test_a_model_that_lost_its_causal_mask_is_refused(model):
    for block in model.model.layers:
        block.self_attn.is_causal = False
    with pytest.raises(ValueError, match="sees later tokens"), ablate(model, []):
        pass


@torch.no_grad()
def test_a_compiled_model_is_ablated_too(model):
    compiled = torch.compile(model, backend="eager")
    intact = compiled(TOKENS).logits
    with ablate(compiled, [(1, 1)], epsilon=0.0):
        found = compiled(TOKENS).logits
    assert found.equal(edited(model, "llama", [(1, 1)], "uniform", 0.0)(TOKENS).logits)
    assert compiled(TOKENS).logits.equal(intact)


def test_virtual_tokens_are_refused_though_the_base_has_passed(model):
    with ablate(model, []):
        pass
    tuned = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="virtual tokens"), ablate(tuned, []):
        pass


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        ([(0, 4)], {}, r"no head \(0, 4\).* heads to 3"),
        ([(3, 0)], {}, "layers go from 0 to 2"),
        ([(-1, 0)], {}, "no head"),
        ((0, 1), {}, "list of .* pairs"),
        ([(0, 1.5)], {}, "list of .* pairs"),
        ([], {"mode": "zero"}, "uniform, scale"),
        ([], {"epsilon": float("nan")}, "`epsilon` is nan"),
    ],
)
def test_bad_arguments_are_named(heads, options, message, model):
    with pytest.raises(ValueError, match=message), ablate(model, heads, **options):
        pass


def test_what_is_no_decoder_is_refused(make_model):
    for other in ("gpt2", torch.nn.Linear(2, 2)):
        with pytest.raises(ValueError, match="Give a Hugging Face decoder"), ablate(other, []):
            pass
    with pytest.raises(ValueError, match="Layer 1 has no"), ablate(make_model("lfm2"), [(1, 0)]):
        pass
    with ablate(AutoModel.from_config(tiny_config("gpt-neo")), [(0, 1)]):
        pass
