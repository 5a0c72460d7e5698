import itertools
import json
import signal
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from scipy import stats
from transformers import AutoModelForSequenceClassification

from offprints.chipo_trl import ChiPOTrainer
from offprints.chipo_trl._adapters.evaluation import sampled_kl
from offprints.chipo_trl._adapters.reward_model import RewardModel
from offprints.chipo_trl._cli.commands import split_by_prompt
from offprints.chipo_trl._method.frontier import Point, conclude, over_seeds
from offprints.shared import lm
from offprints.shared.stats import Estimate, Proportion
from testkit.tiny import tiny_config, tiny_model, tiny_pairs, tiny_tokenizer

SMALL = {"max_steps": 3, "samples": 8, "max_new_tokens": 4, "batch_size": 4}


def calls_to(monkeypatch, name, before=lambda calls: None):
    calls, method = [], getattr(ChiPOTrainer, name)

    def counted(self, *args, **kwargs):
        calls.append(self)
        before(len(calls))
        return method(self, *args, **kwargs)

    monkeypatch.setattr(ChiPOTrainer, name, counted)
    return calls


def test_the_sampled_kl_is_unbiased():
    policy, reference = (tiny_model(seed=seed, vocab_size=4) for seed in (0, 1))
    answers = [list(answer) for answer in itertools.product(range(4), repeat=3)]
    ids = torch.tensor([[2, 3, *answer] for answer in answers])
    ours, theirs = (
        model(ids).logits[:, 1:-1].log_softmax(-1).gather(-1, ids[:, 2:, None]).sum((1, 2)).detach()
        for model in (policy, reference)
    )
    estimates = torch.tensor(sampled_kl(policy, reference, [[2, 3]] * len(answers), answers))
    assert (ours.exp() @ estimates).item() == pytest.approx(
        stats.entropy(ours.exp(), theirs.exp()), rel=1e-4
    )


def test_no_prompt_is_both_trained_on_and_held_out():
    train, held_out = split_by_prompt(
        Dataset.from_dict({"prompt_ids": [[i % 10] for i in range(40)]}), 0.2
    )
    assert (len(train), len(held_out)) == (32, 8)
    assert not set(map(tuple, train["prompt_ids"])) & set(map(tuple, held_out["prompt_ids"]))


def point(method, beta, reward, kl):
    return Point(method, beta, 1, Estimate(reward, 0.02), Estimate(kl, None))


def test_seeds_are_averaged_with_students_interval():
    (merged,) = over_seeds(point("DPO", 1, reward, 2) for reward in (0.5, 0.6, 1.0))
    interval = stats.ttest_1samp([0.5, 0.6, 1.0], 0).confidence_interval()
    assert (merged.reward.mean, merged.reward.margin) == pytest.approx((0.7, interval.high - 0.7))


def test_seeds_that_agree_do_not_hide_a_small_held_out_set():
    runs = [Point("DPO", 1, 1, Proportion.of(1, 1), Estimate(1, None))] * 3
    reward = over_seeds(runs)[0].reward
    assert (reward.low, reward.high) == pytest.approx((1 / (1 + 1.96**2), 1), abs=1e-4)


@pytest.mark.parametrize(
    ("reference", "ours", "words"),
    [(0.5, 0.79, "50% of that"), (0.5, 0.7, "No χPO run"), (0.79, 0.9, "No conclusion")],
)
def test_the_conclusion_sets_chipo_against_the_best_control(reference, ours, words):
    controls = [point("DPO", 0.1, 0.8, 10), point("DPO", 1, 0.79, 4), point("DPO", 9, 0.6, 1)]
    assert words in conclude(
        [point("reference", None, reference, 0), *controls, point("χPO", 1, ours, 2)]
    )


def test_all_arms_share_one_pass_of_the_reference(command, monkeypatch):
    passes = calls_to(monkeypatch, "score_reference")
    outcome = command("sweep", "--betas", 0.1, 1, "--json", seeds=2, held_out=0.33, **SMALL)
    assert outcome.code == 0, outcome.err
    assert len(passes) == 3  # Two batches to train on, and one held out.
    points = json.loads(outcome.out)["data"]["points"]
    assert [(p["method"], p["beta"]) for p in points[1:]] == [
        (method, beta) for method in ("DPO", "χPO") for beta in (0.1, 1)
    ]
    assert len({p["kl"]["mean"] for p in points}) == 5
    assert Path("out/sweep.png").exists()


def test_an_arm_is_the_run_that_train_would_make(command):
    Path("held.json").write_text(json.dumps(tiny_pairs(32, seed=3)))
    options = {"eval_data": "held.json", "batch_size": 4, "max_steps": 3, "lora": 2}
    swept = command("sweep", "--json", betas=0.5, samples=2, max_new_tokens=2, **options)
    for arm, alpha in zip(json.loads(swept.out)["data"]["points"][1:], ("0", "1"), strict=True):
        trained = command("train", "--json", beta=0.5, alpha=alpha, out=f"train{alpha}", **options)
        assert (
            arm["reward"]["mean"]
            == json.loads(trained.out)["data"]["held_out"]["eval_rewards/accuracies"]
        )


def test_an_interrupted_sweep_repeats_no_step(command, monkeypatch):
    AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1)).save_pretrained(
        "judge"
    )
    tiny_tokenizer().save_pretrained("judge")
    options = {"betas": 0.1, "reward_model": "judge", **SMALL}
    whole = command("sweep", out="whole", **options)

    steps = calls_to(
        monkeypatch, "training_step", lambda n: n == 5 and signal.raise_signal(signal.SIGINT)
    )
    assert command("sweep", **options).code == 130
    resumed = command("sweep", **options)
    assert (resumed.code, resumed.out, len(steps)) == (0, whole.out, 6)


def test_a_changed_tokenizer_makes_another_sweep(command):
    first = command("sweep", "--chat", betas=0.1, **SMALL)
    template = Path("model/chat_template.jinja")
    template.write_text(template.read_text().replace(":", "?"))
    command("sweep", "--chat", betas=0.1, **SMALL).assert_refused("another run")
    second = command("sweep", "--chat", "--overwrite", betas=0.1, **SMALL)
    assert (first.code, second.code) == (0, 0)
    assert second.out != first.out
    assert "No conclusion" in second.out  # One pair is held out.


def test_under_lora_all_arms_share_one_set_of_weights(command, monkeypatch):
    trainers = calls_to(monkeypatch, "training_step")
    assert command("sweep", betas=0.1, lora=2, dtype="bfloat16", **SMALL).code == 0
    heads = [trainer.model.get_output_embeddings().weight for trainer in trainers]
    assert len(set(map(id, trainers))) == 2
    assert {(head.data_ptr(), head.dtype) for head in heads} == {
        (heads[0].data_ptr(), torch.bfloat16)
    }


def test_only_what_follows_a_thought_gets_a_reward(command, monkeypatch):
    tokenizer, judged = tiny_tokenizer(), []
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    for folder, model in {
        "model": tiny_model(vocab_size=len(tokenizer)),
        "judge": AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1)),
    }.items():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    monkeypatch.setattr(RewardModel, "__call__", lambda _, __, x: judged.extend(x) or [1] * len(x))

    def sweep(unfinished, out):
        texts = ["hm"] * unfinished + ["hm</think>so"] * (10 - unfinished)
        monkeypatch.setattr(lm, "sample", lambda *_, **__: list(map(tokenizer.encode, texts)))
        options = {**SMALL, "samples": 10, "betas": 0.1, "reward_model": "judge", "out": out}
        return command("sweep", "--chat", "--thinking", "--json", **options)

    points = json.loads(sweep(1, "a").out)["data"]["points"]
    assert [point["unanswered"] for point in points] == [1] * 3 and judged == ["so"] * 27
    sweep(2, "b").assert_refused("2 of 10 replies are no answer")


def test_what_a_sweep_cannot_do_is_refused(command):
    command("sweep", "--betas", 0.1, 0).assert_refused("betas")
    assert command("train", out="adapter", lora=2, max_steps=1).code == 0
    command("sweep", model="adapter").assert_refused("not an adapter")
    command("sweep", reward_label="good").assert_refused("--reward-model")
    command("sweep", "--thinking").assert_refused("--chat")
    command("sweep", held_out=0.99).assert_refused("none to train on")
    command("sweep", held_out=0.5, eval_data="pairs.jsonl").assert_refused("one of them")
    Path("run.yaml").write_text("sync_ref_model: true")
    command("sweep", config="run.yaml").assert_refused("sync_ref_model")
