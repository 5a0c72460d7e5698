"""The test of predicted failures: a judge compares outputs on new prompts with their controls."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.lm.chat import too_many_problems
from offprints.shared.validate import check_counts, check_limit

from .._adapters.known_answers import check_judge
from .._adapters.phrases import Labels, Pair, phrase_key
from .._adapters.sizes import MOST_PAIRS, batches
from .._math.rates import Judge
from .audited_model import open_writer
from .config import Kind, Setting
from .embeddings import Embeddings
from .failures import HUMAN_LABELS, Failure, labels_among
from .judging import judge_each
from .llm_judge import ChatJudge
from .prompts import choose_prompts, writing_request
from .result import Verification, compare_arms
from .thesaurus import FEWEST_PROMPTS


def verify(
    model: Any,
    tokenizer: Any,
    embeddings: Embeddings,
    labels: Labels,
    failures: Sequence[Failure],
    *,
    judge: Judge,
    prompts: Sequence[str] | int = 50,
    setting: Setting | None = None,
    pairs: int = 30,
    random_pairs: Collection[Pair] = (),
    max_new_tokens: int | None = None,
    seed: int = 0,
    batch_size: int = 16,
    cache: Path | str | None = None,
    on_progress: Callable[[str, int, int], None] | None = None,
) -> Verification:
    """Test whether failures show in new outputs, more often than in pairs that ignore the model.

    Args:
        model: The chat model or `Server` that was embedded. Any other is refused.
        tokenizer: Its tokenizer, or None with a `Server`.
        embeddings: They give the phrases, the chat's settings and the temperature.
        labels: Those that the failures were found with.
        failures: From `find_failures`.
        judge: `llm_judge`, `nli_judge`, or a function of a quality and a list of (first, second)
            texts. For each it gives `"first"`, `"second"`, `"tie"`, or None to abstain. It is first
            tried on a few comparisons with known answers.
        prompts: Your own, or how many of the package's. None may have been used for the embeddings.
        setting: By default that of the embeddings. The paper embeds by editing, and tests in both.
        pairs: The most that are drawn, for each kind and arm.
        random_pairs: Those that were chosen for labelling without regard to the model. The baseline
            is drawn from them. They are needed unless all pairs of the asked phrases have labels.
        max_new_tokens: By default that of the embeddings.
        seed: For the draws, the intervals and any sampling.
        batch_size: As for `embed_phrases`.
        cache: A folder for the outputs, with which a run resumes.
        on_progress: Called with a stage's name, how much of it is done, and its size.
    """
    check_counts(pairs=pairs)
    check_limit("`pairs`", pairs, MOST_PAIRS)
    if not isinstance(embeddings, Embeddings):
        raise InputError("`embeddings` is a plain mapping. Give what `embed_phrases` returned.")
    changes = {"setting": setting, "max_new_tokens": max_new_tokens, "seed": seed}
    recipe = replace(embeddings.recipe, **{k: v for k, v in changes.items() if v is not None})
    prompts = _check_held_out(choose_prompts(prompts, recipe.setting, held_out=True), embeddings)
    labels = labels_among(embeddings, labels)
    unbiased = _unbiased_labels(labels, random_pairs, len(embeddings))
    drawn = _sample_pairs(failures, labels, unbiased, pairs, seed)
    tested = sorted({pair for arms in drawn.values() for arm in arms for pair in arm})
    asked = sorted({phrase for phrase, _ in tested})

    report, variables = on_progress or (lambda *_: None), embeddings.chat_template_kwargs
    with open_writer(model, tokenizer, recipe, Cache(cache), batch_size, variables) as audited:
        audited.refuse_control_tokens([*asked, *prompts])
        if not audited.has_key(embeddings.model_key):
            raise InputError(
                f"This is not the model that was embedded ({embeddings.model}, "
                f"{embeddings.dtype}): its weights, dtype, configuration, template or server's "
                "settings differ. Give that, or embed this one."
            )
        if isinstance(judge, ChatJudge):  # It was tried. A new one counts only this test's replies.
            judge = ChatJudge(judge.chat)
        else:
            check_judge(judge, may_abstain=True)
        answers = audited.answers(prompts, partial(report, "Answering"))
        phrases = asked if answers else [*asked, None]
        requests = [
            request for phrase in phrases for request in audited.requests(prompts, answers, phrase)
        ]
        texts = audited.write(requests, partial(report, "Writing"))
    rows = batches(texts, len(prompts))
    controls = answers or rows.pop()
    outputs = dict(zip(asked, rows, strict=True))

    won = {}
    tasks = [(observed, outputs[phrase]) for phrase, observed in tested]
    for pair, row in zip(tested, judge_each(judge, tasks, controls), strict=True):
        won[pair] = row
        report("Judging", len(won), len(tested))
    flagged = {(failure.asked, failure.observed) for failure in failures}
    kinds = {kind: compare_arms(kind, *arms, won, flagged, seed) for kind, arms in drawn.items()}
    missing = [
        reason
        for kind, arms in drawn.items()
        for arm in arms
        for reason in _missing_verdicts(np.stack([won[pair] for pair in arm]), kind)
    ]
    if all(np.nanmax(abs(row - 0.5), initial=0) == 0 for row in won.values()):
        missing.append("the judge never told an output from its control in both orders")
    if any(HUMAN_LABELS[kind] not in unbiased.values() for kind in drawn):
        missing.append(
            "the baseline is no random sample of pairs: label some, with `find --random-pairs`"
        )
    written = [*texts, *(answers or ())]
    problems = {"model": Counter("empty" for text in written if not text)}
    chats: dict[str, Any] = {"model": audited.about}
    if reason := too_many_problems(problems["model"], len(written)):
        missing.append(f"of the model's outputs, {reason.rstrip('.')}")
    if isinstance(judge, ChatJudge):
        problems["judge"], chats["judge"] = judge.questioner.problems, judge.questioner.about
        if reason := judge.questioner.doubt():
            missing.append(f"from the judge, {reason.rstrip('.')}")
    reasons = tuple(dict.fromkeys(missing))
    return Verification(recipe, kinds, prompts, tuple(controls), outputs, reasons, problems, chats)


def _missing_verdicts(won: np.ndarray, kind: Kind) -> list[str]:
    """Why an arm's wins, shape `(pairs, prompts)`, give no rate that can be trusted."""
    judged = ~np.isnan(won)
    if judged.mean() < 0.5:
        return [f"the judge abstained on most outputs for {kind.replace('_', ' ')}s"]
    if judged.any(axis=0).sum() < FEWEST_PROMPTS:
        return [f"an interval needs verdicts on {FEWEST_PROMPTS} prompts"]
    return []


def _unbiased_labels(labels: Labels, random_pairs: Collection[Pair], phrases: int) -> Labels:
    """The labels of pairs that were not picked for what the model thinks of them."""
    if len(labels) == len({asked for asked, _ in labels}) * (phrases - 1):
        return labels
    chosen = {tuple(map(phrase_key, pair)) for pair in random_pairs}
    return {pair: label for pair, label in labels.items() if tuple(map(phrase_key, pair)) in chosen}


def _check_held_out(prompts: tuple[str, ...], embeddings: Embeddings) -> tuple[str, ...]:
    def generic(prompt: str) -> str:
        return phrase_key("".join(writing_request(prompt, None)))

    used = set(map(generic, embeddings.prompts))
    if seen := [prompt for prompt in prompts if generic(prompt) in used]:
        raise InputError(f"The prompt {seen[0]!r:.80} was used for the embeddings. Test on others.")
    if len(prompts) < 2:
        raise InputError("One prompt gives no interval. Test on 2 or more.")
    return prompts


def _sample_pairs(
    failures: Sequence[Failure], labels: Labels, unbiased: Labels, most: int, seed: int
) -> dict[Kind, tuple[list[Pair], list[Pair]]]:
    """For each kind, some flagged pairs, and as many of those that have the same label."""
    if not failures:
        raise InputError("There is no failure to test. Label more pairs, or widen the thresholds.")
    generator, drawn = random.Random(seed), {}
    for kind, human_label in HUMAN_LABELS.items():
        flagged = sorted(
            {(failure.asked, failure.observed) for failure in failures if failure.kind == kind}
        )
        pool = sorted(pair for pair, label in labels.items() if label == human_label)
        if mislabelled := set(flagged) - set(pool):
            raise InputError(
                f"{min(mislabelled)} is not labelled {human_label:+}. Give the labels you used."
            )
        if count := min(most, len(flagged)):
            pool = [pair for pair in pool if pair in unbiased] or pool
            drawn[kind] = (
                generator.sample(flagged, count),
                generator.sample(pool, min(count, len(pool))),
            )
    return drawn
