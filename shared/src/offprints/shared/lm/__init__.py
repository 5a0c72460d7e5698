"""Loading Hugging Face models, and sampling from them in batches."""

from ._facts import cache_name, end_tokens, files_stamp, positions_of, weights_digest
from ._loading import (
    base_of,
    best_device,
    load_causal_lm,
    load_classifier,
    load_tokenizer,
    loading,
    outline_causal_lm,
    quieten,
)
from ._sampling import reply, sample

__all__ = [
    "base_of",
    "best_device",
    "cache_name",
    "end_tokens",
    "files_stamp",
    "load_causal_lm",
    "load_classifier",
    "load_tokenizer",
    "loading",
    "outline_causal_lm",
    "positions_of",
    "quieten",
    "reply",
    "sample",
    "weights_digest",
]
