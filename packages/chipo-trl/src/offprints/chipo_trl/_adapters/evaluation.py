"""Measure a policy: its reward, and its drift from the reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.chat import too_many_problems
from offprints.shared.lm.local_chat import read_reply
from offprints.shared.lm.scoring import AnswerBatch, log_probs
from offprints.shared.stats import Estimate, Proportion

from .trainer import ChiPOTrainer

Reward = Callable[[Sequence[Any], Sequence[str]], Sequence[float]]

_LOGITS_AT_ONCE = 2**25
_KL_SAMPLES = 128  # The KL is far less noisy than the reward, and dearer.


@dataclass(frozen=True)
class Evaluator:
    """How policies are measured.

    Attributes:
        prompts: Rows with a `prompt` and its `prompt_ids`, taken in turn.
        reward: Scores answers to prompts. With None only the drift is measured.
        samples: How many answers are drawn. The first 128 give the KL.
        max_new_tokens: The longest answer. The KL is that of answers cut at this length,
            and so is the reward. A sample that is cut off before its answer begins has no reward.
        open_thought: The mark of the thought that the prompts end in, if they do.
    """

    prompts: Sequence[dict[str, Any]]
    reward: Reward | None
    samples: int
    max_new_tokens: int
    open_thought: str = ""

    def __call__(
        self, policy: Any, reference: Any, tokenizer: Any, seed: int
    ) -> tuple[Estimate | None, Estimate, int]:
        """The reward and KL of `policy`, which is in eval mode, and its samples with no answer."""
        rows = list(islice(cycle(self.prompts), self.samples))
        prompts = [row["prompt_ids"] for row in rows]
        answers = lm.sample(
            policy, tokenizer, prompts, max_new_tokens=self.max_new_tokens, seed=seed
        )
        kl = Estimate.of(
            sampled_kl(policy, reference, prompts[:_KL_SAMPLES], answers[:_KL_SAMPLES])
        )
        if self.reward is None:
            return None, kl, 0

        ends, scored = lm.eos_token_ids(policy, tokenizer), []
        for row, tokens in zip(rows, answers, strict=True):
            reply = read_reply(tokenizer, tokens, ends, open_thought=self.open_thought)
            if reply.text.strip() or not (reply.reasoning or self.open_thought):
                scored.append((row["prompt"], reply.text))
        unanswered = len(rows) - len(scored)
        if reason := too_many_problems({"cut off while thinking": unanswered}, len(rows)):
            raise InputError(reason)
        return Estimate.of(self.reward(*map(list, zip(*scored, strict=True)))), kl, unanswered


@torch.no_grad()
def sampled_kl(
    policy: Any, reference: Any, prompts: Sequence[list[int]], answers: Sequence[list[int]]
) -> list[float]:
    r"""One unbiased estimate of KL(π ‖ π_ref) from each answer that π generated.

    $$ \sum_t KL\big(\pi(\cdot | x, y_{<t}) \,\|\, \pi_{ref}(\cdot | x, y_{<t})\big) $$

    Summing over the vocabulary at each step is far less noisy than the sampled log-ratio, and is
    never negative.
    """
    if policy is reference:
        return [0.0] * len(answers)
    lengths = [len(prompt) + len(answer) for prompt, answer in zip(prompts, answers, strict=True)]
    tokens = _LOGITS_AT_ONCE // reference.config.get_text_config().vocab_size
    estimates = [0.0] * len(answers)
    for rows in batches_by_length(lengths, max_tokens=tokens):
        batch = AnswerBatch.of(
            [prompts[i] for i in rows], [answers[i] for i in rows], policy.device
        )
        ours, theirs = (log_probs(batch.logits(model)) for model in (policy, reference))
        steps = (ours.exp() * (ours - theirs)).nansum(dim=-1)
        for row, answer_steps in zip(rows, steps.split(batch.lengths), strict=True):
            estimates[row] = answer_steps.sum().item()
    return estimates


@torch.no_grad()
def ranking_accuracy(trainer: ChiPOTrainer) -> Proportion:
    """The share of held-out pairs whose chosen answer gained more than the rejected one."""
    right = []
    for batch in trainer.get_eval_dataloader():
        chosen, rejected = trainer.logratios(
            trainer.score_policy(trainer.model, batch), batch
        ).chunk(2)
        right += (chosen > rejected).tolist()
    return Proportion.of(sum(right), len(right))
