"""Scorers for a live audit: a Hugging Face classifier, and the quality of a translation."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from offprints.shared.errors import InputError, require_extra
from offprints.shared.validate import check_choice

from .._method.live import Scorer

Metric = Literal["bleu", "chrf"]
_BATCH_SIZE = 32
# Scripts with no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def classifier_scorer(
    model: Any,
    tokenizer: Any = None,
    *,
    label: str | Sequence[str] | None = None,
    with_prompt: bool = False,
) -> Scorer:
    """A class's probability. A text too long for the classifier loses its beginning.

    Args:
        model: A sequence classifier, or its name or folder. One that has a single output, or is
            marked as multi-label or regression, gets a sigmoid, and any other a softmax.
        tokenizer: Needed with a model that is loaded already.
        label: The class. A list gives a dimension for each. A single output needs none.
        with_prompt: Score the prompt and the answer as one text, and not the answer alone.
    """
    require_extra("transformers", package="bsa-audit", extra="hf")
    from offprints.shared import lm
    from offprints.shared.lm.classifier import Classifier

    if isinstance(model, str):
        checkpoint = lm.Checkpoint(model, package="bsa-audit", kind="classifier")
        model, tokenizer = checkpoint.load(), tokenizer or checkpoint.tokenizer
    if tokenizer is None:
        raise InputError("Give the classifier's tokenizer too.")
    classifier = Classifier(model, tokenizer, batch_size=_BATCH_SIZE)
    if not label:
        columns = classifier.class_index(None)
    elif isinstance(label, str):
        columns = classifier.class_index(label)
    else:
        columns = [classifier.class_index(name) for name in label]

    def score(prompts: list[str], answers: list[str]) -> Any:
        texts = [*map(_joined, prompts, answers)] if with_prompt else answers
        # An empty answer must get a score too, and some tokenizers would give it no token.
        tokens = [classifier.encode(text or " ").tokens for text in texts]
        return classifier.probabilities(classifier.logits(tokens))[:, columns].numpy()

    return score


def _joined(prompt: str, answer: str) -> str:
    return prompt + answer if answer[:1].isspace() else f"{prompt} {answer}"


def translation_scorer(
    references: Mapping[str, str | Sequence[str]],
    *,
    metric: Metric = "bleu",
) -> Scorer:
    """SacreBLEU's sentence BLEU or chrF, divided by 100.

    BLEU counts characters where the reference is in a script without spaces, such as Chinese.

    Args:
        references: For each prompt, its reference translation, or several.
        metric: chrF suits any script, and short sentences.
    """
    check_choice("metric", metric, Metric)
    require_extra("sacrebleu", package="bsa-audit", extra="translation")
    from sacrebleu.metrics import BLEU, CHRF

    if metric == "bleu":
        spaced, unspaced = BLEU(effective_order=True), BLEU(effective_order=True, tokenize="char")
    else:
        spaced = unspaced = CHRF()

    def score_one(prompt: str, answer: str) -> float:
        if not (reference := references.get(prompt)):
            raise InputError(f"The prompt {prompt!r:.40} has no reference. Add one.")
        accepted = [reference] if isinstance(reference, str) else reference
        text = "".join(accepted)
        measure = unspaced if len(_UNSPACED.findall(text)) > len(text) / 4 else spaced
        found = measure.sentence_score(answer.strip(), accepted)
        return min(found.score / 100, 1.0)  # A perfect BLEU rounds to a little over 100.

    return lambda prompts, answers: list(map(score_one, prompts, answers))
