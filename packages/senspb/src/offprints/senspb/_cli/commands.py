"""The work of `senspb audit`, which resumes, and of `senspb export`, which guards its file."""

import hashlib
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.claim import claim_file
from offprints.shared.io.identity import file_digest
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
    """Audit the model in a file. `arguments` are those of `read_inputs`."""
    asked = (arguments[name] for name in ("gap", "threshold", "classes", "difference"))
    question = make_question(ensemble._forest, *asked)
    options = {name: arguments[name] for name in ("allow_missing", "rows", "solver")}
    verifier = Verifier(ensemble, arguments["domain"], seed=seed, **options)
    rows = arguments["rows"] and arguments["rows"].matrix(ensemble._forest)
    contents = model.read_bytes(), np.asarray(rows, dtype=float).tobytes()
    hashes = [hashlib.sha256(content).hexdigest() for content in contents]
    run = content_key(
        hashes,
        verifier.domain,
        repr(
            (
                ensemble._forest.columns,
                ensemble._forest.missing_range,
                ensemble._forest.zeros_in_doubt,
            )
        ),
        arguments | {"rows": None, "domain": None},
        timeout,
        tolerance,
        seed,
    )
    cache = Cache(out and out / "cache")

    def memoize(names: tuple[str, ...], find: Callable[[], Finding]) -> Finding:
        if (stored := cache.get((run, names))) is None or not _is_settled(stored):
            if _is_settled(fields := stored_fields(finding := find())):
                cache.put((run, names), fields)
            return finding
        arrays = {
            name: stored[name] and np.array(stored[name], dtype=float)
            for name in ("pair", "probabilities")
        }
        records = () if arrays["pair"] is None else ensemble._records(arrays["pair"])
        tuples = {name: tuple(stored[name]) for name in ("features", "unreached", "flipped")}
        return Finding(**stored | arrays | tuples | {"records": records})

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


def _is_settled(finding: dict[str, Any]) -> bool:
    """Whether a finding may be reused."""
    return finding["verdict"] != "unknown"


@contextmanager
def replacing_question(out: Path, *, overwrite: bool) -> Generator[Path]:
    """Give a path for an OPB file, which replaces another question only with `overwrite`."""
    with claim_file(out, "--out"):
        if out.exists():
            with out.open("rb") as file:
                if b"\n* senspb/opb " not in file.read(200):
                    raise InputError(f"{out} is not senspb's, and would be replaced. Move it.")
        with atomic_write(out) as draft:
            yield draft
            if out.exists() and not overwrite and file_digest(out) != file_digest(draft):
                raise InputError(
                    f"{out} holds another question. Choose another --out, or add --overwrite."
                )
