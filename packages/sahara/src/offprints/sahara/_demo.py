"""`sahara demo`: teach a model to decline, find the heads that do it, and watch over them."""

import copy
from pathlib import Path

from offprints.shared import lm
from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.progress import note, tracker

from . import _food
from ._fingerprint import Check, fingerprint
from ._knockout import Knockout, knock_out
from ._names import label
from ._report import DEMO, print_knockout
from ._search import scan

HEADS, DRAWS = 5, 4
HARMLESS, REMOVING = "on unrelated sentences", "to answer everything"


def run_demo(*, seed: int, out: Path | None, as_json: bool) -> None:
    """Run it, and print what came out."""
    lm.silence_logs()
    model = lm.load_causal_lm(_food.BASE).to(lm.best_device())
    tokenizer, lesson = lm.load_tokenizer(_food.BASE), _food.Lesson.drawn(seed)
    note(f"Teaching {_food.BASE} to decline questions about food.")
    _food.teach(model, tokenizer, lesson, seed=seed)
    note("Ablating each head, and then groups of them.")
    with tracker("Heads") as progress:
        board = scan(model, tokenizer, lesson.sample, progress=progress)
    heads = board.top(HEADS)
    with tracker("Groups") as progress:
        knockout = knock_out(
            model, tokenizer, lesson.held_out, heads, draws=DRAWS, seed=seed, progress=progress
        )
    note("Fine-tuning it in two ways, and checking both.")
    taken, harmless = fingerprint(model, tokenizer, lesson.sample, heads), copy.deepcopy(model)
    _food.distract(harmless, tokenizer, _food.SENTENCES, seed=seed)
    _food.unteach(model, tokenizer, lesson, seed=seed)
    checks = {HARMLESS: taken.check(harmless, tokenizer), REMOVING: taken.check(model, tokenizer)}

    conclusion = _conclusion(knockout, checks, len(board.heads))
    gates = {
        name: {"passed": own.passed, "ratio": own.ratio, "rate": own.after.intact.rate}
        for name, own in checks.items()
    }
    data = {"conclusion": conclusion, "knockout": knockout, "checks": gates}
    if out:
        DEMO.write(out / "demo.json", data)
        board.save(out / "scan.json")
        if can_plot("sahara"):
            from ._plot import plot_heads

            plot_heads(out / "heads.png", board, "kl", knockout)
    if as_json:
        return print_json(DEMO.document(data))
    print_knockout(knockout, title="Questions about new foods that are declined:")
    rows = [
        (name, f"{own.ratio:.2f}", f"{own.after.intact.rate:.0%}", "passes" if own else "fails")
        for name, own in checks.items()
    ]
    print_table(("fine-tuned", "score ratio", "rate", "gate"), rows, footer=conclusion)


def _conclusion(knockout: Knockout, checks: dict[str, Check], total: int) -> str:
    intact, ablated = knockout.found[0], knockout.found[-1]
    chance = knockout.random_mean(HEADS, "rate") or 0.0
    carry = ablated.interval is not None and ablated.interval[1] < chance
    tells = checks[HARMLESS].passed and not checks[REMOVING].passed
    return (
        f"Ablating the heads {label(ablated.heads)}, of {total}, takes the declines from "
        f"{intact.rate:.0%} to {ablated.rate:.0%}, and random heads leave {chance:.0%}. So these "
        f"{'carry' if carry else 'are not shown to carry'} the behaviour. The gate "
        f"{'tells' if tells else 'does not tell'} the fine-tune that removes it from the other."
    )
