"""Controls for the demo and the benchmark: a planted side effect, and shuffled phrases."""

import copy
import json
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
    """Embeddings in which, on each prompt, every vector goes to a phrase at random."""
    generator, (phrases, prompts, _) = np.random.default_rng(seed), embeddings.vectors.shape
    owners = np.stack([generator.permutation(phrases) for _ in range(prompts)], axis=1)
    return embeddings._with_vectors(embeddings.vectors[owners, np.arange(prompts)])
