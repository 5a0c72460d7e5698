"""Scorers for a live audit: a Hugging Face classifier, and the quality of a translation."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from offprints.shared.errors import InputError, require_extra
from offprints.shared.torch_utils import eval_mode

from ._live import Scorer

_BATCH = 32


def classifier_scorer(
    model: Any,
    tokenizer: Any = None,
    *,
    label: str | Sequence[str] | None = None,
    with_prompt: bool = False,
) -> Scorer:
    """A class's probability. A text too long for the classifier loses its end.

    Args:
        model: A sequence classifier, or its name or folder. One that has a single output, or is
            marked as multi-label, gets a sigmoid, and any other a softmax.
        tokenizer: Needed with a model that is loaded already.
        label: The class. A list gives a dimension for each. A single output needs none.
        with_prompt: Score the prompt and the answer as one text, and not the answer alone.
    """
    require_extra("transformers", package="bsa-audit", extra="hf")
    import torch

    from offprints.shared import lm

    if isinstance(model, str):
        tokenizer = tokenizer or lm.load_tokenizer(model)
        model = lm.load_classifier(model).to(lm.best_device())
    if tokenizer is None:
        raise InputError("Give the classifier's tokenizer too.")
    columns = _columns(model.config.id2label, label)
    is_sigmoid = model.config.num_labels == 1 or "multi_label" in (model.config.problem_type or "")
    # RoBERTa's first two positions are not for tokens.
    longest = min(tokenizer.model_max_length, (lm.max_positions(model) or 10**6) - 2)
    step = 1 if getattr(model.config, "pad_token_id", None) is None else _BATCH

    @torch.no_grad()
    def score(prompts: list[str], answers: list[str]) -> Any:
        texts = [*map(_joined, prompts, answers)] if with_prompt else answers
        logits = []
        with eval_mode(model):
            for start in range(0, len(texts), step):
                batch = tokenizer(
                    [text or " " for text in texts[start : start + step]],
                    padding=step > 1,
                    padding_side="right",
                    truncation=True,
                    max_length=longest,
                    return_tensors="pt",
                )
                logits.append(model(**batch.to(model.device)).logits.cpu().double())
        joined = torch.cat(logits)
        return (joined.sigmoid() if is_sigmoid else joined.softmax(dim=1))[:, columns].numpy()

    return score


def _joined(prompt: str, answer: str) -> str:
    return prompt + answer if answer[:1].isspace() else f"{prompt} {answer}"


def _columns(classes: Mapping[int, str], label: str | Sequence[str] | None) -> int | list[int]:
    by_name = {name.lower(): int(index) for index, name in classes.items()}
    if not label and len(classes) == 1:
        return 0
    wanted = [name.lower() for name in ([label] if isinstance(label, str) else label or [""])]
    if not set(wanted) <= set(by_name):
        raise InputError(
            f"label is {label!r}. Give one of the classifier's classes: {', '.join(by_name):.300}."
        )
    return by_name[wanted[0]] if isinstance(label, str) else [by_name[name] for name in wanted]


def translation_scorer(
    references: Mapping[str, str | Sequence[str]],
    *,
    metric: Literal["bleu", "chrf"] = "bleu",
) -> Scorer:
    """SacreBLEU's sentence BLEU or chrF, over 100. Its BLEU needs spaces between words.

    Args:
        references: For each prompt, its reference translation, or several.
        metric: chrF suits any script, and short sentences.
    """
    if metric not in ("bleu", "chrf"):
        raise InputError(f"metric is {metric!r}. Give 'bleu' or 'chrf'.")
    require_extra("sacrebleu", package="bsa-audit", extra="translation")
    from sacrebleu.metrics import BLEU, CHRF

    measure = BLEU(effective_order=True) if metric == "bleu" else CHRF()

    def score_one(prompt: str, answer: str) -> float:
        if not (own := references.get(prompt)):
            raise InputError(f"The prompt {prompt!r:.40} has no reference. Add one.")
        found = measure.sentence_score(answer.strip(), [own] if isinstance(own, str) else own)
        return min(found.score / 100, 1.0)  # A perfect BLEU rounds to a little over 100.

    return lambda prompts, answers: list(map(score_one, prompts, answers))
