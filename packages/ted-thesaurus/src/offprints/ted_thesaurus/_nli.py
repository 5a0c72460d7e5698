"""A judge that needs no chat model: how strongly a text entails "This text is witty."."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

from ._names import Dtype
from ._rates import Verdict
from ._store import Store, batches
from ._writer import model_key

if TYPE_CHECKING:
    from ._verify import Judge


def nli_judge(
    name: str = "facebook/bart-large-mnli",
    *,
    dtype: Dtype = "float32",
    cache: Path | str | None = None,
    trust_remote_code: bool = False,
) -> "Judge":
    """A judge that prefers the text with the higher log-odds of entailment.

    It abstains on a text that is too long for it.

    Args:
        name: A natural language inference model's name or folder.
        dtype: Of its weights.
        cache: A folder for its scores.
        trust_remote_code: Run the Python code that comes with the model.
    """
    check_choice("dtype", dtype, Dtype)
    model: Any = lm.load_classifier(name, dtype=dtype, trust_remote_code=trust_remote_code)
    tokenizer = lm.load_tokenizer(name, trust_remote_code=trust_remote_code)
    classes = {label.lower(): index for index, label in model.config.id2label.items()}
    against = classes.get("contradiction", classes.get("not_entailment"))
    if "entailment" not in classes or against is None:
        raise InputError(f"{name} has the classes {', '.join(classes):.80}. Give an NLI model.")
    limit = min(tokenizer.model_max_length, lm.max_positions(model) or tokenizer.model_max_length)
    store, key, model = Store(cache), model_key(model), model.to(lm.best_device())

    def log_odds(inputs: list[dict[str, list[int]]]) -> Iterator[list[float]]:
        for batch in batches(inputs, 32):
            padded = tokenizer.pad(batch, padding_side="right", return_tensors="pt")
            with torch.no_grad():
                logits = model(**padded.to(model.device)).logits.float()
            yield (logits[:, classes["entailment"]] - logits[:, against]).tolist()

    def judge(quality: str, pairs: list[tuple[str, str]]) -> list[Verdict]:
        claim = f"This text is {quality}."
        texts = sorted({text for pair in pairs for text in pair})
        inputs = {text: dict(tokenizer(text, claim, split_special_tokens=True)) for text in texts}
        inputs = {text: own for text, own in inputs.items() if len(own["input_ids"]) <= limit}
        scores = dict(
            zip(inputs, store.fill(("nli", key), [*inputs.values()], log_odds), strict=True)
        )
        return [_verdict(scores.get(first), scores.get(second)) for first, second in pairs]

    return judge


def _verdict(first: float | None, second: float | None) -> Verdict:
    if first is None or second is None:
        return None
    if first == second:
        return "tie"
    return "first" if first > second else "second" if second > first else None
