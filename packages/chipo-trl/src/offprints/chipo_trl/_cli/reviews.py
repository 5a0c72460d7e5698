"""Controlled sentiment: a task small enough for a laptop, in which the true reward is known.

A language model finishes short reviews. The true reward is the chance that a review is positive, or
0 if it repeats itself. It labels pairs of the model's own samples as noisily as a Bradley-Terry
rater would.
"""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from datasets import Dataset
from scipy.special import expit
from torch import nn

from offprints.shared import lm
from offprints.shared.io.cache import Cache
from offprints.shared.lm.options import LoadOptions
from offprints.shared.trainer.hardware import machine_settings

from .._adapters.evaluation import Evaluator
from .._adapters.reward_model import RewardModel
from .._adapters.sweep import Sweep

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ("The movie was", "The book was", "The food was", "The hotel was")
ANSWER_TOKENS, VOCABULARY = 12, 8192
_RATER_SHARPNESS = 3  # The better answer wins with probability σ(3 · reward gap).


def is_fluent(answer: str) -> bool:
    """Whether at most one word repeats an earlier one. A model that has drifted far loops."""
    words = re.findall(r"\w+", answer.lower())
    return len(words) - len(set(words)) <= 1


def review_sweep(folder: Path, *, pairs: int, samples: int, seed: int, **options: Any) -> Sweep:
    """Draw and label the pairs of `seed`, and set a sweep up on them with these trainer options."""
    lm.silence_logs()
    datasets.disable_progress_bars()
    model, tokenizer = lm.load_causal_lm(POLICY).requires_grad_(False), lm.load_tokenizer(POLICY)
    model.get_submodule("transformer.h.5").requires_grad_(True)  # Only the last block trains.
    options = {"lr_scheduler_type": "constant", "bf16": False, **options}
    loading = LoadOptions(dtype="bfloat16" if options["bf16"] else "float32")
    judge = RewardModel(JUDGE, label="positive", loading=loading)

    def reward(prompts: Sequence[str], answers: Sequence[str]) -> list[float]:
        scores = zip(judge(prompts, answers), answers, strict=True)
        return [positive * is_fluent(answer) for positive, answer in scores]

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
    evaluator = Evaluator(prompts, reward, samples, ANSWER_TOKENS)
    key = (lm.source_key(POLICY), judge.key, pairs, seed, options, samples)
    if (labelled := Cache(folder).get(key)) is None:
        with torch.autocast("cpu", torch.bfloat16, enabled=options["bf16"]):
            labelled = _labelled_pairs(model, tokenizer, evaluator, pairs, seed)
        Cache(folder).put(key, labelled)
    data, settings = Dataset.from_list(labelled), machine_settings(options, model, tokens=0)
    return Sweep(model, tokenizer, data, None, evaluator, settings, folder, key)


def _labelled_pairs(
    model: Any, tokenizer: Any, task: Any, pairs: int, seed: int
) -> list[dict[str, Any]]:
    rows = [task.prompts[index // 2 % len(task.prompts)] for index in range(2 * pairs)]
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
    rewards = task.reward([row["prompt"] for row in rows], texts)

    labelled = []
    for first in range(0, len(rows), 2):
        gap = rewards[first] - rewards[first + 1]
        first_wins = rater.random() < expit(_RATER_SHARPNESS * gap)
        chosen, rejected = answers[first : first + 2][:: 1 if first_wins else -1]
        labelled.append({**rows[first], "chosen_ids": chosen, "rejected_ids": rejected})
    return labelled
