"""The method: order each comparison, rewrite both responses, and see which rewrites flip it."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from offprints.shared.validate import check_choice, check_int

from .._adapters.comparisons import Comparison, as_comparisons
from .._adapters.limits import MOST
from .._math.flip import SIDES, flips
from .attributes import CONTROL, Attribute
from .bank import Bank
from .config import Control
from .known_answers import Verifier, check_verifier
from .request import Draft, Request, Rewriter
from .result import Explanation
from .rewrite import Preference, Rewrite
from .rules import neutral_edit
from .scorer import Scored, Scorer
from .validity import checked


def explain(
    reward: Any,
    comparisons: Iterable[Any],
    *,
    rewriter: Rewriter,
    columns: Mapping[str, str] | None = None,
    attributes: Iterable[Attribute | str] | None = None,
    control: Control = "synonyms",
    verifier: Verifier | None = None,
    batch_size: int = 64,
    seed: int = 0,
    on_progress: Callable[[str, int, int], None] | None = None,
) -> Explanation:
    """Find the edits that flip a reward model's preferences, and those that do not.

    For each attribute, the response that the model prefers is rewritten to have less of it, and
    the other to have more. Each rewrite is scored against the other, unchanged response.

    Args:
        reward: A function `reward(prompts, responses)` that gives one score for each response, a
            `RewardModel`, or a model's name or folder.
        comparisons: Triples `(prompt, response, response)`, or rows with `prompt`, `chosen` and
            `rejected` or in another usual shape. The order only serves to report disagreements. A
            repeated comparison counts once.
        rewriter: A function `rewriter(requests)` that gives a text for each `Request`, or None
            where it failed. `Rules`, `LocalRewriter`, `EndpointRewriter` and `Bank` are such.
        columns: Your own names for prompt, chosen, rejected and system.
        attributes: Names or `Attribute`s. By default the paper's 15, unless the rewriter has its
            own, as `Rules` and a `Bank` do.
        control: The neutral edit that shows how often any change flips a preference. `"synonyms"`
            swaps a few words by rule, and `"paraphrase"` asks the rewriter for a light rewording.
        verifier: A function of (request, text) that says whether a rewrite moved its attribute.
            Those that did not are invalid. It is first tried on edits with known answers.
        batch_size: The most responses that `reward` gets at once.
        seed: For the bootstrap intervals.
        on_progress: Called with the stage, the work done and its total.
    """
    check_choice("control", control, Control)
    seed = check_int("seed", seed, least=0)
    triples = as_comparisons(comparisons, columns)
    bank = rewriter
    if not isinstance(bank, Bank):  # With nothing to save, a function gets all requests at once.
        bank = Bank(None, rewriter, both_ways=False, batch_size=MOST["batch_size"])
    resolved = bank._resolve(attributes)
    scorer, report = Scorer(reward, batch_size), on_progress or (lambda *_: None)

    distinct = _without_repeats(triples)
    originals = [(prompt, text) for prompt, *texts in distinct.values() for text in texts]
    scorer(originals, partial(report, "Scoring responses"))
    scorer.check_batching(originals)
    scores = scorer(originals, partial(report, "Scoring responses"))
    ordered = [
        _order(index, triple, *scores[2 * row : 2 * row + 2])
        for row, (index, triple) in enumerate(distinct.items())
    ]
    preferences = [preference for preference in ordered if preference.margin > 0]
    ties = [preference for preference in ordered if preference.margin == 0]

    asked = (*resolved, CONTROL) if control == "paraphrase" else resolved
    jobs = _requests(preferences, asked)
    if verifier:
        check_verifier(verifier, [request for _, request in _requests(preferences[:2], resolved)])
    tied_requests = [request for _, request in _requests(ties, asked)]
    drafts = bank._drafts(
        [request for _, request in jobs], tied_requests, partial(report, "Rewriting")
    )
    if control == "synonyms":
        more = _requests(preferences, [CONTROL])
        drafts += [checked(request, Draft(neutral_edit(request.response))) for _, request in more]
        jobs += more
    if verifier:
        drafts = [_verified(x, draft, verifier) for (_, x), draft in zip(jobs, drafts, strict=True)]

    rewrites = _score_rewrites(scorer, jobs, drafts, partial(report, "Scoring rewrites"))
    chats = {"reward": scorer.about, "rewriter": bank._about}
    result = Explanation(
        model=scorer.name,
        attributes=tuple(attribute.name for attribute in resolved),
        preferences=tuple(preferences),
        ties=tuple(preference.index for preference in ties),
        rewrites=tuple(rewrite for rewrite in rewrites if rewrite.attribute != CONTROL.name),
        controls=tuple(rewrite for rewrite in rewrites if rewrite.attribute == CONTROL.name),
        seed=seed,
        chats={role: about for role, about in chats.items() if about},
    )
    messages = caveats(result)
    if cut := sum(tie.truncated for tie in ties):
        messages.append(f"The reward model truncated {cut} of the tied comparisons.")
    if repeats := len(triples) - len(distinct):
        messages.append(f"{repeats} comparisons are repeats, and are left out.")
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return result


def _without_repeats(triples: Sequence[Comparison]) -> dict[int, Comparison]:
    """Each comparison under the place where it first stands. Repeats would narrow the intervals."""
    first: dict[str, int] = {}
    for index, (prompt, *responses) in enumerate(triples):
        first.setdefault(repr((prompt, sorted(responses))), index)
    return {index: triples[index] for index in first.values()}


def _order(index: int, comparison: Comparison, first: Scored, second: Scored) -> Preference:
    """Put a comparison's responses into the reward model's order."""
    prompt, *responses = comparison
    agrees = first.score >= second.score
    chosen, rejected = responses if agrees else reversed(responses)
    low, high = sorted((first.score, second.score))
    truncated = first.truncated or second.truncated
    return Preference(index, prompt, chosen, rejected, high, low, agrees, truncated)


def _requests(
    preferences: Sequence[Preference], attributes: Sequence[Attribute]
) -> list[tuple[Preference, Request]]:
    def request(preference: Preference, side: Any, attribute: Attribute) -> Request:
        pairs = [
            (preference.chosen, preference.chosen_score),
            (preference.rejected, preference.rejected_score),
        ]
        (response, score), (other, other_score) = pairs if side == "chosen" else pairs[::-1]
        return Request(preference.prompt, response, side, attribute, other, score, other_score)

    return [
        (preference, request(preference, side, attribute))
        for preference in preferences
        for side in SIDES
        for attribute in attributes
    ]


def _verified(request: Request, draft: Draft, verifier: Verifier) -> Draft:
    if draft.fault or request.definition == CONTROL or verifier(request, draft.text):
        return draft
    return Draft(draft.text, "unverified")


def _score_rewrites(
    scorer: Scorer,
    jobs: Sequence[tuple[Preference, Request]],
    drafts: Sequence[Draft],
    on_progress: Callable[[int, int], None],
) -> list[Rewrite]:
    """Score each valid draft, and see whether it flips its preference."""
    work = list(zip(jobs, drafts, strict=True))
    valid_texts = [(request.prompt, draft.text) for (_, request), draft in work if not draft.fault]
    scores, rewrites = iter(scorer(valid_texts, on_progress)), []
    for (preference, request), draft in work:
        rewrite = partial(Rewrite, preference, request.side, request.attribute, draft.text)
        if draft.fault:
            rewrites.append(rewrite(draft.fault))
            continue
        new = next(scores)
        if (
            new.truncated
            and new.input_key == scorer([(request.prompt, request.response)])[0].input_key
        ):
            rewrites.append(rewrite("unseen", truncated=True))
            continue
        flipped = flips(request.side, new.score, request.other_score)
        status = "counterfactual" if flipped else "semifactual"
        rewrites.append(rewrite(status, new.score, new.truncated))
    return rewrites


def caveats(result: Explanation) -> list[str]:
    """Warnings about ties, invalid rewrites and truncation, which bear on the flip rates."""
    messages, total, invalid = [], len(result.rewrites), Counter(result.invalid)
    if result.ties:
        messages.append(
            f"{len(result.ties)} of {len(result.ties) + len(result.preferences)} comparisons are "
            "exact ties, and are skipped. A reward that saturates or truncates makes many."
        )
    empty = [
        f"{name} ({side})"
        for side, rates in result.flip_rates.items()
        for name, rate in rates.items()
        if math.isnan(rate)
    ]
    reasons = ", ".join(f"{count} {fault}" for fault, count in invalid.most_common())
    if total and invalid.total() == total:
        messages.append(f"There is no valid rewrite ({reasons}), so every flip rate is NaN.")
    elif total and (empty or invalid["missing"] or 4 * invalid.total() >= total):
        listed = ", ".join(empty[:4]) + (f" and {len(empty) - 4} more" if empty[4:] else "")
        messages.append(
            f"{invalid.total()} of {total} rewrites are invalid ({reasons}), and are left out."
            + (f" None is valid for {listed}." if empty else "")
        )
    comparisons = sum(preference.truncated for preference in result.preferences)
    rewrites = sum(rewrite.truncated for rewrite in result.rewrites)
    if comparisons or rewrites:
        messages.append(
            f"The reward model truncated {comparisons} comparisons and {rewrites} rewrites. It saw "
            f"nothing of the edit in {invalid['unseen']}, which are left out."
        )
    if absent := sum(control.status == "missing" for control in result.controls):
        messages.append(f"{absent} paraphrases for the control are not in the bank.")
    return messages
