"""The partition, against what each weight is seen to do in the model."""

import copy
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from offprints.adam_mini import AdamMini, plan
from offprints.shared.errors import InputError
from testkit.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("error:Adam-mini guessed")

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 20}
MLP = {"intermediate_size": 24}
GROUPED = {**MLP, "num_key_value_heads": 2, "pad_token_id": 0}
LATENT = {"q_lora_rank": 6, "kv_lora_rank": 6, "qk_rope_head_dim": 2, "qk_nope_head_dim": 4}

# Name -> (Transformers' model type, its options). The first eight are checked layer by layer.
FAMILIES = {
    "llama": ("llama", {**GROUPED, "head_dim": 6}),
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt_neox", MLP),
    "phi3": ("phi3", GROUPED),
    "bert": ("bert", MLP),
    "t5": ("t5", {"d_kv": 6, "d_ff": 24}),
    "vit": ("vit", {**MLP, "image_size": 8, "patch_size": 4}),
    "mixtral": ("mixtral", {**GROUPED, "num_local_experts": 3}),
    "bloom": ("bloom", {}),
    "falcon": ("falcon", {"multi_query": False}),
    "falcon-one-key": ("falcon", {"multi_query": True}),
    "falcon-grouped": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "bigcode": ("gpt_bigcode", {"multi_query": False}),
    "bigcode-one-key": ("gpt_bigcode", {"multi_query": True}),
    "mpt": ("mpt", {}),
    "modernbert": ("modernbert", {**MLP, "pad_token_id": 0}),
    "persimmon": ("persimmon", {**MLP, "qk_layernorm": False}),
    "codegen": ("codegen", {"rotary_dim": 4, "num_attention_heads": 8}),
    "qwen3.5": ("qwen3_5_text", {**GROUPED, "head_dim": 8, "layer_types": ["full_attention"]}),
    "deberta": ("deberta", MLP),
    "distilbert": ("distilbert", {"hidden_dim": 24}),
    "deepseek": ("deepseek_v3", {**MLP, **LATENT, "num_key_value_heads": 4, "v_head_dim": 3}),
}


def family(name, auto=AutoModel, **more):
    kind, options = FAMILIES[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | options | more)
    return auto.from_config(config, attn_implementation="eager").eval()


def observed_blocks(model, **options):
    """Label each weight with its block, as a step reveals it: m / √v has one v in a block."""
    model, torch_seed = copy.deepcopy(model).double(), torch.Generator().manual_seed(0)
    for p in model.parameters():
        p.data.zero_()
        p.grad = torch.rand(p.shape, dtype=p.dtype, generator=torch_seed) + 1
    AdamMini(model, lr=1, plan=plan(model, **options), backend="torch").step()
    return {name: (p.grad / p).round(decimals=11) for name, p in model.named_parameters()}


def groups(labels):
    """The sets of positions that share a label."""
    labels = labels.flatten().tolist() if torch.is_tensor(labels) else labels
    found = {}
    for position, label in enumerate(labels):
        found.setdefault(label, []).append(position)
    return sorted(found.values())


def assert_blocks_are(labels, expected):
    assert groups(labels) == groups(expected.expand_as(labels))


def jobs_of_neurons(weights, activations, position_axis=1):
    """For each output of a projection: whether it is a key, and the heads whose attention it moves.

    `weights` is the attention, `(1, heads, positions, positions)`. The last position's attention
    depends on earlier positions through their keys alone. Values move no attention.
    """
    moves = []
    for head in weights[0]:
        target = (head[-1] * torch.randn_like(head[-1])).sum()
        (gradient,) = torch.autograd.grad(target, activations, retain_graph=True, allow_unused=True)
        gradient = torch.zeros_like(activations) if gradient is None else gradient
        moves.append(gradient.movedim(position_axis, 0).reshape(len(head), -1) != 0)
    moves = torch.stack(moves)
    return [
        (bool(neuron[:, :-1].any()), tuple(neuron.any(1).tolist())) if neuron.any() else None
        for neuron in moves.unbind(-1)
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_block_is_one_heads_queries_or_keys_or_else_one_output(name):
    model = family(name)
    model = model.encoder if name == "t5" else model
    entries, outputs = plan(model), {}
    for path, entry in entries.items():
        if entry.role in ("query", "key", "value", "qkv", "kv"):
            layer = model.get_submodule(path.removesuffix(".weight"))
            layer.register_forward_hook(lambda _, __, out, path=path: outputs.update({path: out}))
    inputs = torch.randn(1, 3, 8, 8) if name == "vit" else torch.arange(2, 7)[None]
    (attention,) = model(inputs, output_attentions=True).attentions
    jobs = {path: jobs_of_neurons(attention, output) for path, output in outputs.items()}
    assert {job and job[0] for outputs in jobs.values() for job in outputs} == {None, False, True}

    for single in (False, True):
        observed = observed_blocks(model, single_value_block=single)
        for path, outputs in jobs.items():
            labels = observed[path].T if name == "gpt2" else observed[path]
            pooled = single and entries[path].role != "query"  # A query's other rows are gates.
            expected = [job or ("values" if pooled else row) for row, job in enumerate(outputs)]
            assert (labels == labels[:, :1]).all()
            assert groups(labels[:, 0]) == groups(expected), path
            assert single or entries[path].blocks == len(set(expected))


@pytest.mark.parametrize("name", list(FAMILIES)[:8])
def test_every_other_layer_has_a_block_for_each_output(name):
    model = family(name)
    entries, observed = plan(model), observed_blocks(model)
    assert list(entries) == [path for path, _ in model.named_parameters()]
    for path, p in model.named_parameters():
        owner, labels = model.get_submodule(path.rpartition(".")[0]), observed[path]
        assert entries[path].blocks == len(groups(labels))
        if path.endswith(".bias"):
            assert entries[path].blocks == p.numel()
        elif p.squeeze().ndim == 1:
            assert entries[path].blocks == 1
        elif entries[path].role not in ("query", "key", "qkv"):
            outputs = torch.arange(p.shape[0]).view(-1, *[1] * (p.ndim - 1))
            if p.ndim == 3:
                outputs = torch.arange(p.shape[:2].numel()).view(*p.shape[:2], 1)
            assert_blocks_are(
                labels, torch.arange(p.shape[1]) if type(owner) is Conv1D else outputs
            )


def test_cross_attention_has_heads_too():
    entries = plan(family("gpt2", add_cross_attention=True))
    assert entries["h.0.crossattention.q_attn.weight"].blocks == 4
    assert entries["h.0.crossattention.c_attn.weight"].blocks == 4 + 32
    entries = plan(family("t5"))
    blocks = [entries[f"decoder.block.0.layer.1.EncDecAttention.{x}.weight"].blocks for x in "qkvo"]
    assert blocks == [4, 4, 24, 32]


def test_torchs_fused_attention_is_three_separate_layers():
    fused, separate = nn.MultiheadAttention(12, 3), nn.MultiheadAttention(12, 3, kdim=5, vdim=7)
    labels = observed_blocks(nn.ModuleDict({"fused": fused, "separate": separate}))
    rows = torch.arange(12)[:, None]
    assert_blocks_are(
        labels["fused.in_proj_weight"], torch.cat([rows // 4, 3 + rows // 4, 6 + rows])
    )
    for name, expected in (("q", rows // 4), ("k", rows // 4), ("v", rows)):
        assert_blocks_are(labels[f"separate.{name}_proj_weight"], expected)
    assert plan(nn.TransformerEncoderLayer(12, 3, 20))["self_attn.in_proj_weight"].blocks == 18


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 2, bias=False),
        nn.Conv2d(4, 6, 2, groups=2, bias=False),
        nn.ConvTranspose2d(4, 6, 2, bias=False),
        nn.ConvTranspose1d(4, 2, 2, groups=2, bias=False),
    ],
    ids=str,
)
def test_a_convolutions_block_feeds_one_channel(layer):
    output = layer(torch.ones(1, 4, *[3] * (layer.weight.ndim - 2)))[0]
    feeds = [torch.autograd.grad(c.sum(), layer.weight, retain_graph=True)[0] != 0 for c in output]
    assert_blocks_are(observed_blocks(layer)["weight"], torch.stack(feeds).int().argmax(0))


def test_transposed_experts_have_a_block_for_each_column():
    options = {**SIZES, **GROUPED, "num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8}
    model = AutoModel.from_config(AutoConfig.for_model("gpt_oss", **options))
    labels = observed_blocks(model)["layers.0.mlp.experts.down_proj"]
    assert labels.shape == (2, 24, 32)
    assert_blocks_are(labels, torch.arange(64).view(2, 1, 32))
    assert plan(model)["layers.0.mlp.experts.down_proj_bias"].blocks == 64


def test_tied_weights_have_one_entry_and_one_state():
    model = tiny_model(tie_word_embeddings=True)
    assert "lm_head.weight" not in plan(model)
    model(torch.arange(5)[None], labels=torch.arange(5)[None]).loss.backward()
    optimizer = AdamMini(model)
    optimizer.step()
    state = optimizer.state[model.lm_head.weight]
    assert (state["step"], len(state["exp_avg_sq"])) == (1, model.config.vocab_size)


@pytest.mark.parametrize(("name", "rank"), [("llama", 4), ("llama", 6), ("gpt2", 8)])
def test_lora_factors_go_by_row_and_the_wrapped_layer_keeps_its_heads(name, rank):
    base = family(name, AutoModelForCausalLM)
    before = plan(base)
    config = LoraConfig(r=rank, target_modules="all-linear", fan_in_fan_out=name == "gpt2")
    model = get_peft_model(base, config)
    entries = plan(model)
    for path, p in model.named_parameters():
        if p.requires_grad:
            assert (entries[path].role, entries[path].blocks) == ("lora", len(p))
        else:
            bare = path.removeprefix("base_model.model.").replace("base_layer.", "")
            assert entries[path] == before[bare]
    with pytest.raises(InputError, match="trains no attention values"):
        plan(model, single_value_block=True)
    whole = plan(model, overrides={"lora": "tensor"})
    assert {entry.blocks for entry in whole.values() if entry.role == "lora"} == {1}


def test_a_compiled_or_parallel_wrapper_changes_only_names():
    model = family("llama")
    for wrapped in (torch.compile(model), nn.DataParallel(model)):
        entries = plan(wrapped)
        assert list(entries) == [name for name, _ in wrapped.named_parameters()]
        assert list(entries.values()) == list(plan(model).values())


def custom_attention(kind="Attention", **attributes):
    module = type(kind, (nn.Module,), {})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def test_a_model_without_a_config_says_its_heads_by_attribute():
    layers = {"wq": nn.Linear(8, 12), "wk": nn.Linear(8, 4), "wv": nn.Linear(8, 4)}
    for attribute in ({"n_heads": 6}, {"head_dim": 2}):
        entries = plan(custom_attention(**layers, **attribute))
        assert [entries[f"w{x}.weight"].blocks for x in "qkv"] == [6, 2, 4]


@pytest.mark.parametrize(
    ("module", "name", "blocks"),
    [
        (custom_attention(query=nn.Linear(8, 8), key=nn.Linear(8, 8)), "query.weight", 8),
        (custom_attention(query=nn.Linear(8, 8), key=nn.Linear(8, 8), head_dim=3), "key.weight", 8),
        (custom_attention(c_attn=nn.Linear(8, 24), n_head=2), "c_attn.weight", 2 + 2 + 8),
        (
            custom_attention(asks=nn.Linear(8, 8), tells=nn.Linear(8, 8), n_heads=2),
            "asks.weight",
            8,
        ),
        (custom_attention("NormHead", weight=nn.Parameter(torch.zeros(5, 3))), "weight", 5),
        (custom_attention(table=nn.Parameter(torch.zeros(5, 3))), "table", 5),
    ],
)
def test_a_guess_is_marked_and_warned_of_until_it_is_overridden(module, name, blocks):
    with pytest.warns(UserWarning, match=f"guessed the blocks of .*{name}"):
        entries = plan(module)
    assert (entries[name].guessed, entries[name].blocks) == (True, blocks)
    assert "(guessed)" in repr(entries)
    assert not plan(module, overrides={"*": "row"})[name].guessed
    assert plan(copy.deepcopy(module).requires_grad_(False))[name].guessed


def test_names_alone_do_not_make_a_role():
    """A layer called `key` in no attention, `ln` inside a name, and a norm called `output`."""
    layers = {"key": nn.Linear(4, 6), "kiln": nn.Linear(4, 6), "output": nn.LayerNorm(6)}
    entries = plan(nn.ModuleDict(layers))
    assert [entries[f"{name}.weight"].role for name in layers] == ["linear", "linear", "norm"]


def test_a_base_class_says_more_than_a_name():
    kinds = {"NormedEmbedding": nn.Embedding, "LN": nn.LayerNorm, "Conv1D": nn.Conv1d}
    sizes = [(7, 4), ([3, 4],), (1, 6, 2)]
    layers = [type(n, (kinds[n],), {})(*size) for n, size in zip(kinds, sizes, strict=True)]
    found = [(entry.role, entry.blocks) for entry in (plan(layer)["weight"] for layer in layers)]
    assert found == [("embedding", 7), ("norm", 1), ("convolution", 6)]


@pytest.mark.parametrize("name", ["W_{word}", "linear_{letter}", "{letter}_linear", "to_{letter}"])
def test_queries_and_keys_are_known_by_their_usual_names(name):
    names = [name.format(word=word, letter=word[0]) for word in ("query", "key", "value")]
    entries = plan(
        custom_attention(num_heads=2, **{projection: nn.Linear(8, 8) for projection in names})
    )
    assert [entries[f"{projection}.weight"].blocks for projection in names] == [2, 2, 8]


def test_a_pruned_normalised_or_wrapped_layer_keeps_its_heads_and_is_not_run():
    key = nn.ModuleDict({"base": nn.Linear(8, 8), "down": nn.Linear(8, 4)})
    query = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3)
    model = custom_attention(head_dim=4, q=query, k=key, v=spectral_norm(nn.Linear(8, 8)))
    before, entries = copy.deepcopy(model.state_dict()), plan(model)
    names = (
        "q.weight_orig",
        "k.base.weight",
        "k.down.weight",
        "v.parametrizations.weight.original",
    )
    assert [entries[name].blocks for name in names] == [2, 2, 4, 8]
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_later_override_wins_and_numbers_count_outputs():
    model = family("gpt2")
    entries = plan(model, overrides={"*": "tensor", "*.c_fc.weight": 16, "bias": "entry"})
    blocks = [entries[f"h.0.mlp.{x}"].blocks for x in ("c_proj.weight", "c_fc.weight", "c_fc.bias")]
    assert blocks == [1, 128 // 16, 128]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"overrides": {"wieght": "row"}}, "matches no parameter"),
        ({"overrides": {"weight": "rows"}}, "use entry, row"),
        ({"overrides": {"weight": 4}}, "6 outputs do not divide"),
        ({"overrides": {"weight": 0}}, "use entry, row"),
        ({"overrides": {"weight": 1.5}}, "does not fit weight"),
        ({"overrides": {"weight": [(3, 2)]}}, "do not divide"),
        ({"overrides": {"bias": "column"}}, "no columns"),
        ({"single_value_block": True}, "no attention values"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        plan(nn.Linear(4, 6), **options)


def test_a_lazy_module_is_refused():
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="Run the model"):
        plan(nn.LazyLinear(3))
