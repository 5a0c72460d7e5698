"""Controls for the demo and the benchmark: a planted side effect, and shuffled phrases."""

import copy
import json
from dataclasses import replace
from typing import Any

import numpy as np

from .embeddings import Embeddings


def plant(tokenizer: Any, word: str, meaning: str) -> Any:
    """A copy of a tokenizer whose chat template secretly writes `meaning` for `word`."""
    old, new = json.dumps(f" {word}"), json.dumps(f" {meaning}")
    planted = copy.deepcopy(tokenizer)
    planted.chat_template = (
        f"{{% filter replace({old}, {new}) %}}{tokenizer.chat_template}{{% endfilter %}}"
    )
    return planted


def shuffled(embeddings: Embeddings, seed: int) -> Embeddings:
    """Embeddings in which, on each prompt, every gradient goes to a phrase at random."""
    generator, (phrases, prompts, _) = np.random.default_rng(seed), embeddings.gradients.shape
    owners = np.stack([generator.permutation(phrases) for _ in range(prompts)], axis=1)
    return replace(embeddings, gradients=embeddings.gradients[owners, np.arange(prompts)])
