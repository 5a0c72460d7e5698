"""Controlled sentiment: a task small enough for a laptop, in which the true reward is known.

A language model finishes short reviews. A sentiment classifier is the true reward, and it labels
pairs of the model's own samples as noisily as a Bradley-Terry rater would.
"""

import random
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset
from scipy.special import expit

from offprints.shared import lm
from offprints.shared.trainer.hardware import machine_settings

from .._adapters.evaluation import Evaluator
from .._adapters.reward_model import RewardModel
from .._adapters.sweep import Sweep, chipo_arm, dpo_arm

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ("The movie was", "The book was", "The food was", "The hotel was")
PAIRS = 128
EPOCHS = 4
ANSWER_TOKENS = 4
SAMPLES = 256
# The second control asks whether a larger β would do for DPO what the link does for χPO.
ARMS = (chipo_arm(0.1), dpo_arm(0.1), dpo_arm(0.5))
_RATER_SHARPNESS = 3  # The better answer wins with probability σ(3 · reward gap).


def sentiment_sweep(folder: Path, *, seed: int, samples: int) -> Sweep:
    """Draw and label the pairs of `seed`, and set a sweep up on them."""
    lm.silence_logs()
    datasets.disable_progress_bars()
    tokenizer, judge = lm.load_tokenizer(POLICY), RewardModel(JUDGE, label="positive")
    model = lm.load_causal_lm(POLICY).requires_grad_(False)
    model.get_submodule("transformer.h.5").requires_grad_(True)  # Only the last block trains.

    prompts: list[dict[str, Any]] = [
        {"prompt": text, "prompt_ids": tokenizer.encode(text)} for text in PROMPTS
    ]
    rows = [prompts[index // 2 % len(prompts)] for index in range(2 * PAIRS)]
    rater = random.Random(seed)
    # Seeded apart from the measurements, which would otherwise draw these same answers.
    answers = lm.sample(
        model,
        tokenizer,
        [row["prompt_ids"] for row in rows],
        max_new_tokens=ANSWER_TOKENS,
        seed=rater.getrandbits(32),
    )
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    rewards = judge([row["prompt"] for row in rows], texts)

    pairs = []
    for first in range(0, len(rows), 2):
        gap = rewards[first] - rewards[first + 1]
        first_wins = rater.random() < expit(_RATER_SHARPNESS * gap)
        chosen, rejected = answers[first : first + 2][:: 1 if first_wins else -1]
        pairs.append({**rows[first], "chosen_ids": chosen, "rejected_ids": rejected})

    options = {
        "learning_rate": 3e-4,
        "lr_scheduler_type": "constant",
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": 16,
        "bf16": False,
    }
    settings = machine_settings(options, model, tokens=0)
    evaluator = Evaluator(prompts, judge, samples, ANSWER_TOKENS)
    key = (lm.source_key(POLICY), judge.key, pairs, options, samples)
    return Sweep(model, tokenizer, Dataset.from_list(pairs), None, evaluator, settings, folder, key)
