"""The work behind the command `test`."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.claim import claim_file
from offprints.shared.io.text import is_pipe

from .._method.formats import read_state, write_state
from .._method.sequential import SequentialTest
from .inputs import ScoreColumns, Scores
from .options import TEST_FILES, AuditOptions, ColumnOptions
from .report import save_broken_stream

Tests = dict[str, SequentialTest]  # By behaviour.
# From a pair's index to its place, such as "scores.csv, line 3". None if this run did not read it.
PlaceOf = Callable[[int], str | None]

# With --append, a file is taken for a repeat if it has the same pairs as the state in any order,
# with this many different scores; or in the same order, where chance is less likely than this.
_MIN_DISTINCT_SCORES = 10
_MAX_COINCIDENCE = 1e-6


def test_scores(
    path: Path,
    columns: ColumnOptions,
    terms: AuditOptions,
    *,
    state: Path | None,
    append: bool,
    shuffle: bool | None,
    seed: int,
    out: Path | None,
) -> tuple[Tests, PlaceOf]:
    """Run a test for each behaviour on a file or a pipe, going on from any stored state."""
    if append and not state:
        raise InputError("--append adds to a --state. Give one.")
    if state and not append and (shuffle or is_pipe(path)):
        raise InputError("With --state, a pipe or shuffled rows must all be new. Give --append.")
    if shuffle and (terms.monitor or is_pipe(path)):
        raise InputError("A pipe, or a monitor's rows, cannot be shuffled. Leave --shuffle out.")
    if state and out and state.resolve() in (out.resolve() / name for name in TEST_FILES):
        raise InputError(f"--state {state} is a file that --out would replace. Give another name.")
    if shuffle is None:  # A file that is sorted, as by score, would raise a false alarm.
        shuffle = not (state or terms.monitor)
    layout = ScoreColumns(columns)
    tests, notes = terms.tests(layout.behaviours, seed), {"range": list(columns.range)}
    places: dict[int, str] = {}

    def save() -> None:
        if state:
            write_state(state, {name: test._to_stored() for name, test in tests.items()}, notes)

    with claim_file(state, "--state") if state else nullcontext():
        if state and state.exists():
            tests = _resumed(state, tests, notes)
        if not is_pipe(path):
            place_of = _feed_file(path, layout, tests, append=append, shuffle=shuffle, seed=seed)
            save()
            return tests, place_of

        before = _pair_count(tests)
        try:
            _feed_pipe(path, layout, tests, places)
            save()
        except BaseException:  # A pipe's rows cannot be read again.
            whole = min(len(test.history) for test in tests.values())
            if whole > before and (state or out):
                tests = {name: test._rewound(whole) for name, test in tests.items()}
                save()
                if out:
                    save_broken_stream(tests, places.get, out)
            raise
    return tests, places.get


def _feed_file(
    path: Path, layout: ScoreColumns, tests: Tests, *, append: bool, shuffle: bool, seed: int
) -> PlaceOf:
    """Give the tests all the rows of a file that they have not had."""
    scores, where = layout.read_all(path)
    known = _known_rows(path, tests, scores, append)
    first_pair = _pair_count(tests) - known  # Earlier pairs came from other files.
    order = np.arange(len(scores[0]))
    if shuffle:
        order[known:] = np.random.default_rng(seed).permutation(order[known:])
    for test, pairs in zip(tests.values(), scores, strict=True):
        new = pairs[order[known:]]
        test.update(new[:, 0], new[:, 1])
    return lambda pair: where(order[pair - first_pair]) if pair >= first_pair else None


def _feed_pipe(path: Path, layout: ScoreColumns, tests: Tests, places: dict[int, str]) -> None:
    """Give the tests a pipe's rows until one of them rejects, and note each in `places`."""
    for scores, where in layout.read_rows(path):
        places[_pair_count(tests)] = where
        for test, pairs in zip(tests.values(), scores, strict=True):
            test.update(pairs[:, 0], pairs[:, 1])
        if any(test.rejected for test in tests.values()):
            break


def _pair_count(tests: Tests) -> int:
    return next(iter(tests.values())).pairs


def _resumed(state: Path, fresh: Tests, notes: dict) -> Tests:
    """The stored tests, if they have the behaviours and settings of the `fresh` ones."""
    stored, old_notes = read_state(state)
    if list(stored) != list(fresh):
        raise InputError(
            f"{state} is an audit of {'; '.join(stored) or 'unnamed scores'}. Give those columns, "
            "or another --state."
        )
    for name, test in fresh.items():
        before = {"direction": "both"} | stored[name][0] | (old_notes or {})
        now = test._to_stored()[0] | notes
        for key in now.keys() & before.keys() - {"dimensions"}:
            if before[key] != now[key]:
                raise InputError(
                    f"{state} has the {key} {before[key]}, and this run {now[key]}. An audit's "
                    "terms cannot change on the way: give the same, or another --state."
                )
    return {name: type(test)._from_stored(stored[name], state) for name, test in fresh.items()}


def _known_rows(path: Path, tests: Tests, scores: Scores, append: bool) -> int:
    """How many of the file's first rows the tests have had. Counting one twice voids α."""
    if not _pair_count(tests):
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
        is_reordered = np.array_equal(np.sort(part, axis=0), np.sort(whole, axis=0))
        shares = np.unique(part, axis=0, return_counts=True)[1] / len(part)
        coincidence = (shares @ shares) ** len(part)
        is_repeat = np.array_equal(part, whole) and coincidence < _MAX_COINCIDENCE
        if is_repeat or (is_reordered and len(np.unique(part)) >= _MIN_DISTINCT_SCORES):
            raise InputError(f"{path} has pairs that the state has had. Give only new ones.")
    return 0
