"""Loading a command's model, and what can be told about a model without running it."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers.normalizers import Lowercase
from transformers import AutoConfig, AutoModelForCausalLM

from offprints.shared import devices, lm
from offprints.shared.errors import InputError
from offprints.shared.lm import check_time, identity, load_model
from offprints.shared.lm.options import LoadOptions
from testkit.families import FAMILIES, save_family
from testkit.tiny import tiny_model, tiny_tokenizer

IDS = torch.tensor([[3, 4, 5]])


@pytest.fixture
def base(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def with_adapter(model):
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False)).eval()


def test_an_adapter_is_loaded_on_its_base_with_the_bases_tokenizer(base, tmp_path):
    adapted = with_adapter(lm.load_causal_lm(base))
    adapted.save_pretrained(tmp_path / "adapter")
    model, tokenizer = load_model(
        tmp_path / "adapter", LoadOptions(dtype="float32"), package="test"
    )
    torch.testing.assert_close(model.cpu()(IDS).logits, adapted(IDS).logits)
    assert not adapted(IDS).logits.allclose(tiny_model()(IDS).logits)
    assert tokenizer.get_vocab() == tiny_tokenizer().get_vocab()
    assert type(lm.unwrap_model(model)) is type(tiny_model())


def test_weights_that_do_not_fit_are_refused_unless_the_size_is_ignored(base, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda *_, **__: 3 * tiny_model().num_parameters())
    with pytest.raises(InputError, match="Add --dtype bfloat16"):
        load_model(base, LoadOptions(dtype="float32"), package="test")
    assert load_model(base, LoadOptions(dtype="bfloat16"), package="test")[0].dtype.itemsize == 2
    assert (
        load_model(base, LoadOptions(device="cpu", ignore_size=True), package="test")[
            0
        ].dtype.itemsize
        == 4
    )


def test_work_of_days_is_refused_with_advice():
    work = {"passes": 1e12, "tokens": 100, "advice": "Lower --steps"}
    check_time(tiny_model(), loading=LoadOptions(ignore_size=True), **work)
    with pytest.raises(InputError, match=r"hours here\. Lower --steps"):
        check_time(tiny_model(), loading=LoadOptions(), **work)


def test_a_models_key_changes_with_weights_configuration_and_adapter_switches():
    assert lm.model_key(tiny_model()) == lm.model_key(tiny_model())
    adapted = with_adapter(tiny_model())
    models = [tiny_model(), tiny_model(seed=1), tiny_model(rms_norm_eps=0.1), adapted]
    keys = set(map(lm.model_key, [*models, tiny_model().double()]))
    with adapted.disable_adapter():
        assert len(keys | {lm.model_key(adapted)}) == 6


def test_the_digest_of_weights_is_the_one_that_stored_keys_hold():
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    assert lm.weights_digest(model) == "df5a2d9e36733831b9e934d66e006407"


def test_a_folders_stamp_changes_with_its_weights(base):
    before = lm.files_stamp(base)
    tiny_model("gpt2").save_pretrained(base)
    assert lm.files_stamp(base) != before


def test_a_models_key_ignores_its_name_and_sees_autocast(base):
    loaded = lm.load_causal_lm(base)
    assert lm.model_key(loaded) == lm.model_key(tiny_model())
    with torch.autocast("cpu"):
        mixed = lm.model_key(loaded)
    assert mixed != lm.model_key(loaded)


def test_a_tokenizers_key_follows_its_template_and_rules_but_not_its_last_call():
    used, templated, lowering = tiny_tokenizer(), tiny_tokenizer(), tiny_tokenizer()
    used(["a", "bc"], padding=True, truncation=True, max_length=1)
    templated.chat_template += " "
    lowering.backend_tokenizer.normalizer = Lowercase()
    keys = [lm.model_key(tiny_model(), words) for words in (used, templated, lowering)]
    assert keys[0] == lm.model_key(tiny_model(), tiny_tokenizer())
    assert len(set(keys)) == 3


def test_an_adapters_source_changes_with_its_base(base, tmp_path):
    with_adapter(lm.load_causal_lm(base)).save_pretrained(adapter := tmp_path / "adapter")
    before = lm.source_key(str(adapter))
    tiny_model().save_pretrained(base)
    assert lm.source_key(str(adapter)) == before
    tiny_model(seed=1).save_pretrained(base)
    assert lm.source_key(str(adapter)) != before


def test_a_hub_names_source_changes_with_its_commit(monkeypatch):
    monkeypatch.setattr(identity, "find_adapter_config_file", lambda *_, **__: None)
    keys = set()
    for commit in ("a1", "b2"):
        path = f"snapshots/{commit}/config.json"
        monkeypatch.setattr(identity, "cached_file", lambda *_, path=path, **__: path)
        keys.add(lm.source_key("owner/model"))
    assert len(keys) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_loaded_as_what_it_is_and_saved_whole(family, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    checkpoint = lm.Checkpoint(save_family(family, source), package="test")
    model = checkpoint.load()
    model.save_pretrained(copy)
    checkpoint.save_processor(copy)
    assert [type(model).__name__] == json.loads((source / "config.json").read_text())[
        "architectures"
    ]
    assert (
        load_file(copy / "model.safetensors").keys()
        == load_file(source / "model.safetensors").keys()
    )
    assert (copy / "preprocessor_config.json").exists() == (
        source / "preprocessor_config.json"
    ).exists()
    assert checkpoint.meta_model.num_parameters() == model.num_parameters()


@pytest.mark.parametrize("family", [*FAMILIES, "olmo2", "granite", "smollm3", "gpt2", "mamba2"])
def test_lora_reaches_only_layers_that_read_text_and_loads_again(family, tmp_path):
    if family in FAMILIES:
        save_family(family, tmp_path / "base")
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
        sizes |= {"num_heads": 4, "head_dim": 8, "n_groups": 1} if family == "mamba2" else {}
        config = AutoConfig.for_model(family, vocab_size=50, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
        tiny_tokenizer().save_pretrained(tmp_path / "base")
    model = lm.load_causal_lm(tmp_path / "base")
    options = lm.lora_options(model, all_linear=True)
    adapted = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options)).eval()
    (logits := adapted(IDS).logits).square().sum().backward()
    trained = [weight for weight in adapted.parameters() if weight.requires_grad]
    assert all(weight.grad is not None for weight in trained)
    adapted.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(lm.load_causal_lm(tmp_path / "adapter")(IDS).logits, logits)


def test_an_adapter_of_a_multimodal_models_text_part_is_not_left_out(tmp_path):
    text_part = AutoModelForCausalLM.from_pretrained(save_family("Qwen3.5", tmp_path / "base"))
    config = LoraConfig(r=2, init_lora_weights=False, target_modules=["up_proj"])
    (adapted := get_peft_model(text_part, config).eval()).save_pretrained(tmp_path / "adapter")
    loaded = lm.load_causal_lm(tmp_path / "adapter")
    torch.testing.assert_close(loaded(IDS).logits, adapted(IDS).logits)


def test_an_adapter_with_other_names_than_its_base_is_refused(base, tmp_path):
    with_adapter(lm.load_causal_lm(base)).save_pretrained(tmp_path / "adapter")
    weights = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    save_file({name.replace("layers", "blocks"): weights[name] for name in weights}, path)
    with pytest.raises(InputError, match="does not fit its base"):
        lm.load_causal_lm(tmp_path / "adapter")


def test_training_on_text_leaves_out_exactly_the_weights_that_get_no_gradient(tmp_path):
    model = lm.load_causal_lm(save_family("Gemma-3", tmp_path))
    model(IDS).logits.sum().backward()
    lm.freeze_other_modalities(model)
    assert all(w.requires_grad == (w.grad is not None) for w in model.parameters())
    assert not all(weight.requires_grad for weight in model.parameters())


def test_a_device_that_is_not_there_is_named(base):
    with pytest.raises(InputError, match="'cuda:99' cannot be used"):
        load_model(base, LoadOptions(device="cuda:99"), package="test")
