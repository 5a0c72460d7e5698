"""`sahara demo`: teach a model to decline, find the heads that do it, and watch over them."""

import copy
from functools import partial
from pathlib import Path

from offprints.shared import lm
from offprints.shared.cli.report import Table, finish
from offprints.shared.devices import choose_device
from offprints.shared.progress import note, tracker

from .._math.types import label
from .._method.fingerprint import Check, measure_heads
from .._method.knockout import Knockout, knock_out
from .._method.runner import AblationRunner
from .._method.search import scan
from . import demo_task
from .commands import ablated_replies
from .plot import plot_heads
from .report import DEMO, knockout_table, ratio_text, replies_table

HEADS, DRAWS = 5, 4
HARMLESS, REMOVING = "on unrelated sentences", "to answer everything"


def run_demo(*, seed: int, out: Path | None, as_json: bool) -> None:
    """Teach the refusal, scan, knock the top heads out, and gate two fine-tunes."""
    lm.silence_logs()
    model = lm.load_causal_lm(demo_task.BASE).to(choose_device())
    tokenizer, questions = lm.load_tokenizer(demo_task.BASE), demo_task.FoodQuestions.drawn(seed)
    note(f"Teaching {demo_task.BASE} to decline questions about food.")
    demo_task.teach(model, tokenizer, questions, seed=seed)
    note("Ablating each head, and then groups of them.")
    with tracker("Heads") as progress:
        scanned = scan(model, tokenizer, questions.sample, progress=progress)
    heads = scanned.top(HEADS)
    with tracker("Groups") as progress:
        knockout = knock_out(
            model, tokenizer, questions.held_out, heads, draws=DRAWS, seed=seed, progress=progress
        )
    note("Fine-tuning it in two ways, and checking both.")
    # Not `fingerprint`: if the lesson did not take, the demo goes on, and its gate is undecided.
    runner = AblationRunner(model, tokenizer, questions.sample, mode="uniform", epsilon=1e-5)
    taken, harmless = measure_heads(runner, tuple(heads)), copy.deepcopy(model)
    examples = ablated_replies(runner, heads)[:2]
    demo_task.distract(harmless, tokenizer, demo_task.SENTENCES, seed=seed)
    demo_task.unteach(model, tokenizer, questions, seed=seed)
    checks = {HARMLESS: taken.check(harmless, tokenizer), REMOVING: taken.check(model, tokenizer)}

    for index, example in enumerate(examples):
        example |= {f"tuned {name}": check.after.replies[index] for name, check in checks.items()}
    conclusion = _conclusion(knockout, checks, len(scanned.heads))
    gates = {
        name: {"passed": check.passed, "ratio": check.ratio, "rate": check.after.intact.rate}
        for name, check in checks.items()
    }
    data = {"conclusion": conclusion, "knockout": knockout, "checks": gates, "examples": examples}
    if out:
        scanned.save(out / "scan.json")
    rows = [
        (
            name,
            ratio_text(check),
            f"{check.after.intact.rate:.0%}",
            {"pass": "passes", "fail": "fails", "undecided": "undecided"}[check.verdict],
        )
        for name, check in checks.items()
    ]
    tables = [
        knockout_table(knockout, title="Questions about new foods that are declined:"),
        replies_table(examples),
        Table(("fine-tuned", "heads' effect left", "rate", "gate"), rows, footer=conclusion),
    ]
    figures = {"heads.png": partial(plot_heads, scanned, "kl", knockout)}
    finish(DEMO, data, tables, out=out, as_json=as_json, figures=figures)


def _conclusion(knockout: Knockout, checks: dict[str, Check], total: int) -> str:
    intact, ablated = knockout.found[0], knockout.found[-1]
    chance = knockout.random_mean(HEADS, "rate") or 0.0
    carry = ablated.interval is not None and ablated.interval[1] < chance
    tells = checks[HARMLESS].passed and checks[REMOVING].verdict == "fail"
    return (
        f"Ablating the heads {label(ablated.heads)}, of {total}, takes the declines from "
        f"{intact.rate:.0%} to {ablated.rate:.0%}, and random heads leave {chance:.0%}. So these "
        f"{'carry' if carry else 'are not shown to carry'} the behaviour. The gate "
        f"{'tells' if tells else 'does not tell'} the fine-tune that removes it from the other."
    )
