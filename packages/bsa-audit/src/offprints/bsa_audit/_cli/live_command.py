"""The work behind the command `live`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError, require_extra
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.records import Record
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.options import LoadOptions
from offprints.shared.lm.reply_log import log_file_in
from offprints.shared.progress import note, tracker

from .._adapters.endpoint import endpoint_model
from .._adapters.local_model import local_model
from .._adapters.scorers import classifier_scorer, translation_scorer
from .._method.asking import Responder
from .._method.live import Scorer, live_audit
from .._method.result import Pair
from .._method.sequential import SequentialTest
from .inputs import read_prompts
from .options import ModelOptions, ScorerOptions

Loader = Callable[[str, str], tuple[Any, Any]]  # From a name and a kind to a checkpoint and model.


def audit_models(
    test: SequentialTest,
    path: Path,
    sides: tuple[ModelOptions, ModelOptions],
    scoring: ScorerOptions,
    loading: LoadOptions,
    *,
    max_pairs: int,
    replace: bool,
    workers: int | None,
    out: Path | None,
    seed: int,
    **options: Any,
) -> tuple[list[Pair], list[dict[str, Any] | None]]:
    """Run `live_audit` with `options`. Return its pairs, and the chat templates' settings."""
    _check_options(sides, scoring, loading, workers)
    records = read_prompts(path, ["prompt", "reference"] if scoring.metric else ["prompt"])
    prompts = [record.fields["prompt"] for record in records]
    load = _cached_loader(loading)
    scorer = _make_scorer(scoring, records, load)
    models = [
        _served(side, workers, out) if side.endpoint else _local(side, records, load)
        for side in sides
    ]
    chats = [getattr(model, "chat", None) for model in models]
    reused: list[int] = []
    store = Cache(out and out / "cache")

    rng = np.random.default_rng(seed)
    draws = (prompts[rng.integers(len(prompts))] for _ in count())
    total = max_pairs if replace else min(max_pairs, len(prompts))
    with store.until_finished(sides) as unfinished, tracker("Pairs") as update:
        for index, side in enumerate(sides if out else ()):
            if side.endpoint:
                models[index] = _cached(models[index], side, unfinished, reused)
            else:
                checkpoint, _ = load(str(side.model), "causal")
                identity = side, checkpoint.key(), checkpoint.device.type
                models[index] = _cached(models[index], identity, store, reused)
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
    if reused:
        note(f"{sum(reused):,} answers are from {out}.")
    return pairs, chats


def _check_options(
    sides: tuple[ModelOptions, ModelOptions],
    scoring: ScorerOptions,
    loading: LoadOptions,
    workers: int | None,
) -> None:
    if not sides[0].model:
        raise InputError("There is no baseline. Give --baseline.model.")
    servers = sum(bool(side.endpoint) for side in sides)
    if workers and not servers:
        raise InputError("--workers is for a server. Leave it out.")
    if (loading.device or loading.dtype) and servers == 2 and not scoring.classifier:
        raise InputError("--device and --dtype are for a local model. Leave them out.")
    for side in sides:
        for name in ["chat"] if side.endpoint else ["key_variable", "extra_body"]:
            if getattr(side, name) is not None:
                kind = "a local model" if side.endpoint else "a server"
                raise InputError(f"{name} is only for {kind}. Leave it out.")


def _cached_loader(loading: LoadOptions) -> Loader:
    @cache  # If the baseline and the audited model have one name, it is loaded once.
    def load(name: str, kind: Any) -> tuple[Any, Any]:
        require_extra("transformers", package="bsa-audit", extra="hf")
        from offprints.shared import lm

        lm.silence_logs()
        checkpoint = lm.Checkpoint(name, loading, package="bsa-audit", kind=kind)
        checkpoint.check_memory()
        return checkpoint, checkpoint.load()

    return load


def _make_scorer(scoring: ScorerOptions, records: list[Record], load: Loader) -> Scorer:
    if sum(map(bool, (scoring.classifier, scoring.metric, scoring.function))) != 1:
        raise InputError("Give one of --classifier, --metric and --function, to score the answers.")
    if scoring.classifier:
        label = scoring.label[0] if len(scoring.label) == 1 else scoring.label or None
        checkpoint, model = load(scoring.classifier, "classifier")
        return classifier_scorer(
            model, checkpoint.tokenizer, label=label, with_prompt=scoring.with_prompt
        )
    if scoring.label or scoring.with_prompt:
        raise InputError("--label and --with-prompt are for a --classifier. Leave them out.")
    if scoring.metric:
        references: dict[str, list[str]] = {}
        for record in records:
            references.setdefault(record.fields["prompt"], []).append(record.fields["reference"])
        return translation_scorer(references, metric=scoring.metric)
    return load_function(str(scoring.function), "--function")


def _given(side: ModelOptions) -> dict[str, Any]:
    options = {name: value for name, value in asdict(side).items() if value is not None}
    return {name: value for name, value in options.items() if name not in ("model", "endpoint")}


def _served(side: ModelOptions, workers: int | None, out: Path | None) -> Any:
    options: dict[str, Any] = _given(side) | ({"workers": workers} if workers else {})
    return endpoint_model(str(side.endpoint), str(side.model), log_file=log_file_in(out), **options)


def _local(side: ModelOptions, records: list[Record], load: Loader) -> Any:
    checkpoint, loaded = load(str(side.model), "causal")
    model: Any = local_model(loaded, checkpoint.tokenizer, **_given(side))
    for record in records:
        try:
            model.tokens(record.fields["prompt"])
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
    return model


def _cached(model: Responder, identity: object, store: Cache, reused: list[int]) -> Responder:
    """A model whose replies are kept. The seed in the key differs by model and by call.

    A server is asked again where it gave no answer. A local model would only repeat itself.
    """
    scope = content_key(identity)

    def replies(prompts: list[str], seed: int) -> list[Reply]:
        if stored := store.get(key := (scope, prompts, seed)):
            reused.append(len(stored))
            return [Reply(*fields) for fields in stored]
        found = model.replies(prompts, seed)
        if not (model.workers and any(reply.problem for reply in found)):
            store.put(key, [(reply.text, reply.ending, reply.reasoning) for reply in found])
        return found

    return Responder(replies, model.workers)
