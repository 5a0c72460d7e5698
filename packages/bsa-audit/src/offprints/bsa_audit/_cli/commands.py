"""The work behind the commands `test` and `live`."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError, require_extra
from offprints.shared.io.cache import Cache
from offprints.shared.io.claim import claim_file
from offprints.shared.io.records import Record
from offprints.shared.io.text import is_pipe
from offprints.shared.progress import note, tracker

from .._adapters.endpoint import endpoint_model
from .._adapters.local_model import local_model
from .._adapters.scorers import classifier_scorer, translation_scorer
from .._method.formats import read_state, write_state
from .._method.live import Model, Scorer, live_audit
from .._method.result import Pair
from .._method.sequential import SequentialTest
from .inputs import ScoreColumns, Scores, read_prompts
from .options import TEST_FILES, AuditOptions, ColumnOptions, ModelOptions, ScorerOptions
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
    shuffle: bool,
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
        before, now = stored[name][0] | (old_notes or {}), test._to_stored()[0] | notes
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


def audit_models(
    test: SequentialTest,
    path: Path,
    sides: tuple[ModelOptions, ModelOptions],
    scoring: ScorerOptions,
    *,
    max_pairs: int,
    replace: bool,
    trust_remote_code: bool,
    out: Path | None,
    seed: int,
    **options: Any,
) -> list[Pair]:
    """Load the prompts, both models and the scorer, and run `live_audit` with `options`."""
    if not sides[0].model:
        raise InputError("There is no baseline. Give --baseline.model.")
    records = read_prompts(path, ["prompt", "reference"] if scoring.metric else ["prompt"])
    prompts = [record.fields["prompt"] for record in records]
    load = _cached_loader(trust_remote_code)
    scorer = _make_scorer(scoring, records, load)
    models = [_make_model(side, records, load) for side in sides]
    reused: list[int] = []
    store = Cache(out and out / "cache")

    rng = np.random.default_rng(seed)
    draws = (prompts[rng.integers(len(prompts))] for _ in count())
    total = max_pairs if replace else min(max_pairs, len(prompts))
    with store.until_finished(sides) as unfinished, tracker("Pairs") as update:
        if out:
            models = [
                _cached_server(model, side, unfinished, reused)
                if side.endpoint
                else _cached_local(model, side, store, reused)
                for model, side in zip(models, sides, strict=True)
            ]
        pairs = live_audit(
            test,
            models[0],
            models[1],
            draws if replace else prompts,
            scorer,
            max_pairs=max_pairs,
            seed=seed,
            progress=lambda done: update(done, total),
            **options,
        )
    if any(reused):
        note(f"{sum(reused):,} answers are from {out}.")
    return pairs


def _cached_loader(trust_remote_code: bool) -> Callable[..., tuple[Any, Any]]:
    @cache  # If the baseline and the audited model have one name, it is loaded once.
    def load(name: str, *, is_classifier: bool = False) -> tuple[Any, Any]:
        require_extra("transformers", package="bsa-audit", extra="hf")
        from offprints.shared import lm

        lm.silence_logs()
        options = {"trust_remote_code": trust_remote_code}
        tokenizer, device = lm.load_tokenizer(name, **options), lm.best_device()
        dtype = "float32" if is_classifier or device.type == "cpu" else "auto"
        loader = lm.load_classifier if is_classifier else lm.load_causal_lm
        model: Any = loader(name, dtype=dtype, **options)
        return model.to(device), tokenizer

    return load


def _make_scorer(scoring: ScorerOptions, records: list[Record], load: Callable[..., Any]) -> Scorer:
    if sum(map(bool, (scoring.classifier, scoring.metric, scoring.function))) != 1:
        raise InputError("Give one of --classifier, --metric and --function, to score the answers.")
    if scoring.classifier:
        label = scoring.label[0] if len(scoring.label) == 1 else scoring.label or None
        model, tokenizer = load(scoring.classifier, is_classifier=True)
        return classifier_scorer(model, tokenizer, label=label, with_prompt=scoring.with_prompt)
    if scoring.label or scoring.with_prompt:
        raise InputError("--label and --with-prompt are for a --classifier. Leave them out.")
    if scoring.metric:
        references: dict[str, list[str]] = {}
        for record in records:
            references.setdefault(record.fields["prompt"], []).append(record.fields["reference"])
        return translation_scorer(references, metric=scoring.metric)
    return load_function(str(scoring.function), "--function")


def _make_model(side: ModelOptions, records: list[Record], load: Callable[..., Any]) -> Model:
    options = {name: value for name, value in asdict(side).items() if value is not None}
    name, url = options.pop("model"), options.pop("endpoint", None)
    if misplaced := options.keys() & ({"chat"} if url else {"key_variable"}):
        kind = "a local model" if url else "a server"
        raise InputError(f"{misplaced.pop()} is only for {kind}. Leave it out.")
    if url:
        return endpoint_model(url, name, **options)
    model: Any = local_model(*load(name), **options)
    for record in records:
        try:
            model.tokens(record.fields["prompt"])
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
    return model


def _cached_local(model: Any, side: ModelOptions, store: Cache, reused: list[int]) -> Model:
    """A local model whose answers are kept. The seed in the key differs by model and by batch."""
    from offprints.shared.lm import source_key

    identity = side, source_key(str(side.model)), str(model.model.dtype), model.model.device.type

    def answer(prompts: list[str], *, seed: int) -> list[str]:
        if (answers := store.get(key := (identity, prompts, seed))) is not None:
            reused.append(len(answers))
            return answers
        store.put(key, answers := model(prompts, seed=seed))
        return list(answers)

    return answer


def _cached_server(model: Model, side: ModelOptions, store: Cache, reused: list[int]) -> Model:
    """A server whose answers are kept, but for empty ones, as a rejected request gives."""

    def answer(prompts: list[str], *, seed: int) -> list[str]:
        reused.append(len(prompts))

        def ask(new: list[tuple[int, str]]) -> Iterator[dict[int, str]]:
            reused[-1] -= len(new)
            yield dict(enumerate(model([prompt for _, prompt in new])))

        numbered = list(enumerate(prompts))  # A prompt that is drawn twice is asked twice.
        return store.fill((side, seed), numbered, ask, keep=lambda text: bool(text.strip()))

    return answer
