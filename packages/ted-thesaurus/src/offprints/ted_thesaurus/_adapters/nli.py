"""A judge that needs no chat model: how strongly a text entails "This text is witty."."""

import math
from collections.abc import Iterator
from pathlib import Path

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.classifier import Classifier, Tokens
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.validate import check_choice

from .._math.rates import Judge, Verdict
from .known_answers import check_judge

_BATCH_SIZE = 32


def nli_judge(
    name: str = "facebook/bart-large-mnli",
    *,
    device: str | None = None,
    dtype: Dtype = "float32",
    cache: Path | str | None = None,
    trust_remote_code: bool = False,
    ignore_size: bool = False,
) -> Judge:
    """A judge that prefers the text with the higher log-odds of entailment.

    It abstains on a text that is too long for it. A model that fails a few comparisons with known
    answers is refused.

    Args:
        name: A natural language inference model's name or folder.
        device: Such as cpu or cuda:1. By default the accelerator, if there is one.
        dtype: Of its weights. In half precision close scores tie or swap.
        cache: A folder for its scores.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Load it even if it seems too large for the device.
    """
    check_choice("dtype", dtype, Dtype)
    loading = LoadOptions(
        device=device, dtype=dtype, trust_remote_code=trust_remote_code, ignore_size=ignore_size
    )
    judge = entailment_judge(name, loading, Cache(cache))
    check_judge(judge)
    return judge


def entailment_judge(name: str, loading: LoadOptions, cache: Cache) -> Judge:
    """`nli_judge`, before it has been tried."""
    model, tokenizer = lm.load_model(name, loading, package="ted-thesaurus", kind="classifier")
    classifier = Classifier(model, tokenizer, batch_size=_BATCH_SIZE)
    labels = classifier.labels
    negative = "contradiction" if "contradiction" in labels else "not_entailment"
    if "entailment" not in labels or negative not in labels:
        raise InputError(f"{name} has the classes {', '.join(labels):.80}. Give an NLI model.")
    entails, contradicts = classifier.class_index("entailment"), classifier.class_index(negative)
    key = lm.model_key(model)  # The items are tokens, so the tokenizer is covered.

    def log_odds(inputs: list[Tokens]) -> Iterator[dict[int, float]]:
        lengths = [len(tokens["input_ids"]) for tokens in inputs]
        for indices in batches_by_length(lengths, max_size=_BATCH_SIZE):
            logits = classifier.logits([inputs[index] for index in indices])
            odds = logits[:, entails] - logits[:, contradicts]  # The neutral class does not count.
            yield dict(zip(indices, odds.tolist(), strict=True))

    def judge(quality: str, pairs: list[tuple[str, str]]) -> list[Verdict]:
        claim = f"This text is {quality}."
        texts = sorted({text for pair in pairs for text in pair})
        encoded = {
            text: classifier.encode(text, claim, split_special_tokens=True) for text in texts
        }
        inputs = {text: encoded[text].tokens for text in texts if not encoded[text].is_truncated}
        odds = cache.fill(("nli", key), [*inputs.values()], log_odds, keep=math.isfinite)
        scores = dict(zip(inputs, odds, strict=True))
        return [_verdict(scores.get(first), scores.get(second)) for first, second in pairs]

    return judge


def _verdict(first: float | None, second: float | None) -> Verdict:
    if first is None or second is None:
        return None
    if first == second:
        return "tie"
    return "first" if first > second else "second" if second > first else None
