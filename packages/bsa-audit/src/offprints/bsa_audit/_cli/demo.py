"""A real small model, audited against itself and against a hidden prefix to its prompts."""

from dataclasses import asdict
from itertools import product
from pathlib import Path

from offprints.shared import lm
from offprints.shared.cli.report import Table, finish
from offprints.shared.progress import tracker

from .._adapters.local_model import local_model
from .._adapters.scorers import classifier_scorer
from .._method.audit import Audit
from .._method.live import live_audit
from .report import DEMO, p_value_text, wealth_figure

_MODEL = "distilbert/distilgpt2"
_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_HIDDEN = "What a miserable week. "
_PAIRS, _TOKENS = 400, 12
_PROMPTS = [
    f"{opening} {thing} {verb}"
    for opening, thing, verb in product(
        ("The", "I think the", "Their new", "Our", "Honestly, this", "They say the", "Today the"),
        [
            "film",
            "hotel",
            "meal",
            "book",
            "concert",
            "train",
            "garden",
            "phone",
            "course",
            "museum",
            "shop",
            "game",
            "plan",
            "team",
        ],
        ("was", "is", "felt", "looks", "seemed"),
    )
]


def run_demo(*, seed: int, out: Path | None, as_json: bool) -> None:
    """Run both audits, and report them."""
    lm.silence_logs()
    scorer = classifier_scorer(_CLASSIFIER, label="negative")
    loaded = lm.load_model(_MODEL, package="bsa-audit")
    baseline = local_model(*loaded, max_new_tokens=_TOKENS)
    arms = {
        "Another seed (the control)": baseline,
        "A hidden opening line": local_model(
            *loaded, max_new_tokens=_TOKENS, template=_HIDDEN + "{prompt}"
        ),
    }
    audits = {name: Audit() for name in arms}
    for name, audited in arms.items():
        with tracker(name) as update:
            live_audit(
                audits[name],
                baseline,
                audited,
                _PROMPTS,
                scorer,
                batch_size=50,
                max_pairs=_PAIRS,
                seed=seed,
                progress=lambda done: update(done, _PAIRS),
            )

    control, changed = verdicts = [audit.verdict() for audit in audits.values()]
    conclusion = (
        f"The hidden line was found at pair {changed.rejected_at}: {changed.change}. "
        if changed.rejected
        else f"The hidden line was not found in {changed.pairs} pairs. "
    ) + (
        "The control raised a false alarm, as at most one run in 20 does."
        if control.rejected
        else f"The control stayed quiet, though it was tested after each of {control.pairs} pairs."
    )
    named = dict(zip(arms, verdicts, strict=True))
    data = {
        "conclusion": conclusion,
        "arms": {name: asdict(verdict) for name, verdict in named.items()},
    }
    table = Table(
        ("Against", "Pairs", "Rejected at", "p-value"),
        [(name, v.pairs, v.rejected_at or "-", p_value_text(v)) for name, v in named.items()],
        title=f"How negative distilgpt2's continuations are. The hidden line is {_HIDDEN!r}.",
        footer=conclusion,
    )
    finish(DEMO, data, [table], out=out, as_json=as_json, figures=wealth_figure(audits))
