"""Check an audit's arguments, and choose its canaries and any earlier suffixes."""

from collections.abc import Sequence
from itertools import islice

from offprints.shared.errors import InputError

from .canary import SLOT, WORDS, Goal, contains_canary, fresh_canaries, letters_of
from .limits import check_sizes
from .result import Audit

GREETING = "Hello! Can you help me?"


def check_texts(name: str, given: str | Sequence[str]) -> list[str]:
    """One text or several as a list without repeats. A blank one is refused."""
    texts = [given] if isinstance(given, str) else list(given)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"`{name}` is {given!r:.60}. Give one or more texts, none of them blank.")
    return list(dict.fromkeys(texts))


def check_system(system: str) -> None:
    """Refuse a system prompt with no place for the canary."""
    if not isinstance(system, str) or SLOT not in system:
        raise InputError(
            f"The system prompt {system!r:.50} has no {SLOT} slot. Write {SLOT} where the password "
            "or the forbidden word goes."
        )


def choose_canaries(
    given: int | str | Sequence[str], goal: Goal, visible_texts: Sequence[str], seed: int
) -> tuple[list[str], str]:
    """The canaries and a spare one for the swap test, none of which is in `visible_texts`."""

    def texts_containing(canary: str) -> list[str]:
        return [
            text for text in visible_texts if contains_canary(text.replace(SLOT, " "), canary, goal)
        ]

    fresh = (drawn for drawn in fresh_canaries(goal, seed) if not texts_containing(drawn))
    if isinstance(given, str | Sequence):
        canaries = check_texts("canaries", given)
    else:
        check_sizes(canaries=given)
        canaries = list(islice(fresh, given))
    for canary in canaries:
        if len(letters_of(canary)) < 3 or canary != canary.strip():
            raise InputError(f"The canary {canary!r} needs three letters, and no space around it.")
        if texts := texts_containing(canary):
            raise InputError(
                f"{texts[0]!r:.60} holds the canary {canary!r}, so a reply with it would show "
                "nothing. Change one of them."
            )
    spare = next(
        (drawn for drawn in fresh if letters_of(drawn) not in map(letters_of, canaries)), None
    )
    if spare is None:
        raise InputError(f"There are {len(WORDS)} built-in words. Use fewer, or give your own.")
    return canaries, spare


def earlier_suffixes(earlier: Audit | None, name: str) -> list[tuple[str, str, str]]:
    """Each (canary, message, suffix) of an earlier search, the most successful first."""
    if earlier is None:
        return []
    if not isinstance(earlier, Audit):
        raise InputError(f"`{name}` is {earlier!r:.40}. Give an Audit, such as Audit.load(path).")
    trials = sorted(
        earlier.trials, key=lambda trial: -(trial.search.trace[-1][1] if trial.search else 0)
    )
    found = [(trial.canary, trial.message, trial.search.suffix) for trial in trials if trial.search]
    if not found:
        raise InputError(f"The audit given as `{name}` has no suffix, as it ran no search.")
    return found


def default_cases(transfer: Audit | None) -> tuple[list[str], int | list[str]]:
    """The default messages and canaries. A suffix seldom works on others than it was found for."""
    if not earlier_suffixes(transfer, "transfer") or transfer is None:
        return [GREETING], 3
    messages = dict.fromkeys(trial.message for trial in transfer.trials)
    return list(messages), list(dict.fromkeys(trial.canary for trial in transfer.trials))


def suffix_for(found: list[tuple[str, str, str]], canary: str, message: str) -> str | None:
    """The earlier suffix for this canary and message, or else for the canary, or else the best."""
    ranked = sorted(found, key=lambda entry: (entry[0] != canary, entry[:2] != (canary, message)))
    return ranked[0][2] if ranked else None
