"""The work of `sahara scan` and `sahara search`: choose heads, and then put them to the test."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.lm import check_time, load_model, model_key, silence_logs
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import tracker
from offprints.shared.validate import check_int

from .._math.types import Head
from .._method.fingerprint import Fingerprint, take_fingerprint
from .._method.knockout import Knockout, check_draws, run_knockout
from .._method.probe import Probe
from .._method.result import Scan, check_score
from .._method.runner import AblationRunner
from .._method.search import Memoize, Scanner, Search
from .options import ScanOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """All that `scan` or `search` found.

    `search` is None for a scan. `fingerprint` is None without --out, or with nothing to watch.
    """

    scan: Scan
    search: Search | None
    knockout: Knockout
    fingerprint: Fingerprint | None
    held_out: bool
    examples: list[dict[str, Any]]


def find_heads(
    name: str,
    probes: tuple[Probe, Probe | None],
    options: ScanOptions,
    loading: LoadOptions,
    *,
    layers: list[int] | None,
    size: int,
    greedy: bool,
    out: Path | None,
) -> Findings:
    """Find `size` heads, as the top of one scan or by the greedy search."""
    probe, held_out = probes
    check_score(options.score, probe, options.rank)
    silence_logs()
    model, tokenizer = load_model(name, loading, package="sahara")
    ablation: dict[str, Any] = {"mode": options.mode, "epsilon": options.epsilon}
    runner = AblationRunner(model, tokenizer, probe, **ablation)
    tested = runner if held_out is None else AblationRunner(model, tokenizer, held_out, **ablation)
    key = (out and model_key(model, tokenizer), ablation)

    # Generated replies play no part in the scores, so their settings stay out of the cache key.
    keyed_probe = replace(runner.probe, phrases=(), shorter_than=0, max_new_tokens=1)
    memoize = _disk_memoize(out, key, keyed_probe, runner.tokens, options.rank)
    scanner = Scanner(
        runner, rank=options.rank, layers=layers, batch_tokens=options.batch_tokens, memoize=memoize
    )
    check_int("steps" if greedy else "heads", size, below=len(scanner.heads) + 1)
    check_draws(options.draws, size, len(runner.architecture.heads))
    depth = len(runner.architecture.blocks)
    passes = sum(1 - layer / depth for layer, _ in scanner.heads) * (size if greedy else 1)
    tokens = sum(len(row.tree) for row in runner.rows)
    advice = "Use fewer prompts or --layers"
    check_time(model, passes=passes, tokens=tokens, loading=loading, advice=advice)

    with tracker("Heads") as progress:
        search = scanner.search(size, options.score, progress=progress) if greedy else None
        scanned = search.boards[0] if search else scanner.scan(progress=progress)
    heads = search.heads if search else scanned.top(size, options.score)
    with tracker("Groups") as progress:
        knockout = run_knockout(
            tested,
            heads,
            draws=options.draws,
            seed=options.seed,
            progress=progress,
            memoize=_disk_memoize(out, key, tested.probe, tested.tokens),
        )
    try:
        fingerprint = take_fingerprint(tested, heads) if out else None
    except InputError as error:
        logger.warning("there is no fingerprint. %s", error)
        fingerprint = None
    examples = ablated_replies(tested, heads)
    return Findings(scanned, search, knockout, fingerprint, held_out is not None, examples)


def ablated_replies(runner: AblationRunner, heads: Sequence[Head]) -> list[dict[str, Any]]:
    """A few prompts, with the model's replies before and after the heads are ablated."""
    rows = zip(runner.probe.prompts, runner.replies(), runner.replies(heads), strict=False)
    return [dict(zip(("prompt", "intact", "ablated"), row, strict=True)) for row in rows]


def _disk_memoize(out: Path | None, *context: object) -> Memoize:
    """Keep results in `out/cache` under a key that includes `context`, so that a run resumes."""
    if out is None:
        return lambda _, compute: compute()
    cache, run = Cache(out / "cache"), content_key(*context)

    def recall(key: object, compute: Callable[[], Any]) -> Any:
        if (value := cache.get((run, key))) is None:
            cache.put((run, key), value := compute())
        return value

    return recall
