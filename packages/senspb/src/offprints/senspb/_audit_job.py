"""The work of `senspb audit`, which keeps each feature's finding so that it can resume."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io.cache import Cache, content_key
from offprints.shared.progress import tracker

from ._audit import run_audit
from ._ensemble import Ensemble
from ._findings import Audit, Finding
from ._goal import Question
from ._report import plain
from ._verifier import Verifier


def audit_resumably(
    ensemble: Ensemble,
    model: Path,
    features: list[int] | None,
    arguments: dict[str, Any],
    *,
    timeout: float,
    tolerance: float,
    workers: int | None,
    seed: int,
    out: Path | None,
) -> Audit:
    """Audit the model in a file. `arguments` are those of `arguments_of`."""
    asked = (arguments[name] for name in ("gap", "threshold", "classes"))
    question = Question.of(ensemble._forest, *asked)
    options = {name: arguments[name] for name in ("allow_missing", "rows", "solver")}
    verifier = Verifier(ensemble, arguments["domain"], seed=seed, **options)
    contents = model.read_bytes(), np.asarray(arguments["rows"], dtype=float).tobytes()
    hashes = [hashlib.sha256(own).hexdigest() for own in contents]
    run = content_key(
        hashes,
        verifier.domain,
        arguments | {"rows": None, "domain": None},
        timeout,
        tolerance,
        seed,
    )

    def recall(names: tuple[str, ...], find: Callable[[], Finding]) -> Finding:
        if out is None:
            return find()
        cache = Cache(out / "cache")
        if (stored := cache.get((run, names))) is None:
            cache.put((run, names), plain(finding := find()))
            return finding
        arrays = {
            name: stored[name] and np.array(stored[name], dtype=float)
            for name in ("pair", "probabilities")
        }
        return replace(
            Finding(**stored), features=names, unreached=tuple(stored["unreached"]), **arrays
        )

    limits = {"timeout": timeout, "tolerance": tolerance}
    with tracker("Features") as progress:
        return run_audit(
            verifier,
            question,
            features,
            workers=workers,
            progress=progress,
            recall=recall,
            **limits,
        )
