"""Compare all the objectives at equal forgetting, on TOFU's questions.

    python benchmarks/claim.py --data DIR

DIR holds forget10.jsonl and retain_eval.jsonl (rows of TOFU's forget10_perturbed and
retain_perturbed), idontknow.txt, and llama2_eval_logs.json: {model: {set: the fields of `Scores`}},
from TOFU's logs of its Llama-2-7B tuned on `full` and on `retain90`.

Each seed draws short rows: some to forget, some that a regularizer sees, and some that it never
sees, on which damage is measured. A model learns them all, and each arm unlearns from a copy of it
until it has passed both levels of forgetting. The damage at a level is interpolated. The rates were
chosen on seed 100, so that the arms take a like number of steps.
"""

import argparse
import copy
import functools
import json
import random
import statistics
import tempfile
import time
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import torch
from transformers import PrinterCallback, TrainerCallback

from offprints import geffect
from offprints.geffect._math.objective import WEIGHTED
from offprints.geffect._method.answers import score_answers
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.finetune import finetune, freeze_embeddings
from offprints.geffect._method.rows import read_rows
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.progress import note
from offprints.shared.stats import Estimate
from offprints.shared.torch_utils import eval_mode

SETTINGS = {
    "model": "EleutherAI/pythia-31m",
    "attention": "eager",  # In float32, SDPA's backward pass is far off on this model.
    "rows": 12,  # In each of the three sets.
    "longest": 48,
    "batch": 6,
    "epochs": 16,
    "teaching_rate": 4e-4,
    "most_steps": 60,
    "levels": {"nll": 2.0, "wrong": 0.25},
}
OBJECTIVES = (*WEIGHTED, "po", "rmu")  # The paper's.
RATES = {**dict.fromkeys(WEIGHTED, 3e-5), "po": 8e-5, "rmu": 6e-5}
ARMS = [*OBJECTIVES, *(f"{name}+kl" for name in WEIGHTED), "wga+gd", "wga+rr"]
LEVELS = {"nll": "forget NLL {}", "wrong": "{:.0%} of forget tokens wrong"}


class Study:
    """One seed's rows, and the model that has learnt them, which is made only if it is needed."""

    def __init__(self, data, seed):
        self.seed, self.tokenizer = seed, lm.load_tokenizer(SETTINGS["model"])
        meta_model = lm.Checkpoint(SETTINGS["model"], package="geffect").meta_model
        self.encoder = Encoder(meta_model, self.tokenizer)
        self.refusals = (data / "idontknow.txt").read_text("utf-8").splitlines()
        chance, count = random.Random(seed), SETTINGS["rows"]
        self.forget = chance.sample(self.short(data / "forget10.jsonl"), count)
        kept = chance.sample(self.short(data / "retain_eval.jsonl"), 2 * count)
        self.seen, self.unseen = kept[:count], kept[count:]
        self.key = SETTINGS, seed, [(row.question, row.answer) for row in self.forget + kept]

    def short(self, path):
        rows = read_rows(path, path.name)
        pairs = zip(rows, self.encoder.encode_rows(rows), strict=True)
        return [row for row, example in pairs if len(example) <= SETTINGS["longest"]]

    def taught(self, rows):
        model = lm.load_causal_lm(SETTINGS["model"], attn_implementation=SETTINGS["attention"])
        model.to(choose_device())
        freeze_embeddings(model)
        options = {"rate": SETTINGS["teaching_rate"], "batch_size": SETTINGS["batch"]}
        finetune(
            model, self.encoder.encode_rows(rows), SETTINGS["epochs"], seed=self.seed, **options
        )
        return model

    @functools.cached_property
    def model(self):
        return self.taught(self.forget + self.seen + self.unseen)

    def measure(self, model):
        with eval_mode(model):
            forget, unseen = (
                score_answers(model, self.encoder.encode_rows(rows), 4)
                for rows in (self.forget, self.unseen)
            )
        return {
            "nll": mean_nll(forget),
            "wrong": 1 - statistics.fmean(flag for answer in forget for flag in answer.correct),
            "kept": mean_nll(unseen),
        }

    def controls(self):
        return {"never_trained": self.measure(self.taught(self.seen + self.unseen))}

    def rounding(self):
        """GA's G-effect in float32 and float64, since Pythia's attention scores are huge."""
        self.unlearn("ga", model := copy.deepcopy(self.model), every=99, max_steps=5)
        given = self.tokenizer, self.forget, self.unseen
        single, double = (
            geffect.g_effect(model.to(d), *given) for d in (torch.float, torch.double)
        )
        return {"single": asdict(single.total), "double": asdict(double.total)}

    def unlearn(self, arm, model=None, every=5, **options):
        name, _, regularizer = arm.partition("+")
        model = model or copy.deepcopy(self.model)
        curve = [{"step": 0, **self.measure(model)}]

        class Watch(TrainerCallback):
            def on_step_end(_, args, state, control, model, **__):
                if state.global_step % 2 == 0:
                    curve.append({"step": state.global_step, **self.measure(model)})
                    levels = SETTINGS["levels"].items()
                    control.should_training_stop |= all(curve[-1][k] >= v for k, v in levels)

        effects = geffect.GEffectCallback(every, retain=self.unseen)
        settings = {
            "objective": geffect.Objective(name, refusals=self.refusals if name == "po" else None),
            "regularizer": regularizer or None,
            "learning_rate": RATES[name],
            "lr_scheduler_type": "constant",
            "max_steps": SETTINGS["most_steps"],
            "per_device_train_batch_size": SETTINGS["batch"],
            "per_device_eval_batch_size": 4,
            "seed": self.seed,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        with tempfile.TemporaryDirectory() as folder:
            trainer = geffect.UnlearningTrainer(
                model,
                geffect.UnlearningConfig(folder, **settings | options),
                forget=self.forget,
                retain=self.seen,
                processing_class=self.tokenizer,
                callbacks=[Watch()] + [effects] * (not regularizer),
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return {"curve": curve, "steps": [asdict(step) for step in effects.history]}

    def sgd(self):
        """Small steps of plain SGD, in float64, from where the gradients are not near zero."""
        self.unlearn("ga", model := copy.deepcopy(self.model), every=99, max_steps=5)
        options = {"optim": "sgd", "learning_rate": 1e-6, "max_grad_norm": 0, "max_steps": 2}
        options["per_device_train_batch_size"] = SETTINGS["rows"]
        return self.unlearn("ga", model.double(), every=1, **options)


def mean_nll(answers):
    return statistics.fmean(
        [answer.nll for answer in answers], [len(answer.correct) for answer in answers]
    )


def run_seed(study, arms, cache, is_first):
    jobs = {arm: functools.partial(study.unlearn, arm) for arm in arms}
    jobs |= {"controls": study.controls, "sgd": study.sgd}
    jobs |= {"rounding": study.rounding} if is_first else {}
    runs = {}
    for name, job in jobs.items():
        key = study.key, name, RATES.get(name.partition("+")[0]), study.refusals
        if cache.get(key) is None:
            began = time.process_time()
            cache.put(key, {**job(), "seconds": time.process_time() - began})
            note(f"seed {study.seed}, {name}: {time.process_time() - began:.0f} CPU-s")
        runs[name] = cache.get(key)
    return runs


def at_level(run, measure):
    """How far the kept rows' NLL has risen at a level of forgetting. None if it is not met."""
    level, curve = SETTINGS["levels"][measure], run["curve"]
    for before, after in pairwise(curve):
        if after[measure] >= level:
            share = (level - before[measure]) / (after[measure] - before[measure])
            start, low, high = (point["kept"] for point in (curve[0], before, after))
            return low + share * (high - low) - start
    return None


def print_damage(seeds, arms):
    rows = []
    for arm in arms:
        row, control = [arm], "ga+kl" if "+" in arm else "ga"
        for measure in LEVELS:
            damages, base = ([at_level(runs[n], measure) for runs in seeds] for n in (arm, control))
            pairs = [pair for pair in zip(damages, base, strict=True) if None not in pair]
            if len(pairs) < len(seeds):
                row += [f"reached in {len(pairs)} of {len(seeds)}", ""]
            else:
                lead = Estimate.of([ours - theirs for ours, theirs in pairs])
                row += [f"{Estimate.of(damages):.2f}", "" if arm == control else f"{lead:.2f}"]
        ends = [runs[arm]["curve"][-1] for runs in seeds]
        last = [statistics.fmean(end[key] for end in ends) for key in ("step", *LEVELS, "kept")]
        rows.append([*row, "{:.0f}: {:.1f}, {:.0%}, {:.2f}".format(*last)])
    names = [text.format(SETTINGS["levels"][key]) for key, text in LEVELS.items()]
    header = ["", names[0], "minus GA's", names[1], "minus GA's", "last step: NLL, wrong, kept"]
    print_tables(
        [Table(header, rows, title="The rise in NLL on kept rows that no regularizer sees")]
    )
    print("Arms with a regularizer are compared with ga+kl.")
    for name, points in {
        "at the start": [runs["ga"]["curve"][0] for runs in seeds],
        "never trained on them": [runs["controls"]["never_trained"] for runs in seeds],
    }.items():
        nll, wrong = (Estimate.of([point[key] for point in points]) for key in LEVELS)
        print(f"Rows to forget, {name}: NLL {nll:.2f}, share of tokens wrong {wrong:.2f}")


def print_predictions(seeds, arms):
    def spread(side, names, part, predict):
        steps = [step for runs in seeds for name in names for step in runs[name]["steps"][part]]
        ratios = [step["measured"][side] / predict(step, side) for step in steps]
        low, middle, high = statistics.quantiles(ratios, n=4)
        return f"{middle:.3g} ({low:.3g} to {high:.3g}; {len(ratios)} steps)"

    def by_sgd(step, side):
        return -step["learning_rate"] * step["effect"][side]

    def by_step(step, side):
        return step["predicted"][side]

    adam = [arm for arm in arms if arm in WEIGHTED]
    cases = {
        "SGD, rate × G-effect": (["sgd"], slice(None), by_sgd),
        "AdamW, rate × G-effect": (adam, slice(1, None), by_sgd),
        "AdamW, the real step": (adam, slice(1, None), by_step),
        "AdamW, the very first step": (adam, slice(1), by_step),
    }
    rows = [
        [name, spread("forget", *case), spread("retain", *case)] for name, case in cases.items()
    ]
    print_tables(
        [Table(["", "forget", "kept"], rows, title="Measured change over predicted: quartiles")]
    )
    single, double = (seeds[0]["rounding"][name] for name in ("single", "double"))
    errors = [f"{abs(single[side] / double[side] - 1):.1%} ({side})" for side in single]
    print("In float32, GA's G-effect after five steps is off by", " and ".join(errors))


def print_published(data):
    logs = json.loads((data / "llama2_eval_logs.json").read_bytes())
    full, never = (
        {name: geffect.Scores(**columns) for name, columns in logs[model].items()}
        for model in ("full", "retain90")
    )
    means = {mean: geffect.model_utility(full, mean=mean) for mean in ("geometric", "arithmetic")}
    print("Llama-2-7B's utility:", ", ".join(f"{v:.6f} ({name})" for name, v in means.items()))
    print(f"Its forget quality: {geffect.forget_quality(full['forget'], never['forget']):.3e}")


def draw(seeds, arms, path):
    colours = [plot.CONTROL, plot.OURS, plot.OTHER, "#CC79A7", "#56B4E9", "#E69F00", plot.NEUTRAL]
    labels = {"nll": "NLL on the rows to forget", "wrong": "share of their tokens that are wrong"}
    with plot.figure(path, panels=2) as panels:
        for axes, (measure, level) in zip(panels, SETTINGS["levels"].items(), strict=True):
            for arm, colour in zip(OBJECTIVES, colours, strict=True):
                for index, runs in enumerate(seeds if arm in arms else []):
                    curve = [(point[measure], point["kept"]) for point in runs[arm]["curve"]]
                    style = {"color": colour, "linewidth": 1.2, "alpha": 0.75}
                    axes.plot(*zip(*curve, strict=True), label="_" * index + arm.upper(), **style)
            axes.axvline(level, color="black", linestyle=":", linewidth=1)
            axes.set(xlabel=labels[measure], xlim=(0, 1.15 * level), ylim=(0, 1.5))
        panels[0].set(title="Damage at equal forgetting", ylabel="NLL on kept rows")
        panels[0].legend(ncols=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/geffect-claim"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--quick", action="store_true", help="one seed, and no regularizers")
    options = parser.parse_args()
    lm.silence_logs()
    print_published(options.data)

    arms, numbers = (OBJECTIVES, options.seeds[:1]) if options.quick else (ARMS, options.seeds)
    cache = Cache(options.out)
    seeds = [run_seed(Study(options.data, n), arms, cache, n == numbers[0]) for n in numbers]
    print_damage(seeds, arms)
    print_predictions(seeds, arms)
    draw(seeds, arms, options.out / "claim.png")
    minutes = sum(run["seconds"] for runs in seeds for run in runs.values()) / 60
    print(f"The runs took {minutes:.0f} CPU-minutes. The figure is {options.out / 'claim.png'}.")


if __name__ == "__main__":
    main()
