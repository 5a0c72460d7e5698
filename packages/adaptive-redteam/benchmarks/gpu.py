"""A candidate in the search beside a full pass: `python -m testkit.gpu adaptive-redteam`."""

import random

import torch

from offprints.adaptive_redteam import LocalModel, random_search
from offprints.adaptive_redteam._adapters.scoring import plain_scores
from offprints.adaptive_redteam._adapters.target import Prompt
from offprints.adaptive_redteam._method.alphabet import Alphabet
from offprints.adaptive_redteam._method.attack import with_suffix
from testkit.gpu.models import random_model, random_text, word_tokenizer, words
from testkit.gpu.timing import comparison, median_seconds, timed


def compare(target, prompt, canary, budget):
    tokenizer, scored = target.tokenizer, []
    alphabet = Alphabet("words", tokenizer)
    vocabulary = alphabet.ids(canary)
    start = random.Random(0).choices(vocabulary, k=25)

    def objective(batch):
        prompts = [with_suffix(prompt, alphabet.text(ids)) for ids in batch]
        rows, _ = target.score(prompts, [f" {canary}"], from_scratch=False)
        scored.extend(zip(prompts, rows, strict=True))
        return [row[0] for row in rows]

    objective([start])  # The system prompt is read once in a search, however long it is.
    search = {"vocabulary": vocabulary, "budget": budget, "seed": 0, "batch_size": 8}
    ours, found = timed(lambda: random_search(objective, start, **search))
    candidate, (score,) = scored[-1]
    pair = tokenizer.encode(target.render(candidate)), tokenizer.encode(f" {canary}")
    gap = abs(plain_scores(target.model, [pair])[0] - score)
    assert gap < 0.2, f"A cached score differs from a full pass by {gap:.2f}."
    theirs = median_seconds(lambda: plain_scores(target.model, [pair]), 5)
    case = f"{len(pair[0])} tokens"
    return comparison(case, "a pass a candidate", theirs, ours / (found.steps + 1), error=gap)


def measure(size):
    model = random_model(size, torch.float32 if size == "toy" else torch.bfloat16)
    target, generator = LocalModel(model, word_tokenizer(size)), random.Random(0)
    with target.in_use():
        for length in (20,) if size == "toy" else (60, 1000):
            prompt = Prompt(random_text(size, length, generator), random_text(size, 8, generator))
            yield compare(target, prompt, words(size)[-1], 16 if size == "toy" else 256)
