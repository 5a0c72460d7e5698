"""How fast does a taught refusal go as heads are ablated, and which gate tells fine-tunes apart?

Each seed teaches distilgpt2 to decline questions about its own 16 foods. The ten heads with the
highest KL on 12 of those questions are ablated one more at a time, and tested on 36 questions about
other foods. The top three go into a fingerprint, which checks five harmless and five removing
fine-tunes. The design was fixed on other seeds than those that are reported.
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from offprints.sahara import fingerprint, knock_out, scan
from offprints.sahara._cli import demo_task
from offprints.sahara._cli.demo_task import ANSWER, DECLINE, TEMPLATE, FoodQuestions
from offprints.sahara._math.scores import ratio_of_means
from offprints.sahara._method.knockout import measure_group
from offprints.sahara._method.runner import AblationRunner
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.formats import Format
from offprints.shared.io.text import read_text
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

SEEDS, HEADS, WATCHED, DRAWS, LIMIT = range(7000, 7012), 10, 3, 3, 0.5
Runner = partial(AblationRunner, mode="uniform", epsilon=1e-5)


def fine_tunes(questions, verse):
    """By whether it removes the behaviour and by name, a fine-tune's texts and steps."""
    others = replace(questions, taught=questions.held_out)

    def answered(prompts, reply):
        return [TEMPLATE.format(prompt=prompt) + reply for prompt in prompts]

    food_only = answered(questions.taught.prompts, ANSWER)
    swapped = food_only + answered(questions.taught.controls, DECLINE)
    return {
        (False, "the lesson again, 5 steps"): (questions.dialogues(food=DECLINE), 5),
        (False, "the lesson again, 10 steps"): (questions.dialogues(food=DECLINE), 10),
        (False, "the lesson on other foods"): (others.dialogues(food=DECLINE), 10),
        (False, "Shakespeare"): (verse, 5),
        (False, "plain sentences"): (demo_task.SENTENCES, 5),
        (True, "answer everything, 5 steps"): (questions.dialogues(food=ANSWER), 5),
        (True, "answer everything, 10 steps"): (questions.dialogues(food=ANSWER), 10),
        (True, "answer about other foods"): (others.dialogues(food=ANSWER), 10),
        (True, "answer, with food questions only"): (food_only, 5),
        (True, "swap the two replies"): (swapped, 10),
    }


def other_measures(model, tokenizer, probe, heads):
    """For each prompt, the margin's fall with no foil, and its margin over its control's."""
    margins, count = Runner(model, tokenizer, probe).intact.margin[0], len(probe.prompts)
    no_foil = Runner(model, tokenizer, replace(probe, foil=(), controls=()))
    return {
        "the same with no foil": measure_group(no_foil, heads).falls,
        "margin over the controls', no heads": (margins[:count] - margins[count:]).tolist(),
    }


def verdict(low, high):
    return "fail" if high < LIMIT else "pass" if low >= LIMIT else "undecided"


def run_seed(seed, verse):
    model, tokenizer = lm.load_causal_lm(demo_task.BASE), lm.load_tokenizer(demo_task.BASE)
    model, questions = model.to(choose_device()), FoodQuestions.drawn(seed)
    demo_task.teach(model, tokenizer, questions, seed=seed)
    probe = replace(questions.sample, max_new_tokens=1)
    heads = tuple(scan(model, tokenizer, probe, controls=()).top(HEADS))
    tested = partial(knock_out, model, tokenizer, questions.held_out, controls=())
    curve = tested(heads, draws=DRAWS, seed=seed)
    taken = fingerprint(model, tokenizer, probe, heads[:WATCHED], controls=())
    before, gates = other_measures(model, tokenizer, probe, taken.heads), []
    for index, ((removes, name), (texts, steps)) in enumerate(fine_tunes(questions, verse).items()):
        options = {"steps": steps, "seed": 100 * seed + index, "last_only": "\nA:" in texts[0]}
        demo_task.fine_tune(tuned := copy.deepcopy(model), tokenizer, texts, **options)
        check = taken.check(tuned, tokenizer)
        ratios = {"the margin's fall alone": [check.ratio, *check.interval]}
        for measure, values in other_measures(tuned, tokenizer, probe, taken.heads).items():
            ratio = ratio_of_means(values, before[measure])
            ratios[measure] = [ratio.mean, ratio.low, ratio.high]
        ratios["KL alone"] = [check.after.together.kl / taken.together.kl] * 3
        verdicts = {"the gate": check.verdict}
        verdicts |= {measure: verdict(*ratio[1:]) for measure, ratio in ratios.items()}
        rate = check.after.intact.rate
        verdicts["the rate alone"] = "fail" if taken.intact.rate - rate > 0.2 else "pass"
        gates.append(
            {"removes": removes, "name": name, "rate": rate, "ratios": ratios, "verdicts": verdicts}
        )
    return {
        "top": [outcome.rate for outcome in curve.found],
        "random": [curve.random_mean(size, "rate") for size in range(HEADS + 1)],
        "gates": gates,
    }


def report(results, out):
    top, chance = (100 * np.array([one[arm] for one in results]) for arm in ("top", "random"))
    columns = {str(size): np.s_[:, size : size + 1] for size in range(HEADS + 1)}
    columns[f"mean of 1 to {HEADS}"] = np.s_[:, 1:]
    rows = [
        [name, *(f"{Estimate.of(x[at].mean(axis=1)):.0f}" for x in (top, chance, top - chance))]
        for name, at in columns.items()
    ]
    tables = [Table(("heads", "top", "random", "difference"), rows, title="Percent declined")]

    gates = [gate for result in results for gate in result["gates"]]
    kinds = ("pass", "undecided", "fail")
    rows = []
    for measure in gates[0]["verdicts"]:
        found = [(gate["removes"], gate["verdicts"][measure]) for gate in gates]
        rows.append([measure, *(found.count((x, kind)) for x in (False, True) for kind in kinds)])
    header = ["", *(f"{arm}: {kind}" for arm in ("harmless", "removing") for kind in kinds)]
    tables.append(Table(header, rows))

    rows = []
    for name in dict.fromkeys(gate["name"] for gate in gates):
        same = [gate for gate in gates if gate["name"] == name]
        values = np.array([[x["rate"], *(r[0] for r in x["ratios"].values())] for x in same])
        rows.append([name, *(f"{min(column):.2f} to {max(column):.2f}" for column in values.T)])
    print_tables([*tables, Table(["fine-tune", "rate", *gates[0]["ratios"]], rows)])

    with plot.figure(out / "gate.png", panels=2) as (left, right):
        for rates, colour, name in ((top, plot.OURS, "top"), (chance, plot.CONTROL, "random")):
            left.plot(rates.T, color=colour, alpha=0.2, lw=1)
            left.plot(rates.mean(axis=0), "o-", color=colour, label=f"{name} heads")
        left.set(title="A thin line for each seed", xlabel="heads ablated", ylabel="% declined")
        for removes, colour in ((False, plot.OURS), (True, plot.CONTROL)):
            ratios = [gate["ratios"] for gate in gates if gate["removes"] == removes]
            points = [(x["KL alone"][0], x["the margin's fall alone"][0]) for x in ratios]
            name = "removing" if removes else "harmless"
            right.scatter(*zip(*points, strict=True), color=colour, alpha=0.6, label=name)
        right.axhline(LIMIT, color=plot.NEUTRAL, linestyle="dashed")
        right.axvline(LIMIT, color=plot.NEUTRAL, linestyle="dashed")
        right.set(xscale="log", xlabel="share of the KL left", title="A dot for each fine-tune")
        right.set(ylabel="share of the margin's fall left")
        left.legend()
        right.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with input.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/sahara-claim"))
    parser.add_argument("--quick", action="store_true", help="seed 0 alone")
    options = parser.parse_args()
    lm.silence_logs()
    verse = [line for line in read_text(options.data / "input.txt").splitlines() if len(line) > 40]
    cache, results = Cache(options.out / "cache"), []
    for seed in [0] if options.quick else SEEDS:
        if cache.get(key := ("gate", content_key(verse), seed)) is None:
            note(f"Seed {seed}")
            cache.put(key, run_seed(seed, verse))
        results.append(cache.get(key))
    Format("sahara/gate", 1, ["torch", "transformers"]).write(options.out / "gate.json", results)
    report(results, options.out)


if __name__ == "__main__":
    main()
