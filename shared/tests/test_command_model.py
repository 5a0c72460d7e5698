"""Loading a command's model, and what can be told about a model without running it."""

from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers.normalizers import Lowercase

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm import command_model, identity
from offprints.shared.lm.command_model import check_time, load_model
from offprints.shared.lm.options import LoadOptions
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
    model, tokenizer = load_model(str(tmp_path / "adapter"), LoadOptions(), package="test")
    torch.testing.assert_close(model.cpu()(IDS).logits, adapted(IDS).logits)
    assert not adapted(IDS).logits.allclose(tiny_model()(IDS).logits)
    assert tokenizer.get_vocab() == tiny_tokenizer().get_vocab()
    assert type(lm.unwrap_model(model)) is type(tiny_model())


def test_weights_that_do_not_fit_are_refused_unless_the_size_is_ignored(base, monkeypatch):
    monkeypatch.setattr(command_model, "best_device", lambda: torch.device("cpu"))
    free = SimpleNamespace(available=3 * tiny_model().num_parameters())
    monkeypatch.setattr(command_model.psutil, "virtual_memory", lambda: free)
    with pytest.raises(InputError, match="Add --dtype bfloat16"):
        load_model(base, LoadOptions(), package="test")
    assert load_model(base, LoadOptions(dtype="bfloat16"), package="test")[0].dtype.itemsize == 2
    assert load_model(base, LoadOptions(ignore_size=True), package="test")[0].dtype.itemsize == 4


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
