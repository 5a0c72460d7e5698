"""The trainer against stock `SFTTrainer`, and against a dense loss with a plain copy as teacher."""

import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import disable_dropout_in_model

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer, mixcpt_loss
from offprints.mixcpt._math import chunked
from testkit.families import byte_tokenizer
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same, build, checkpointing, trained, weights

TEXTS = [{"text": row["prompt"] + row["chosen"]} for row in tiny_pairs(12)]
IDS = [{"input_ids": [*tiny_tokenizer().encode(row["text"]), 1]} for row in TEXTS]  # Quicker.
CHATS = [{"prompt": r["prompt"], "completion": r["chosen"]} for r in tiny_pairs(12, chat=True)]
WRAPPED = {"packing": True, "packing_strategy": "wrapped", "max_length": 12}
BEST_FIT = {"packing": True, "max_length": 40, "per_device_train_batch_size": 2}
FLAT = {"padding_free": True, "max_length": None}
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": ["v_proj"], **options})


def ours(model, folder, data=IDS, **options):
    """With the paper's loss. `test_by_source.py` has the default."""
    options = {"swap": True, **options}
    return build(MixCPTTrainer, MixCPTConfig, model, folder, data=data, **options)


class DenseTrainer(SFTTrainer):
    """The slow twin: both models' full logits, and the public loss."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:].flatten()
        student, teacher = (
            network(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1)
            for network in (model, self.teacher)
        )
        mean = mixcpt_loss(student, teacher, labels, **self.objective)
        return mean * (labels != -100).sum() / num_items_in_batch


def dense(model, folder, data=IDS, teacher=None, objective=None, **options):
    teacher = teacher or copy.deepcopy(model).eval()
    trainer = build(DenseTrainer, SFTConfig, model, folder, data=data, loss_type="nll", **options)
    trainer.teacher, trainer.objective = teacher.to(trainer.args.device), objective or {}
    trainer.model_accepts_loss_kwargs = True
    disable_dropout_in_model(trainer.model)
    return trainer


def count_forwards(model):
    calls = []
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_BUDGET", (1500, 900))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"data": TEXTS}),
        ("llama", {**ACCUMULATED, **WRAPPED}),
        ("llama", BEST_FIT),
        ("llama", FLAT),
        ("llama", {"data": CHATS, "neftune_noise_alpha": 5, **checkpointing(SFTConfig, True)}),
        ("llama", {"given": {"peft_config": lora(init_lora_weights=False)}}),
        ("gpt2", ACCUMULATED),  # It has dropout, and a tied head.
    ],
    ids=["plain", "accumulated", "best-fit", "flat", "chat", "lora", "dropout"],
)
def test_alpha_one_gives_the_weights_of_stock_sft(name, options, device, tmp_path):
    options = {"data": IDS, "use_cpu": device == "cpu", "max_length": 64, **options}
    trainer = ours(tiny_model(name), tmp_path, alpha=1, **options)
    found = trained(trainer)
    torch.manual_seed(42)  # Early TRL draws an adapter before it seeds.
    stock = build(SFTTrainer, SFTConfig, tiny_model(name), tmp_path, **options)
    assert_same(found, trained(stock))
    assert trainer.teacher_model is None
    # Not the entropy, which early TRL takes over unlabelled positions too.
    for key in ("loss", "mean_token_accuracy", "num_tokens"):
        if "gradient_accumulation_steps" not in options:  # TRL's are then means of means.
            first, second = (run.state.log_history[1][key] for run in (trainer, stock))
            assert first == pytest.approx(second, abs=1e-4), key


def test_a_mixture_of_experts_keeps_its_balancing_loss(tmp_path):
    def model():
        return tiny_model("mixtral", output_router_logits=True)

    found = trained(ours(model(), tmp_path, alpha=1))
    assert_same(found, trained(build(SFTTrainer, SFTConfig, model(), tmp_path, data=IDS)))


@pytest.mark.parametrize(
    ("name", "options", "objective"),
    [
        ("llama", ACCUMULATED, {}),
        ("llama", BEST_FIT, {"alpha": 0.2, "kl_direction": "forward", "temperature": 2.0}),
        ("llama", {"data": CHATS, **checkpointing(SFTConfig, True)}, {"alpha": 0.1, "swap": False}),
        ("gpt2", WRAPPED, {}),
        ("gemma", {}, {}),
        ("granite", FLAT, {}),
        ("bloom", ACCUMULATED, {}),
    ],
)
def test_the_weights_are_those_of_the_dense_loss(name, options, objective, device, tmp_path):
    options = {**options, "use_cpu": device == "cpu", "learning_rate": 0.05}
    found = trained(ours(tiny_model(name), tmp_path, **options, **objective))
    assert_same(found, trained(dense(tiny_model(name), tmp_path, objective=objective, **options)))


def test_accumulating_changes_nothing(tmp_path):
    whole = trained(ours(tiny_model(), tmp_path))
    assert_same(trained(ours(tiny_model(), tmp_path, **ACCUMULATED)), whole)


def test_bfloat16_is_close_to_the_dense_loss(tmp_path):
    trainers = [make(tiny_model(), tmp_path, bf16=True, max_steps=1) for make in (ours, dense)]
    assert_same(*map(trained, trainers), atol=2e-3)


def test_a_head_that_is_no_plain_matrix_is_left_to_the_model(tmp_path, caplog):
    def model():
        made = tiny_model()
        made.lm_head.__class__ = type(
            "Bent", (torch.nn.Linear,), {"forward": lambda self, x: (x @ self.weight.T).sin()}
        )
        return made

    assert_same(trained(ours(model(), tmp_path)), trained(dense(model(), tmp_path)))
    assert "held at once" in caplog.text
    with pytest.raises(ValueError, match="teacher_cache"):
        ours(model(), tmp_path, teacher_cache=tmp_path).train()


def test_the_head_sees_one_position_of_a_batch(tmp_path):
    trainer, shapes = ours(tiny_model(), tmp_path, eval_strategy="no"), []
    trainer.train()
    for model in (trainer.model, trainer.teacher_model):
        model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape[:2]))
    trainer.evaluate(trainer.train_dataset.select(range(4)))
    assert shapes == [(1, 1), (1, 1)]


def own_bytes(teacher, student):
    shared = {weight.data_ptr() for weight in student.parameters()}
    return sum(w.nbytes for w in teacher.parameters() if w.data_ptr() not in shared)


@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        ("llama", {}),
        ("llama", {"init_lora_weights": False}),  # As if it had been trained before.
        ("llama", {"init_lora_weights": "pissa"}),  # It changes the base weights.
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {"bias": "all", "target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
    ids=["new", "trained", "pissa", "head", "biases"],
)
def test_under_lora_the_teacher_is_the_start_and_shares_its_weights(
    name, adapter, tmp_path, caplog
):
    model = get_peft_model(tiny_model(name), lora(**adapter))
    twin, trainer = copy.deepcopy(model), ours(model, tmp_path)
    assert_same(trained(trainer), trained(dense(twin, tmp_path)))
    trainable = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert own_bytes(trainer.teacher_model, model) == (trainable if adapter else 0)
    assert "held at once" not in caplog.text


def test_qlora_shares_its_quantised_weights(tmp_path):
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=64).save_pretrained(tmp_path / "m")
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "m", quantization_config=quantised)
    trainer = ours(model, tmp_path, given={"peft_config": lora()})
    trained(trainer)
    drift = [entry["teacher_kl"] for entry in trainer.state.log_history[:3]]
    assert drift[0] < 1e-4 and drift[2] > 1e-2
    assert own_bytes(trainer.teacher_model, trainer.model) == 0


def test_a_teacher_can_be_another_model_or_its_name(tmp_path):
    other = tiny_model("gemma", seed=3, hidden_size=24)
    other.save_pretrained(tmp_path / "other")
    expected = trained(dense(tiny_model(), tmp_path, teacher=other))
    assert_same(trained(ours(tiny_model(), tmp_path, given={"teacher_model": other})), expected)
    named = ours(tiny_model(), tmp_path, given={"teacher_model": str(tmp_path / "other")})
    assert_same(weights(named.teacher_model), weights(other), atol=0)


def test_a_model_that_trl_has_trained_gets_a_teacher_that_stays_put(tmp_path):
    model, twin = tiny_model(), tiny_model()
    build(SFTTrainer, SFTConfig, model, tmp_path, data=IDS).train()
    twin.load_state_dict(model.state_dict())
    assert_same(trained(ours(model, tmp_path)), trained(dense(twin, tmp_path)))


def test_a_teacher_that_would_follow_the_student_is_refused(tmp_path):
    model = tiny_model()
    with pytest.raises(ValueError, match="follow the student"):
        ours(model, tmp_path, given={"teacher_model": model})
    model.lm_head.requires_grad_(False)
    trainer = ours(model, tmp_path)
    model.lm_head.requires_grad_(True)
    with pytest.raises(ValueError, match="follow the student"):
        trainer.train()


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"data": CHATS}), ("llama", WRAPPED), ("llama", FLAT)],
    ids=["padded", "wrapped", "flat"],
)
def test_the_cache_is_exact_and_spares_the_teacher_after_one_epoch(name, options, tmp_path):
    options = {**options, "max_steps": -1, "num_train_epochs": 2, "learning_rate": 0.02}
    live = ours(tiny_model(name), tmp_path, **options)
    expected, forwards = trained(live), []
    for _ in range(2):
        trainer = ours(tiny_model(name), tmp_path, teacher_cache=tmp_path / "cache", **options)
        calls = count_forwards(trainer.teacher_model)
        assert_same(trained(trainer), expected)
        forwards.append(len(calls))
    assert forwards[0] - forwards[1] == live.state.global_step / 2  # The rest are trials.
    assert forwards[1] <= 5


def test_the_cache_knows_that_a_recurrent_model_reads_across_packed_sequences(tmp_path):
    options = {**FLAT, "max_steps": 6, "learning_rate": 0.02}
    found = trained(ours(tiny_model("bloom"), tmp_path, teacher_cache=tmp_path, **options))
    assert_same(found, trained(ours(tiny_model("bloom"), tmp_path, **options)))


def test_the_cache_survives_another_teacher_damage_and_a_full_disk(tmp_path, monkeypatch, caplog):
    cache = tmp_path / "cache"
    trained(ours(tiny_model(seed=1), tmp_path, teacher_cache=cache))
    expected = trained(ours(tiny_model(), tmp_path))
    assert_same(trained(ours(tiny_model(), tmp_path, teacher_cache=cache)), expected)
    files = sorted(cache.rglob("*.safetensors"))
    assert len(files) == 2 * len(TEXTS)

    for file in files:
        file.write_bytes(file.read_bytes()[:-8])
    sizes = [file.stat().st_size for file in files]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert_same(trained(ours(tiny_model(), tmp_path, teacher_cache=cache)), expected)
    assert "nearly full" in caplog.text
    assert [file.stat().st_size for file in files] == sizes


@pytest.mark.parametrize(
    ("name", "given"), [("mixtral", {}), ("llama", {"peft_config": lora()})], ids=["full", "lora"]
)
def test_resuming_keeps_the_original_teacher(name, given, tmp_path):
    options = {"given": given, "save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    expected = trained(ours(tiny_model(name), tmp_path, **options))
    shutil.rmtree(tmp_path / "checkpoint-4")
    resumed = ours(tiny_model(name), tmp_path, **options)
    assert_same(trained(resumed, resume_from_checkpoint=True), expected)


def test_resuming_with_the_checkpoint_as_teacher_is_refused(tmp_path):
    ours(tiny_model(), tmp_path, save_strategy="steps", save_steps=2).train()
    checkpoint = str(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match="another teacher"):
        ours(checkpoint, tmp_path).train(resume_from_checkpoint=checkpoint)


def test_each_held_out_set_gets_its_own_token_means(tmp_path):
    sets = {"domain": Dataset.from_list(TEXTS[:5]), "general": Dataset.from_list(TEXTS[5:])}
    trainer = ours(tiny_model(), tmp_path, given={"eval_dataset": sets})
    trainer.train()
    logs = trainer.evaluate()
    for name, rows in trainer.eval_dataset.items():
        ids = [torch.tensor([row["input_ids"]]) for row in rows]
        student, teacher = (
            torch.cat([model(row).logits[0, :-1] for row in ids])
            for model in (trainer.model, tiny_model())
        )
        labels = torch.cat([row[0, 1:] for row in ids])
        for term, options in {
            "ntp_loss": {"alpha": 1},
            "lssd_loss": {"alpha": 0},
            "teacher_kl": {"alpha": 0, "swap": False},
        }.items():
            expected = mixcpt_loss(student, teacher, labels, **options).item()
            assert logs[f"eval_{name}_{term}"] == pytest.approx(expected, abs=1e-5)


def test_compute_metrics_still_gets_the_logits(tmp_path):
    given = {"compute_metrics": lambda seen: {"width": seen.predictions.shape[-1]}}
    trainer = ours(
        tiny_model(), tmp_path, given={"eval_dataset": Dataset.from_list(TEXTS), **given}
    )
    assert trainer.evaluate()["eval_width"] == trainer.model.config.vocab_size


def test_a_batch_without_labels_has_no_loss_and_no_gradient(tmp_path):
    trainer, ids = ours(tiny_model(), tmp_path, teacher_cache=tmp_path), torch.tensor([[3, 4, 5]])
    loss = trainer.compute_loss(trainer.model, {"input_ids": ids, "labels": ids * 0 - 100})
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in trainer.model.parameters())


def test_a_stream_trains_like_the_same_rows_in_order(tmp_path):
    stream = ours(tiny_model(), tmp_path, data=Dataset.from_list(IDS).to_iterable_dataset())
    ordered = ours(tiny_model(), tmp_path, train_sampling_strategy="sequential")
    assert_same(trained(stream), trained(ordered))


def test_divergence_stops_the_run(tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        ours(tiny_model(), tmp_path, learning_rate=1e38, max_steps=5).train()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"alpha": -0.1}, "alpha"),
        ({"truncation_mode": "keep_end"}, "never truncated"),
        ({"loss_type": "dft"}, "loss_type"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ({"use_liger_kernel": True}, "use_liger_kernel"),
        ({"given": {"compute_loss_func": sum}}, "compute_loss_func"),
        ({"given": {"peft_config": PromptTuningConfig(num_virtual_tokens=2)}}, "Prompt-learning"),
        ({"given": {"teacher_model": tiny_model(vocab_size=50)}}, "50 tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        ours(tiny_model(), tmp_path, **options)


def test_a_plain_sft_config_is_refused(tmp_path):
    with pytest.raises(TypeError, match="MixCPTConfig"):
        build(MixCPTTrainer, SFTConfig, tiny_model(), tmp_path, data=TEXTS)


def test_half_precision_weights_keep_small_updates(tmp_path):
    model = tiny_model().bfloat16()
    before = model.model.layers[0].mlp.up_proj.weight.float().clone()
    ours(model, tmp_path, learning_rate=1e-6, optim="adamw_torch", max_steps=1).train()
    assert (model.model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.9


def test_the_student_starts_as_its_teacher_despite_functional_dropout(tmp_path):
    def drift(**options):
        trainer = ours(tiny_model(attention_dropout=0.5), tmp_path, max_steps=1, **options)
        trainer.train()
        return trainer.state.log_history[0]["teacher_kl"]

    assert drift() < 1e-6 < 1e-3 < drift(disable_dropout=False)


@pytest.mark.parametrize("is_formatted", [False, True])
def test_a_text_gets_no_second_bos_token(is_formatted, tmp_path):
    tokenizer = byte_tokenizer("", bos="<s>")
    given = {"formatting_func": lambda row: row["words"]} if is_formatted else {}
    rows = Dataset.from_dict({"words" if is_formatted else "text": ["<s>ab", "ab"]})
    args = MixCPTConfig(str(tmp_path), bf16=False)
    model = tiny_model(vocab_size=len(tokenizer))
    trainer = MixCPTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **given)
    assert tokenizer.batch_decode(list(trainer.train_dataset["input_ids"])) == ["<s>ab</s>"] * 2


def test_conversations_get_a_fixed_date_a_system_message_and_variables(tmp_path):
    tokenizer = byte_tokenizer(
        "{{ strftime_now('%Y') ~ tone }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    turns = [{"from": "user", "value": "q"}, {"from": "assistant", "value": "a"}]

    def first_text(rows):
        args = MixCPTConfig(
            str(tmp_path), bf16=False, system="s", chat_template_kwargs={"tone": "!"}
        )
        model, data = tiny_model(vocab_size=len(tokenizer)), Dataset.from_list(rows)
        trainer = MixCPTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
        return tokenizer.decode(trainer.train_dataset[0]["input_ids"])

    assert first_text([{"conversations": turns}]) == "2025!s</s>q</s>a</s>"
    with pytest.raises(ValueError, match="for conversations"):
        first_text(TEXTS)
