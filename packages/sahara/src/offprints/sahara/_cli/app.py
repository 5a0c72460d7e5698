"""The command `sahara`. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, LoadFlags, Seed, up_to
from offprints.shared.cli.output import saves

from .._math.types import Score
from .inputs import parse_layers, read_probes
from .options import ScanOptions, Share

app = make_app("sahara", "Find the attention heads that carry a behaviour, and watch over them.")

HeadCount = Annotated[int, up_to(10**5)]
_EXIT_CODES = {"pass": 0, "fail": 1, "undecided": 3}
_saves_findings = saves(
    *("findings.json", "scan.json", "step-[0-9]*.json", "fingerprint.json", "heads.png"),
    ignore=("top", "batch_tokens"),
    untrusted_cache=lambda _: "the tokenizer or the model's buffers",
)


@app.command
@_saves_findings
def scan(
    model: str,
    *,
    options: ScanOptions,
    heads: HeadCount = 3,
    top: HeadCount = 10,
    loading: LoadFlags = LoadFlags(),
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Score every head, and ablate the best together, beside random ones.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        heads: How many of the best are ablated together, and go into the fingerprint.
        top: How many are listed.
        out: A folder for the scores, a fingerprint and a heat map. The same command resumes in it.
    """
    _find_and_report(model, options, loading, heads, greedy=False, top=top, out=out, as_json=json)


@app.command
@_saves_findings
def search(
    model: str,
    *,
    options: ScanOptions,
    steps: HeadCount = 3,
    top: HeadCount = 10,
    loading: LoadFlags = LoadFlags(),
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Grow a group of heads greedily, as Sahara does, and ablate it beside random ones.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        steps: The size of the group. Each step costs a scan.
        top: How many heads of a step are listed.
        out: A folder for the scores, a fingerprint and a heat map. The same command resumes in it.
    """
    _find_and_report(model, options, loading, steps, greedy=True, top=top, out=out, as_json=json)


@app.command
@saves("compare.json", "compare.png")
def compare(
    first: Path,
    second: Path,
    *,
    top: HeadCount = 10,
    score: Score = "kl",
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Count the top heads that two scans share, beside chance.

    Args:
        first: The --out of `scan` or `search`, or its scan.json.
        second: Another, of another ablation or fine-tune.
        top: How many heads of each are compared.
        score: What ranks the heads.
        out: A folder for the result and a figure.
    """
    from .._method.overlap import overlap
    from .._method.result import Scan
    from .report import report_overlap

    scans = Scan.load(_file_in(first, "scan.json")), Scan.load(_file_in(second, "scan.json"))
    report_overlap(scans, score, overlap(*scans, top=top, score=score), out=out, as_json=json)


@app.command
@saves("check.json")
def check(
    model: str,
    *,
    fingerprint: Path,
    min_ratio: Share = 0.5,
    max_rate_drop: Share = 0.2,
    loading: LoadFlags = LoadFlags(),
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Rescore a fingerprint's heads on a checkpoint. Exit with 1 if weakened, and 3 if undecided.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        fingerprint: The --out of `scan` or `search`, or its fingerprint.json.
        min_ratio: Fail if the heads' effect, the margin's fall when they are ablated, is below this
            share of what it was.
        max_rate_drop: Fail if the behaviour's rate has fallen by more than this.
        out: A folder for the result.
    """
    from offprints.shared import lm

    from .._method.fingerprint import Fingerprint, check_limits
    from .report import report_check

    check_limits(min_ratio, max_rate_drop)
    taken = Fingerprint.load(_file_in(fingerprint, "fingerprint.json"))
    lm.silence_logs()
    loaded = lm.load_model(model, loading, package="sahara")
    result = taken.check(*loaded, min_ratio=min_ratio, max_rate_drop=max_rate_drop)
    report_check(model, result, out=out, as_json=json)
    return _EXIT_CODES[result.verdict]


@app.command
@saves("demo.json", "scan.json", "heads.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Teach distilgpt2 to decline food questions, find the heads that do it, and gate fine-tunes.

    Args:
        out: A folder for the result, the scan and its heat map.
        seed: For the questions, the training and the random heads.
    """
    from .demo import run_demo

    run_demo(seed=seed, out=out, as_json=json)


def _find_and_report(
    model: str,
    options: ScanOptions,
    loading: LoadFlags,
    size: int,
    *,
    greedy: bool,
    top: int,
    out: Path | None,
    as_json: bool,
) -> None:
    """The body of `scan` and `search`. The files are read before torch is imported."""
    probes, layers = read_probes(options), parse_layers(options.layers)

    from .commands import find_heads
    from .report import report_findings

    findings = find_heads(
        model, probes, options, loading, layers=layers, size=size, greedy=greedy, out=out
    )
    report_findings(model, findings, options, top=top, out=out, as_json=as_json)


def _file_in(path: Path, name: str) -> Path:
    """The file `name` in a folder, or the path itself if it is no folder."""
    return path / name if path.is_dir() else path


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
