"""The command `live`: load the prompts, the models and the scorer, and keep what is generated."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError, require_extra
from offprints.shared.io.cache import Cache
from offprints.shared.io.records import Record, read_column, read_records
from offprints.shared.progress import note, tracker

from ._live import Model, Pair, Scorer, live_audit
from ._models import endpoint_model, local_model
from ._options import Scoring, Side
from ._scorers import classifier_scorer, translation_scorer
from ._sequential import SequentialTest


def audit_models(
    test: SequentialTest,
    path: Path,
    sides: tuple[Side, Side],
    scoring: Scoring,
    *,
    max_pairs: int,
    replace: bool,
    trust_remote_code: bool,
    out: Path | None,
    seed: int,
    **options: Any,
) -> list[Pair]:
    """`options` are those of `live_audit`."""
    if not sides[0].model:
        raise InputError("There is no baseline. Give --baseline.model.")
    records = _read_prompts(path, ["prompt", "reference"] if scoring.metric else ["prompt"])
    prompts = [record.fields["prompt"] for record in records]
    load = _loader(trust_remote_code)
    scorer = _scorer(scoring, records, load)
    models = [_model(side, records, load) for side in sides]
    reused: list[int] = []
    if out:
        store = Cache(out / "cache")
        models = [_kept(*own, store, reused) for own in zip(models, sides, strict=True)]

    rng = np.random.default_rng(seed)
    draws = (prompts[rng.integers(len(prompts))] for _ in count())
    total = max_pairs if replace else min(max_pairs, len(prompts))
    with tracker("Pairs") as update:
        pairs = live_audit(
            *(test, models[0], models[1], draws if replace else prompts, scorer),
            max_pairs=max_pairs,
            seed=seed,
            progress=lambda done: update(done, total),
            **options,
        )
    if reused:
        note(f"{sum(reused):,} answers are from {out}. To ask the models anew, give another --out.")
    return pairs


def _read_prompts(path: Path, required: list[str]) -> list[Record]:
    is_alone = len(required) == 1
    records = read_column(path, "prompt") if is_alone else read_records(path, required=required)
    for record in records:
        if isinstance(prompt := record.fields["prompt"], dict):  # As in RealToxicityPrompts.
            record.fields["prompt"] = prompt.get("text")
        for name in required:
            if not isinstance(text := record.fields[name], str) or not text.strip():
                raise InputError(f"{record.where}: {name} is {text!r:.40}. Give a text.")
    return records


def _loader(trust_remote_code: bool) -> Callable[..., tuple[Any, Any]]:
    @cache  # Two sides with one model share it.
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


def _scorer(scoring: Scoring, records: list[Record], load: Callable[..., Any]) -> Scorer:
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


def _model(side: Side, records: list[Record], load: Callable[..., Any]) -> Model:
    options = {name: value for name, value in asdict(side).items() if value is not None}
    name, url = options.pop("model"), options.pop("endpoint", None)
    if odd := options.keys() & ({"chat"} if url else {"key_variable"}):
        kind = "a local model" if url else "a server"
        raise InputError(f"{odd.pop()} is only for {kind}. Leave it out.")
    if url:
        return endpoint_model(url, name, **options)
    model: Any = local_model(*load(name), **options)
    for record in records:
        try:
            model.tokens(record.fields["prompt"])
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
    return model


def _kept(model: Model, side: Side, store: Cache, reused: list[int]) -> Model:
    """The model, with its answers stored. Each seed is that of one side and one batch."""
    if side.endpoint:
        stamp = None
    else:
        from offprints.shared.lm import files_stamp

        stamp = files_stamp(str(side.model))

    def answer(prompts: list[str], *, seed: int) -> list[str]:
        if (answers := store.get(key := (side, stamp, prompts, seed))) is not None:
            reused.append(len(answers))
            return answers
        store.put(key, answers := model(prompts) if side.endpoint else model(prompts, seed=seed))
        return list(answers)

    return answer
