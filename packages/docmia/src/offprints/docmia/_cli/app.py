"""The command `docmia`. Heavy imports are inside the commands, so that --help is quick."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import IgnoreSize, Json, Seed, Switch, TrustRemoteCode, up_to
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.progress import stages

from .._method.config import USUAL_SHADOWS, Score
from .options import PoolFlags, ProxyFlags, SettingsFlags

app = make_app("docmia", "Measure what a document QA model reveals about its training set.")

Auroc = Annotated[float, Parameter(validator=validators.Number(gt=0.5, lt=1))]
_POOL, _PROXY, _SETTINGS = PoolFlags(), ProxyFlags(), SettingsFlags()
_EXIT_CODES = {None: 0, "pass": 0, "fail": 1, "undecided": 3}
_saves_audit = saves(
    "audit.json",
    "roc.png",
    ignore=("max_auroc", "rank_by", "top"),
    untrusted_cache=lambda _: "how its tokenizer decodes an answer",
)


@app.command
@_saves_audit
def audit(
    model: str,
    *,
    pool: PoolFlags = _POOL,
    processor: str | None = None,
    one_tile: Switch = False,
    reference: str | None = None,
    settings: SettingsFlags = _SETTINGS,
    proxy: ProxyFlags = _PROXY,
    max_auroc: Auroc | None = None,
    rank_by: Score | None = None,
    top: Annotated[int, up_to(10**9, least=0)] = 10,
    device: str | None = None,
    dtype: Dtype = "float32",
    trust_remote_code: TrustRemoteCode = False,
    ignore_size: IgnoreSize = False,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Score each document by how much it looks like training data, beside the baselines.

    Args:
        model: Your Hugging Face model's name or folder, or a LoRA adapter's folder. With
            --black-box, the pretrained proxy.
        processor: Where its processor is, if not with the model.
        one_tile: Show SmolVLM each page as one tile. Use it only if training did.
        reference: The checkpoint from before fine-tuning, as a control and to calibrate by.
            Shadow models are trained from it: see --shadows.
        max_auroc: The gate. The exit code is 1 if an attack's AUROC is above this, and 3 if the
            data cannot tell.
        rank_by: The score that orders the exposed documents. By default odds-calibrated if there
            are shadow models, and otherwise loss-ta.
        top: How many of them are printed.
        device: Such as cpu or cuda:1, or auto to spread the model over all cards. By default the
            accelerator, if there is one.
        dtype: Only float32 can be traced: half precision rounds a loss by more than the tolerance.
        out: A folder for the result, ROC curves and the cache. The same command resumes in it.
    """
    proxy.check(reference)
    if dtype != "float32":
        raise InputError(
            f"{dtype} rounds a loss by more than a trace's tolerance. Leave --dtype out, and for "
            "a large model add --device auto."
        )
    if settings.asks_for_shadows and not reference:
        raise InputError("Shadow models are trained from --reference. Give the untuned checkpoint.")
    if rank_by == "odds-calibrated" and reference:  # So that their absence is an error at once.
        if settings.shadows == 0:
            raise InputError("--rank-by odds-calibrated needs shadow models. Leave --shadows out.")
        settings = replace(settings, shadows=settings.shadows or USUAL_SHADOWS)
    if rank_by and rank_by.endswith("calibrated") and not reference:
        raise InputError(f"--rank-by {rank_by} needs --reference. Give the untuned checkpoint.")

    from .inputs import read_pool

    documents = read_pool(
        pool, needs_labels=max_auroc is not None, needs_predictions=proxy.black_box
    )

    from .commands import run_audit
    from .report import report_audit

    black_box = proxy.build()
    result = run_audit(
        model,
        documents,
        settings,
        processor_name=processor or model,
        reference_name=reference,
        black_box=black_box,
        one_tile=one_tile,
        loading=LoadOptions(
            device=device, trust_remote_code=trust_remote_code, ignore_size=ignore_size
        ),
        out=out,
    )
    verdict = None if max_auroc is None else result.verdict(max_auroc)
    about = {"model": model, "black_box": black_box, "max_auroc": max_auroc, "verdict": verdict}
    report_audit(result, about, rank_by=rank_by, top=top, out=out, as_json=json)
    return _EXIT_CODES[verdict]


@app.command
@_saves_audit
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Overfit SmolVLM on some fictional invoices, and find out which, beside the untuned model.

    Args:
        seed: For the invoices, their split and the training.
        out: A folder for the result, ROC curves and the cache.
    """
    from offprints.shared.lm import silence_logs

    from .demo import MODEL, run_demo
    from .report import report_audit

    silence_logs()
    with stages() as on_progress:
        result = run_demo(seed, out and out / "cache", on_progress)
    about = {"model": f"{MODEL}, overfitted", "black_box": None, "verdict": None}
    report_audit(result, about, rank_by=None, top=3, out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
