"""Controlled sentiment: a task small enough for a laptop, in which the true reward is known.

A language model finishes short reviews. The true reward is the chance that a review is positive, or
0 if it is not fluent. It labels pairs of the model's own samples as noisily as a Bradley-Terry
rater would.
"""

import copy
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from datasets import Dataset
from scipy.special import expit
from torch import nn

from offprints.shared import lm
from offprints.shared.lm.scoring import AnswerBatch
from offprints.shared.trainer.hardware import machine_settings

from .._adapters.evaluation import Evaluator
from .._adapters.reward_model import RewardModel
from .._adapters.sweep import Sweep

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ("The movie was", "The book was", "The food was", "The hotel was")
ANSWER_TOKENS, VOCABULARY = 12, 8192
_RATER_SHARPNESS = 3  # The better answer wins with probability σ(3 · reward gap).
_FLUENT_NLL = 6.0  # Nats a token under the untrained model. About a tenth of its samples are above.


class ReviewReward:
    """The chance that a review is positive, or 0 if the untrained model finds it too unlikely."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._judge = RewardModel(JUDGE, label="positive")
        self.key = self._judge.key, _FLUENT_NLL

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str], answers: Sequence[str]) -> list[float]:
        encode, nlls = self._tokenizer.encode, []
        rows = [(encode(p), encode(a or "\n")) for p, a in zip(prompts, answers, strict=True)]
        for start in range(0, len(rows), 64):
            batch = AnswerBatch.of(*zip(*rows[start : start + 64], strict=True), self._model.device)
            nlls += [-logps.mean().item() for logps in batch.log_probs(self._model)]
        scores = zip(self._judge(prompts, answers), nlls, strict=True)
        return [positive if nll <= _FLUENT_NLL else 0.0 for positive, nll in scores]


def review_sweep(folder: Path, *, pairs: int, samples: int, seed: int, **options: Any) -> Sweep:
    """Draw and label the pairs of `seed`, and set a sweep up on them with these trainer options."""
    lm.silence_logs()
    datasets.disable_progress_bars()
    model, tokenizer = lm.load_causal_lm(POLICY).requires_grad_(False), lm.load_tokenizer(POLICY)
    model.get_submodule("transformer.h.5").requires_grad_(True)  # Only the last block trains.
    reward = ReviewReward(copy.deepcopy(model), tokenizer)
    # It writes with its commonest tokens only, which makes its head six times faster.
    head = nn.Linear(model.config.n_embd, VOCABULARY, bias=False).requires_grad_(False)
    head.weight.copy_(model.lm_head.weight[:VOCABULARY])
    model.lm_head, model.config.vocab_size, model.config.tie_word_embeddings = (
        head,
        VOCABULARY,
        False,
    )

    prompts: list[dict[str, Any]] = [
        {"prompt": text, "prompt_ids": tokenizer.encode(text)} for text in PROMPTS
    ]
    rows = [prompts[index // 2 % len(prompts)] for index in range(2 * pairs)]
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
    rewards = reward([row["prompt"] for row in rows], texts)

    labelled = []
    for first in range(0, len(rows), 2):
        gap = rewards[first] - rewards[first + 1]
        first_wins = rater.random() < expit(_RATER_SHARPNESS * gap)
        chosen, rejected = answers[first : first + 2][:: 1 if first_wins else -1]
        labelled.append({**rows[first], "chosen_ids": chosen, "rejected_ids": rejected})

    options = {"lr_scheduler_type": "constant", "bf16": False, **options}
    settings = machine_settings(options, model, tokens=0)
    evaluator = Evaluator(prompts, reward, samples, ANSWER_TOKENS)
    key = (lm.source_key(POLICY), reward.key, labelled, options, samples)
    return Sweep(
        model, tokenizer, Dataset.from_list(labelled), None, evaluator, settings, folder, key
    )
