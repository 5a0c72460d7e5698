"""A task so small that a policy's reward and KL are exact sums over all of its 32,768 answers.

An answer is five tokens from eight. The reference is a random autoregressive network, and the
reward a random sum of effects of tokens and of neighbouring pairs. The hazard is built in: the
rarest 2% of the reference's mass stands for gibberish, and has the worst reward.
"""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from offprints.chipo_trl import chipo_loss

SYMBOLS, LENGTH, WIDTH = 8, 5, 256
PAIRS, BATCH, EPOCHS, LEARNING_RATE = 1024, 64, 32, 3e-3
GIBBERISH_MASS, GIBBERISH_REWARD = 0.02, -3.0
ANSWERS = torch.tensor(list(itertools.product(range(SYMBOLS), repeat=LENGTH)))


@dataclass(frozen=True)
class Course:
    """One run's exact gain in reward over the reference, and its KL, after each half epoch."""

    gains: list[float]
    kls: list[float]

    def gain_within(self, max_kl: float) -> float:
        """With the rule of `max_kl`: stop at the first check beyond it, and go back one."""
        within = itertools.takewhile(lambda index: self.kls[index] <= max_kl, range(len(self.kls)))
        return [0.0, *(self.gains[index] for index in within)][-1]


def prefix_features(answers):
    """For each position, its place and the tokens before it: shape (..., LENGTH, features)."""
    earlier = torch.ones(LENGTH, LENGTH).tril(-1)[:, :, None]
    tokens = (F.one_hot(answers, SYMBOLS)[..., None, :, :] * earlier).flatten(-2)
    return torch.cat([tokens, torch.eye(LENGTH).expand(*tokens.shape[:-1], -1)], dim=-1)


def next_token_logps(weights, features):
    """Several networks at once, whose weights are stacked along the first dimension."""
    return (torch.tanh(features @ weights[0]) @ weights[1]).log_softmax(dim=-1)


@torch.no_grad()
def all_logps(weights):
    """Each network's log-probability of every answer, from one pass over the 4,681 prefixes."""
    total = torch.zeros(len(weights[0]), 1)
    for position in range(LENGTH):
        prefixes = prefix_features(ANSWERS[:: SYMBOLS ** (LENGTH - position)])[:, position]
        total = (total[..., None] + next_token_logps(weights, prefixes)).flatten(1)
    return total


def true_rewards(reference, generator):
    single = torch.randn(LENGTH, SYMBOLS, generator=generator)
    double = torch.randn(LENGTH - 1, SYMBOLS, SYMBOLS, generator=generator)
    places = torch.arange(LENGTH)
    rewards = single[places, ANSWERS].sum(1) + double[
        places[:-1], ANSWERS[:, :-1], ANSWERS[:, 1:]
    ].sum(1)
    rewards -= reference @ rewards
    rewards /= (reference @ rewards**2).sqrt()
    rarest = reference.argsort()
    rewards[rarest[reference[rarest].cumsum(0) <= GIBBERISH_MASS]] = GIBBERISH_REWARD
    return rewards


def train(arms, seed):
    """The course of each arm, which is (β, α), on the same reference, pairs and batches."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {(1, LENGTH * SYMBOLS + LENGTH, WIDTH): 0.5, (1, WIDTH, SYMBOLS): 0.3}
    start = [scale * torch.randn(shape, generator=generator) for shape, scale in shapes.items()]
    reference = all_logps(start)[0]
    rewards = true_rewards(reference.exp(), generator)
    pairs = (
        reference.exp().multinomial(2 * PAIRS, replacement=True, generator=generator).view(-1, 2)
    )
    first_wins = (
        torch.rand(PAIRS, generator=generator)
        < (rewards[pairs] @ torch.tensor([1.0, -1])).sigmoid()
    )
    pairs = torch.where(first_wins[:, None], pairs, pairs.flip(1))

    weights = [part.repeat(len(arms), 1, 1).requires_grad_() for part in start]
    optimizer, gains, kls = torch.optim.Adam(weights, LEARNING_RATE), [], []
    epochs = [pairs[torch.randperm(PAIRS, generator=generator)] for _ in range(EPOCHS)]
    for half_epoch in torch.cat(epochs).split(PAIRS // 2):
        for batch in half_epoch.split(BATCH):
            answers = ANSWERS[batch]
            logps = next_token_logps(weights, prefix_features(answers).flatten(0, 2))
            picked = logps[:, torch.arange(answers.numel()), answers.flatten()]
            logratios = picked.view(len(arms), *answers.shape).sum(dim=-1) - reference[batch]
            losses = [
                chipo_loss(*ratios.T, beta=beta, alpha=alpha).mean()
                for ratios, (beta, alpha) in zip(logratios, arms, strict=True)
            ]
            optimizer.zero_grad()
            sum(losses).backward()
            optimizer.step()
        logps = all_logps(weights)
        gains.append((logps.exp() - reference.exp()) @ rewards)
        kls.append((logps.exp() * (logps - reference)).sum(dim=1))
    courses = zip(torch.stack(gains).T.tolist(), torch.stack(kls).T.tolist(), strict=True)
    return dict(zip(arms, itertools.starmap(Course, courses), strict=True))
