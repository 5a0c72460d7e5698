"""The command `test`: feed scores to the tests, going on from a stored state."""

import signal
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

from ._options import Columns, Terms
from ._score_files import ScoreColumns, batches, is_pipe
from ._sequential import SequentialTest
from ._state import read_state, write_state

_TELLING = 10  # Pairs with this many different scores do not come twice by chance.
_CHANCE = 1e-6  # Nor do any in the same order, if that is less likely than this.


def test_scores(
    path: Path,
    columns: Columns,
    terms: Terms,
    *,
    state: Path | None,
    append: bool,
    shuffle: bool,
    seed: int,
) -> tuple[dict[str, SequentialTest], dict[int, str]]:
    """The tests, and for the pairs that this run read, their places in the file."""
    if append and not state:
        raise InputError("--append adds to a --state. Give one.")
    if state and not append and (shuffle or is_pipe(path)):
        raise InputError("With --state, a pipe or shuffled rows must all be new. Give --append.")
    if shuffle and (terms.monitor or is_pipe(path)):
        raise InputError("A pipe, or a monitor's rows, cannot be shuffled. Leave --shuffle out.")
    layout = ScoreColumns(columns)
    tests, notes = terms.tests(layout.behaviours, seed), {"range": list(columns.range)}
    if state and state.exists():
        tests = _resumed(state, tests, notes)

    places, first = {}, next(iter(tests.values()))

    def save() -> None:
        if state:
            write_state(state, {name: test._stored() for name, test in tests.items()}, notes)

    if state:  # A folder that cannot be written must be found before a pipe's rows are taken.
        state.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=state.parent).close()
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So a service ends as by ^C.
    try:
        for records in batches(path, layout.required):
            scores = layout.scores(records)
            known = 0 if is_pipe(path) else _known_rows(path, tests, scores, append)
            rows = np.arange(known, len(records))
            rows = np.random.default_rng(seed).permutation(rows) if shuffle else rows
            done = first.pairs - known
            places |= {
                done + at: records[row].where for at, row in enumerate([*range(known), *rows])
            }
            for test, pairs in zip(tests.values(), scores, strict=True):
                test.update(pairs[rows, 0], pairs[rows, 1])
            if any(test.rejected for test in tests.values()):
                break
    except KeyboardInterrupt:
        # A pipe's rows cannot be read again. But in the middle of one, the state is not whole.
        if is_pipe(path) and all(len(own.history) == first.pairs for own in tests.values()):
            save()
        raise
    finally:
        signal.signal(signal.SIGTERM, usual)
    save()
    return tests, places


def _resumed(
    state: Path, fresh: dict[str, SequentialTest], notes: dict
) -> dict[str, SequentialTest]:
    stored, old_notes = read_state(state)
    if list(stored) != list(fresh):
        raise InputError(
            f"{state} is an audit of {'; '.join(stored) or 'unnamed scores'}. Give those columns, "
            "or another --state."
        )
    for name, test in fresh.items():
        before, now = stored[name][0] | (old_notes or {}), test._stored()[0] | notes
        for key in now.keys() & before.keys() - {"dimensions"}:
            if before[key] != now[key]:
                raise InputError(
                    f"{state} has the {key} {before[key]}, and this run {now[key]}. An audit's "
                    "terms cannot change on the way: give the same, or another --state."
                )
    return {name: type(test)._restored(stored[name], state) for name, test in fresh.items()}


def _known_rows(
    path: Path, tests: dict[str, SequentialTest], scores: list[NDArray], append: bool
) -> int:
    """How many of the file's first rows the tests have had. Counting one twice voids α."""
    if not next(iter(tests.values())).pairs:
        return 0
    old = np.concatenate([test._pairs.array for test in tests.values()], axis=2)
    new = np.concatenate(scores, axis=2)
    if not append:
        if not np.array_equal(old, new[: len(old)]):
            raise InputError(
                f"{path} does not begin with the state's {len(old):,} pairs. If it has only new "
                "ones, give --append."
            )
        return len(old)
    for part, whole in ((old, new[: len(old)]), (new, old[-len(new) :])):
        is_same = np.array_equal(np.sort(part, axis=0), np.sort(whole, axis=0))
        shares = np.unique(part, axis=0, return_counts=True)[1] / len(part)
        is_no_chance = np.array_equal(part, whole) and (shares @ shares) ** len(part) < _CHANCE
        if is_no_chance or (is_same and len(np.unique(part)) >= _TELLING):
            raise InputError(f"{path} has pairs that the state has had. Give only new ones.")
    return 0
