"""The work of `sahara scan` and `sahara search`: choose heads, and then put them to the test."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offprints.shared.cli.options import LoadFlags
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.lm.command_model import check_time, load_model, model_key
from offprints.shared.progress import tracker

from ._board import Scan, check_score
from ._fingerprint import Fingerprint, take_fingerprint
from ._knockout import Knockout, check_draws, run_knockout
from ._names import check_count
from ._options import Study
from ._probe import Probe
from ._search import Memory, Scanner, Search
from ._subject import Subject

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """All that a command found. `search` is None for a scan, and so is an empty fingerprint."""

    board: Scan
    search: Search | None
    knockout: Knockout
    fingerprint: Fingerprint | None
    held_out: bool


def investigate(
    name: str,
    probes: tuple[Probe, Probe | None],
    study: Study,
    loading: LoadFlags,
    *,
    layers: list[int] | None,
    size: int,
    greedy: bool,
    out: Path | None,
) -> Findings:
    """Find `size` heads, as the top of one scan or by the greedy search."""
    probe, held_out = probes
    check_score(study.score, probe, study.rank)
    model, tokenizer = load_model(name, loading, package="sahara")
    ablation: dict[str, Any] = {"mode": study.mode, "epsilon": study.epsilon}
    subject = Subject(model, tokenizer, probe, **ablation)
    tested = subject if held_out is None else Subject(model, tokenizer, held_out, **ablation)
    key = (out and model_key(model), ablation)

    # What is judged after the scan does not decide it, and can change without a new one.
    scanned = replace(subject.probe, phrases=(), shorter_than=0, max_new_tokens=1)
    memory = _memory(out, key, scanned, subject.tokens, study.rank)
    scanner = Scanner(
        subject, rank=study.rank, layers=layers, batch_tokens=study.batch_tokens, memory=memory
    )
    check_count(
        "steps" if greedy else "heads", size, most=len(scanner.heads), of="heads that are scanned"
    )
    check_draws(study.draws, size, len(subject.anatomy.heads))
    depth = len(subject.anatomy.blocks)
    passes = sum(1 - layer / depth for layer, _ in scanner.heads) * (size if greedy else 1)
    tokens = sum(len(tree.tokens) for tree in subject.trees)
    advice = "Use fewer prompts or --layers"
    check_time(model, passes=passes, tokens=tokens, loading=loading, advice=advice)

    with tracker("Heads") as progress:
        search = scanner.search(size, study.score, progress=progress) if greedy else None
        board = search.boards[0] if search else scanner.scan(progress=progress)
    heads = search.heads if search else board.top(size, study.score)
    with tracker("Groups") as progress:
        knockout = run_knockout(
            tested,
            heads,
            draws=study.draws,
            seed=study.seed,
            progress=progress,
            memory=_memory(out, key, tested.probe, tested.tokens),
        )
    try:
        fingerprint = take_fingerprint(tested, heads) if out else None
    except InputError as error:
        logger.warning("there is no fingerprint. %s", error)
        fingerprint = None
    return Findings(board, search, knockout, fingerprint, held_out is not None)


def _memory(out: Path | None, *context: object) -> Memory:
    if out is None:
        return lambda _, compute: compute()
    cache, run = Cache(out / "cache"), content_key(*context)

    def recall(key: object, compute: Callable[[], Any]) -> Any:
        if (value := cache.get((run, key))) is None:
            cache.put((run, key), value := compute())
        return value

    return recall
