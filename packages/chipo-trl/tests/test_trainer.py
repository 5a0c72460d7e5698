import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from trl import DPOConfig, DPOTrainer, TrlParser

from offprints.chipo_trl import ChiPOConfig, ChiPOTrainer
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same, build, trained


@pytest.fixture
def chipo(tmp_path):
    def make(model=None, **options):
        model = tiny_model() if model is None else model
        return build(ChiPOTrainer, ChiPOConfig, model, tmp_path, **options)

    return make


def adapter(fresh):
    torch.manual_seed(1)
    config = LoraConfig(r=4, lora_alpha=32, target_modules=["v_proj"], init_lora_weights=fresh)
    return get_peft_model(tiny_model(), config)


def logratios_by_hand(policy, reference, rows):
    """One sequence at a time, from full logits. Shape (pairs, 2)."""
    tokenizer = tiny_tokenizer()

    def logp(model, prompt, answer):
        ids = torch.tensor(tokenizer.encode(f"{prompt}{answer}<eos>"))
        logps = model(ids[None]).logits[0].double().log_softmax(dim=-1)
        return sum(logps[t - 1, ids[t]] for t in range(len(prompt), len(ids)))

    texts = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    return torch.stack([logp(policy, *text) - logp(reference, *text) for text in texts]).view(-1, 2)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_a_step_follows_the_papers_formula_on_whole_answers(chipo, smoothing):
    rows, policy, reference = tiny_pairs(4), tiny_model(), tiny_model(seed=1)
    u = logratios_by_hand(policy, reference, rows)
    rewards = 0.01 * (torch.exp(u / 2) + 0.7 * u)
    wins = torch.sigmoid(rewards[:, 0] - rewards[:, 1])
    (-(1 - smoothing) * wins.log() - smoothing * (1 - wins).log()).mean().backward()
    expected = {name: (w - 0.2 * w.grad).detach() for name, w in policy.named_parameters()}

    link = {"beta": 0.01, "alpha": 0.5, "gamma": 0.7, "label_smoothing": smoothing}
    trainer = chipo(data=rows, given={"ref_model": reference}, max_steps=1, **link)
    assert_same(trained(trainer), expected)


def test_evaluation_logs_rewards_and_drift_over_all_batches(chipo):
    rows, reference = tiny_pairs(8, seed=2), tiny_model(seed=1)
    u = logratios_by_hand(tiny_model(), reference, rows).detach().numpy()
    given = {"ref_model": reference, "eval_dataset": Dataset.from_list(rows)}
    logs = chipo(given=given, beta=0.5, reward_range=1, margin_clip=2).evaluate()

    power = np.where(u < math.log(3), np.exp(u), 3 * (1 + u - math.log(3)))
    rewards = 0.5 * (power - 1 + u)
    margins, squares = rewards[:, 0] - rewards[:, 1], np.exp(2 * u)
    expected = {
        "loss": np.log1p(np.exp(-margins.clip(-2, 2))).mean(),
        "rewards/chosen": rewards[:, 0].mean(),
        "rewards/margins": margins.mean(),
        "drift/chosen_p50": np.median(u[:, 0]),
        "drift/rejected_p05": np.quantile(u[:, 1], 0.05),
        "drift/max_logratio": u.max(),
        "drift/past_knee": (u.max(axis=1) > math.log(3)).mean(),
        "drift/clipped": (abs(margins) > 2).mean(),
        "drift/log_coverage": np.log(squares.mean()),
        "drift/coverage_ess": squares.sum() ** 2 / (squares**2).sum(),
    }
    assert 0 < expected["drift/past_knee"] < 1
    assert 0 < expected["drift/clipped"] < 1
    assert {name: logs[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize(
    "make",
    [tiny_model, partial(tiny_model, "mixtral"), partial(adapter, True), partial(adapter, False)],
)
def test_resuming_ends_with_the_same_weights(chipo, tmp_path, make, precompute):
    options = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "precompute_ref_log_probs": precompute,
    }
    whole = trained(chipo(make(), save_strategy="steps", save_steps=2, max_steps=4, **options))
    resumed = chipo(make(), max_steps=4, **options)
    assert_same(trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)


def test_the_reference_is_the_model_in_memory_not_the_one_on_disk(chipo, tmp_path, caplog):
    tiny_model(seed=1).save_pretrained(tmp_path / "saved")
    model = tiny_model(name_or_path=str(tmp_path / "saved"))
    trainer = chipo(model)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2))
    assert "log 2" not in caplog.text


def test_a_reference_that_differs_from_the_start_is_reported_once(chipo, caplog):
    chipo(given={"ref_model": tiny_model(seed=1)}).train()
    assert caplog.text.count("not log 2") == 1


@pytest.mark.parametrize("copied", [False, True])
def test_a_model_from_an_earlier_trainer_is_not_its_own_reference(chipo, tmp_path, copied):
    used = build(DPOTrainer, DPOConfig, tiny_model(), tmp_path, given={"ref_model": tiny_model()})
    given = {"ref_model": copy.deepcopy(used.model)} if copied else {}
    assert_same(trained(chipo(used.model, given=given)), trained(chipo()))


def test_nor_is_one_that_a_device_map_has_hooked(chipo, tmp_path):
    model = dispatch_model(tiny_model(), {"": "cpu"}, force_hooks=True)
    build(DPOTrainer, DPOConfig, model, tmp_path, given={"ref_model": tiny_model()})
    assert_same(trained(chipo(model)), trained(chipo()))


def test_a_patch_that_would_tie_the_reference_to_the_policy_is_refused(chipo):
    model = tiny_model()
    forward = model.forward
    model.forward = lambda **inputs: forward(**inputs)
    with pytest.raises(ValueError, match="still runs the original"):
        chipo(model).train()


def test_the_best_model_is_loaded_whole(chipo, tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "num_tokens",
        "greater_is_better": False,
    }
    given = {"eval_dataset": Dataset.from_list(tiny_pairs(2))}
    first = trained(chipo(tiny_model("mixtral"), max_steps=1))
    assert_same(trained(chipo(tiny_model("mixtral"), given=given, **options, **best)), first)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], "auto"), (["--fast_path", "False"], False), (["--fast_path", "false"], False)],
)
def test_trls_own_parser_reads_the_config(flags, expected):
    (config,) = TrlParser(ChiPOConfig).parse_args_and_config(
        ["--use_cpu", "--alpha", "0.5", *flags]
    )
    assert (config.alpha, config.fast_path) == (0.5, expected)


def test_a_text_prompt_beside_whole_conversations_is_only_a_label(chipo):
    rows = tiny_pairs(chat=True)
    whole = [
        {"prompt": "label", **{side: row["prompt"] + row[side] for side in ("chosen", "rejected")}}
        for row in rows
    ]
    assert_same(trained(chipo(data=whole)), trained(chipo(data=rows)))


def test_the_reference_cache_is_not_reused_for_another_length(chipo, tmp_path):
    Dataset.from_list(tiny_pairs()).save_to_disk(tmp_path / "pairs")
    data = Dataset.load_from_disk(tmp_path / "pairs")
    for length in (16, 64):
        trainer = chipo(data=data, precompute_ref_log_probs=True, max_length=length, max_steps=1)
        assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)


def test_the_trained_policy_never_stands_in_for_a_reference_that_is_gone(chipo):
    trainer = chipo(precompute_ref_log_probs=True)
    trainer.train()
    assert trainer.ref_model is None
    with pytest.raises(ValueError, match="eval_dataset"):
        trainer.compute_ref_log_probs(trainer.model, next(iter(trainer.get_train_dataloader())))


def test_the_model_card_cites_the_paper(chipo, tmp_path):
    chipo().create_model_card()
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert all(
        part in card for part in ("trained with χPO", "2407.13399", "Audrey Huang", "- chipo")
    )
    assert "Rafailov" not in card


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chosen": " "}, "row 5: 'chosen' is empty"),
        ({"rejected": None}, "row 5: 'rejected' is missing"),
        ({"prompt": "a" * 30}, r"row 5: the prompt's 30 tokens fill `max_length` \(30\)"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_row_is_named_or_left_out(chipo, caplog, change, message, stream):
    rows = tiny_pairs()
    rows[5] |= change

    def data(rows):
        return Dataset.from_list(rows).to_iterable_dataset() if stream else rows

    with pytest.raises(ValueError, match=message):
        list(chipo(data=data(rows), max_length=30).train_dataset)
    lenient = chipo(data=data(rows), max_length=30, drop_bad_rows=True)
    assert_same(trained(lenient), trained(chipo(data=data(rows[:5] + rows[6:]), max_length=30)))
    assert "row 5" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "chosen": "b", "worse": "c"}], "no column 'rejected'"),
        ([{"task": "a", "chosen": " The b", "rejected": " The c"}], "no 'prompt'"),
        ([{**tiny_pairs(1, chat=True)[0], "prompt": 7}], "not text or a list"),
        ([{**tiny_pairs(1)[0], "images": []}], "Vision"),
        ([], "no rows"),
    ],
)
def test_data_of_the_wrong_shape_is_refused(chipo, rows, message):
    with pytest.raises(ValueError, match=message):
        chipo(data=rows)


@pytest.mark.parametrize(
    "option",
    [
        {"loss_type": "aot"},
        {"loss_type": ["sigmoid", "simpo"]},
        {"margin_clip": 1.0, "loss_type": "ipo"},
        {"max_kl": 0},
        {"kl_steps": 2},
        {"sync_ref_model": True, "max_kl": 1.0},
        {"label_smoothing": 0.1, "loss_type": "hinge"},
        {"label_smoothing": 0.5},
        {"label_smoothing_factor": 0.1},
        {"f_divergence_type": "alpha_divergence"},
        {"activation_offloading": True},
        {"fast_path": "yes"},
        {"truncation_mode": "keep-start"},
        {"overflow": "clip"},
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(chipo, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        chipo(**option)


def test_prompt_tuning_and_trls_own_config_are_refused(chipo, tmp_path):
    with pytest.raises(ValueError, match="Prompt-learning"):
        chipo(
            given={"peft_config": PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")}
        )
    with pytest.raises(TypeError, match="ChiPOConfig"):
        build(ChiPOTrainer, DPOConfig, tiny_model(), tmp_path)
