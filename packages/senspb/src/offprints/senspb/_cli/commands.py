"""The work of `senspb audit`, which keeps each feature's finding so that it can resume."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io.cache import Cache, content_key
from offprints.shared.progress import tracker

from .._adapters.load import Ensemble
from .._method.audit import run_audit
from .._method.result import Audit, Finding
from .._method.validate import make_question
from .._method.verifier import Verifier
from .report import stored_fields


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
    """Audit the model in a file. `arguments` are those of `check_arguments`."""
    asked = (arguments[name] for name in ("gap", "threshold", "classes"))
    question = make_question(ensemble._forest, *asked)
    options = {name: arguments[name] for name in ("allow_missing", "rows", "solver")}
    verifier = Verifier(ensemble, arguments["domain"], seed=seed, **options)
    contents = model.read_bytes(), np.asarray(arguments["rows"], dtype=float).tobytes()
    hashes = [hashlib.sha256(content).hexdigest() for content in contents]
    run = content_key(
        hashes,
        verifier.domain,
        arguments | {"rows": None, "domain": None},
        timeout,
        tolerance,
        seed,
    )

    def memoize(names: tuple[str, ...], find: Callable[[], Finding]) -> Finding:
        if out is None:
            return find()
        cache = Cache(out / "cache")
        if (stored := cache.get((run, names))) is None:
            cache.put((run, names), stored_fields(finding := find()))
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
            memoize=memoize,
            **limits,
        )
