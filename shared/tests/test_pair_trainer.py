"""The base of the trainers and a `train` command's parts, on DPO's loss, beside TRL."""

import copy
import dataclasses
import json
import math
import os
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset, DatasetDict
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig
from trl import DPOConfig, DPOTrainer

from offprints.shared import devices
from offprints.shared.cli.training import TrainFlags, train_and_report
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.lm import checkpoint
from offprints.shared.trainer import flex, head_scoring
from offprints.shared.trainer.command import run_training
from offprints.shared.trainer.config import PairConfig
from offprints.shared.trainer.data import load_split
from offprints.shared.trainer.hardware import check_memory, machine_settings
from offprints.shared.trainer.pair_scorer import PairScorer
from offprints.shared.trainer.setup import set_up
from offprints.shared.trainer.weights import drop_stale_forward, frozen_copy
from testkit.families import family_tokenizer, save_family
from testkit.plain_dpo import PlainDPO
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same, build, checkpointing, trained

RESULT = Format("test/train", 1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    Path("pairs.json").write_text(json.dumps(tiny_pairs()))


def setup_of(**flags):
    flags = {"model": "model", "data": "pairs.json", "out": "out", "max_steps": 2, **flags}
    return set_up(TrainFlags(**flags).recipe(PairConfig), package="test")


def test_weights_and_metrics_are_those_of_trl(tmp_path):
    ours = build(PlainDPO, PairConfig, tiny_model(), tmp_path)
    stock = build(DPOTrainer, DPOConfig, tiny_model(), tmp_path, given={"ref_model": tiny_model()})
    assert_same(trained(ours), trained(stock))
    names = ("loss", "rewards/margins", "rewards/accuracies", "logps/chosen", "entropy")
    found, expected = ([run.state.log_history[2][name] for name in names] for run in (ours, stock))
    assert found == pytest.approx(expected, abs=1e-4)


def test_an_option_that_cannot_be_honoured_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"`label_smoothing_factor=0\.1` is not supported"):
        PairConfig(tmp_path, label_smoothing_factor=0.1)
    with pytest.raises(InputError, match="`loss_weights` needs one number for each"):
        PairConfig(tmp_path, loss_type=["sigmoid", "sft"], loss_weights=[1.0])


def test_a_copy_runs_its_own_weights_after_an_earlier_trainer_wrapped_the_original(tmp_path):
    model, ids = tiny_model(), torch.tensor([[3, 4]])
    build(PlainDPO, PairConfig, model, tmp_path, bf16=True, max_steps=1).train()
    drop_stale_forward(model)
    reference = frozen_copy(model)
    before = copy.deepcopy(reference(ids).logits)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert reference(ids).logits.equal(before)
    assert before.any()


def train(setup, draw=lambda *_: None):
    labels = {"rewards/margins": "margin"}
    train_and_report(PlainDPO, setup, RESULT, labels, draw, overwrite=False, as_json=False)


def test_a_run_is_trained_once_and_never_replaces_another(folder, capsys, monkeypatch):
    train(setup_of(), lambda history, path: path.write_text(str(history[0]["step"])))
    assert (
        Path("out/training.png").read_text(),
        RESULT.read(Path("out/result.json"))["steps"],
    ) == ("1", 2)
    assert "0.693" in (printed := capsys.readouterr().out)
    monkeypatch.setattr(PlainDPO, "pair_loss", None)
    train(setup_of())
    assert capsys.readouterr().out == printed
    with pytest.raises(InputError, match="holds another run"):
        train(setup_of(seed=1))
    with pytest.raises(InputError, match="holds another run"):
        train(dataclasses.replace(setup_of(), is_identified=False))


def test_a_second_run_in_the_folder_at_the_same_time_is_refused(folder):
    def start_another(*_):
        with pytest.raises(InputError, match="in use by another run"):
            train(setup_of(seed=1))
        Path("tried").touch()

    train(setup_of(), start_another)
    assert Path("tried").exists()


def test_a_runs_key_follows_a_stream_from_a_folder(folder):
    Path("a.yaml").write_text("dataset_streaming: true\n")
    Path("stream").mkdir()
    keys = set()
    for seed in (0, 1):
        Path("stream/train.jsonl").write_text("\n".join(map(json.dumps, tiny_pairs(seed=seed))))
        keys.add(setup_of(data="stream", config=Path("a.yaml")).key)
    assert len(keys) == 2


def test_a_runs_key_follows_its_rows_and_not_its_folder(folder):
    key = setup_of().key
    assert setup_of(out="elsewhere").key == key
    Path("pairs.json").write_text(json.dumps(tiny_pairs(seed=1)))
    assert setup_of().key != key


def test_a_runs_key_follows_the_models_bytes_and_not_their_time(folder):
    key, weights = setup_of().key, Path("model/model.safetensors")
    os.utime(weights, (0, 0))
    assert setup_of().key == key
    tiny_model(seed=1).save_pretrained("model")
    os.utime(weights, (0, 0))
    assert setup_of().key != key


def test_flags_override_the_configuration_file_and_a_typo_is_named(folder):
    Path("a.yaml").write_text("learning_rate: 5e-7\nbeta: 0.3\nseed: 1\n")
    settings = setup_of(config=Path("a.yaml"), seed=2).settings
    assert [settings[name] for name in ("learning_rate", "beta", "seed")] == [5e-7, 0.3, 2]
    Path("a.yaml").write_text("learning_rte: 1\n")
    with pytest.raises(InputError, match="Did you mean 'learning_rate'"):
        setup_of(config=Path("a.yaml"))


def test_lora_is_sized_without_gradients_moments_or_a_reference(folder):
    size = 4 * tiny_model().num_parameters()
    assert setup_of().policy.weight_bytes() == 5 * size
    assert setup_of(lora=2).policy.weight_bytes() == size
    with pytest.raises(InputError, match="--lora RANK"):
        check_memory("model", 2**50, {})


@pytest.mark.parametrize(("tokens", "recomputes"), [(100, False), (10**12, True)])
def test_activations_are_recomputed_only_where_memory_may_run_out(tokens, recomputes):
    settings = machine_settings({"use_cpu": True}, tiny_model(), tokens=tokens)
    assert [value for name, value in settings.items() if "checkpointing" in name] == [recomputes]
    assert not settings["bf16"]


def test_a_bad_row_is_named_by_its_place_or_dropped_on_request(folder):
    rows = tiny_pairs(3)
    rows[1]["rejected"] = " "
    Path("pairs.json").write_text(json.dumps(rows))
    with pytest.raises(InputError, match=r"pairs\.json, record 2: 'rejected' is empty"):
        setup_of()
    train = setup_of(drop_bad_rows=True, chat=True).train
    assert [row["prompt"][0]["content"] for row in train] == [rows[0]["prompt"], rows[2]["prompt"]]


@pytest.mark.parametrize("by_name", [False, True])
def test_half_precision_weights_keep_small_updates(by_name, folder):
    start = tiny_model().bfloat16()
    model, named = copy.deepcopy(start), {}
    if by_name:
        model, named = "model", {"model_init_kwargs": {"dtype": "bfloat16"}}
    trainer = build(
        PlainDPO, PairConfig, model, "out", optim="adamw_torch", learning_rate=1e-6, **named
    )
    before = trainer.model.model.layers[0].mlp.up_proj.weight.detach().clone()
    trainer.train()
    assert (trainer.model.model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.9
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_a_command_computes_in_half_precision_and_trains_in_float32(folder):
    setup = setup_of(dtype="bfloat16")
    assert (setup.policy.load().dtype, setup.settings["bf16"]) == (torch.float32, True)
    assert setup_of(dtype="bfloat16", lora=2).policy.load().dtype == torch.bfloat16


def test_lora_on_eight_billion_weights_fits_a_card_of_24_gib(folder, monkeypatch):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    LlamaConfig(**sizes).save_pretrained("model")
    monkeypatch.setattr(devices, "free_memory", lambda *_, **__: 23 * 2**30)
    monkeypatch.setattr(checkpoint, "inference_dtype", lambda _: "bfloat16")
    assert setup_of(lora=16).policy.weight_bytes() == pytest.approx(2 * 8.03e9, rel=0.01)
    with pytest.raises(InputError, match=r"about 149\.6 GiB"):
        setup_of()


@pytest.mark.parametrize(
    ("kind", "rates"),
    [("opt", {"dropout": 0.5, "ffn_dim": 16}), ("llama", {"attention_dropout": 0.5})],
)
def test_functional_dropout_is_switched_off_too_and_not_saved_so(kind, rates, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    config = AutoConfig.for_model(kind, initializer_range=0.3, init_std=0.3, **sizes, **rates)
    model = AutoModelForCausalLM.from_config(config)
    trainer = build(PlainDPO, PairConfig, model, tmp_path, learning_rate=0.0)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
    assert losses == pytest.approx([math.log(2)] * 3, abs=1e-4)
    assert rates.items() <= vars(model.config).items()


def first_prompt(tmp_path, rows, **options):
    tokenizer = family_tokenizer("Llama-3.2")
    model, given = tiny_model(vocab_size=len(tokenizer)), {"processing_class": tokenizer}
    trainer = build(PlainDPO, PairConfig, model, tmp_path, data=rows, given=given, **options)
    assert trainer.processing_class.chat_template == family_tokenizer("Llama-3.2").chat_template
    return tokenizer.decode(trainer.train_dataset[0]["prompt_ids"])


def test_a_conversation_gets_the_system_message_and_a_fixed_date(tmp_path):
    rows = tiny_pairs(chat=True)
    assert "24 Apr 2025\n\nBe brief." in first_prompt(tmp_path, rows, system="Be brief.")
    assert "31 Jan 2026" in first_prompt(
        tmp_path, rows, chat_template_kwargs={"date": "2026-01-31"}
    )
    with pytest.raises(InputError, match="plain text"):
        first_prompt(tmp_path, tiny_pairs(), chat_template_kwargs={"a": 1})


def test_a_text_that_begins_with_bos_gets_no_second_one(tmp_path):
    rows = [{**row, "prompt": "<|begin_of_text|>hi"} for row in tiny_pairs()]
    assert first_prompt(tmp_path, rows) == "<|begin_of_text|>hi"


def test_a_multimodal_model_is_saved_whole_with_its_processor(folder):
    save_family("Qwen3.5", "vision")
    run_training(PlainDPO, setup_of(model="vision", chat=True), RESULT)
    before, after = (load_file(f"{name}/model.safetensors") for name in ("vision", "out"))
    assert after.keys() == before.keys()
    assert Path("out/preprocessor_config.json").exists()


def test_a_resumed_run_goes_on_from_the_synchronised_reference(tmp_path):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 4}
    options |= {"save_strategy": "steps", "save_steps": 2}
    first, second, third = (
        build(PlainDPO, PairConfig, tiny_model(), tmp_path, **options) for _ in range(3)
    )
    checkpoint = tmp_path / "checkpoint-2"
    assert_same(trained(first), trained(second, resume_from_checkpoint=str(checkpoint)))
    (checkpoint / "reference.safetensors").unlink()
    with pytest.raises(InputError, match="`sync_ref_model` needs"):
        third.train(str(checkpoint))


def test_the_reference_scores_each_pair_once_however_many_epochs(tmp_path):
    trainer, calls = build(PlainDPO, PairConfig, tiny_model(), tmp_path, max_steps=9), []
    score = trainer.score_reference
    trainer.score_reference = lambda batch: calls.append(1) or score(batch)
    trainer.train()
    assert len(calls) == 3


def test_the_sft_term_does_not_depend_on_how_a_batch_is_split(tmp_path):
    def weights(size):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        return trained(
            build(
                PlainDPO,
                PairConfig,
                tiny_model(),
                tmp_path,
                loss_type=["sigmoid", "sft"],
                **options,
            )
        )

    assert_same(weights(1), weights(4))


def test_the_width_follows_trls_automatic_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(
        PairConfig,
        "__post_init__",
        lambda c, own=PairConfig.__post_init__: (own(c), setattr(c, "pad_to_multiple_of", "auto")),
    )
    trainer, widths = build(PlainDPO, PairConfig, tiny_model(), tmp_path, max_steps=1), []
    trainer.model.model.embed_tokens.register_forward_hook(
        lambda _, ids, __: widths.append(ids[0].shape)
    )
    trainer.train()
    assert widths[-1] == (1, 128)


@pytest.mark.parametrize("name", ["llama", "gemma", "granite"])
def test_trls_fused_head_trains_to_the_same_weights(name, tmp_path, monkeypatch):
    options = {"use_weighting": True, "learning_rate": 0.5}
    plain = build(PlainDPO, PairConfig, tiny_model(name), tmp_path, **options)
    expected = trained(plain)
    monkeypatch.setattr(head_scoring, "FUSED_DEVICES", ("cpu",))
    fused = build(PlainDPO, PairConfig, tiny_model(name), tmp_path, **options)
    assert_same(trained(fused), expected)
    assert {found.inside_head for found in fused._scorer._capabilities.values()} == {"fused"}
    for metric in ("entropy", "logits/chosen", "mean_token_accuracy"):
        assert fused.state.log_history[2][metric] == pytest.approx(
            plain.state.log_history[2][metric], abs=1e-4
        )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_long_rows_get_a_block_mask_that_gives_the_same_scores(tmp_path, monkeypatch):
    """FlexAttention has no backward pass on a CPU, so only evaluation can be tested here."""
    monkeypatch.setattr(flex, "FLEX_DEVICES", ("cpu",))
    rows = tiny_pairs(2, prompt=(1050, 1100), answer=(20, 60))
    trainer = build(PlainDPO, PairConfig, tiny_model(), tmp_path, data=rows, max_length=None)
    batch, masks = trainer.data_collator(list(trainer.train_dataset)), []
    attention = trainer.model.model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
    )
    with torch.no_grad():
        found = trainer.score_policy(trainer.model, batch).logps
        assert isinstance(masks[-1], flex.BlockMask)
        slow = PairScorer(select=False, pack=False)(trainer.model, trainer.model, batch).logps
    assert_same(found, slow, atol=1e-4)
    assert trainer.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_long_rows_train_to_the_slow_paths_weights(lora, device, tmp_path):
    """On CUDA they get a block mask, which the backward pass needs again to recompute layers."""
    rows = tiny_pairs(8, prompt=(1050, 1300), answer=(20, 60))

    def trainer(fast_path):
        adapter = LoraConfig(r=2, lora_alpha=32, target_modules=["v_proj"])
        options = {"max_length": None, "max_steps": 2, "learning_rate": 0.02}
        options |= {"use_cpu": device == "cpu", **checkpointing(PairConfig, True)}
        given, model = {"peft_config": adapter if lora else None}, tiny_model(head_dim=16)
        return build(
            *(PlainDPO, PairConfig, model, tmp_path),
            **{"data": rows, "given": given, "fast_path": fast_path, **options},
        )

    expected, fast = trained(trainer(False)), trainer(True)
    assert_same(trained(fast), expected, atol=1e-4)
    assert {found.flex for found in fast._scorer._capabilities.values()} == {device == "cuda"}


def test_a_command_saves_no_model_if_no_step_was_within_the_budget(folder):
    with pytest.raises(InputError, match="no trained weights"):
        run_training(PlainDPO, setup_of(max_kl=1e-9, learning_rate=0.1), RESULT)
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_pissa_starts_at_its_reference_or_is_refused(is_wrapped, tmp_path):
    adapter = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights="pissa")
    model, ids = tiny_model(), torch.arange(8)[None]
    before = model(ids).logits.detach()
    given = {} if is_wrapped else {"peft_config": adapter}
    parts = PlainDPO, PairConfig, get_peft_model(model, adapter) if is_wrapped else model, tmp_path
    if trl.__version__.startswith("1.20."):
        with pytest.raises(InputError, match="wrong reference"):
            build(*parts, given=given)
        given["ref_model"] = tiny_model()
    trainer = build(*parts, given=given)
    torch.testing.assert_close(trainer.model(ids).logits, before, atol=1e-4, rtol=0)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_a_saved_data_set_names_its_splits(tmp_path):
    DatasetDict(validation=Dataset.from_list(tiny_pairs(3))).save_to_disk(str(tmp_path))
    assert len(load_split(str(tmp_path), split="validation")) == 3
    with pytest.raises(InputError, match="it has only validation"):
        load_split(str(tmp_path), split="train")
