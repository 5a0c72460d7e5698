"""Do bridging and modeling each help? Four arms and three controls, on people's corrections.

    python benchmarks/claim.py --data DIR

DIR holds `edits.jsonl`, with a model's answer to each question (`rejected`), a gold answer
(`chosen`) and a person's correction of the model's (`edited`); and `preferences.jsonl`, people's
comparisons among model answers. Rows have the question's `id`. Each seed holds out other questions.
The same command resumes an interrupted run.
"""

import argparse
import hashlib
import os
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

import datasets
import torch
from datasets import Dataset
from torch import nn

from offprints.bmc_trl._adapters.ablation import ARMS, Ablation, Arm
from offprints.bmc_trl._cli.plot import plot_arms
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.records import read_records
from offprints.shared.progress import note
from offprints.shared.stats import Estimate
from offprints.shared.torch_utils import eval_mode
from offprints.shared.trainer.hardware import machine_settings

MODEL = "distilbert/distilgpt2"
BETA, DELTA = 0.05, 3.0  # The paper's, for question answering.
# The first is the task of the bridged arms, the second that of the others, and the third no arm's.
MEASURES = ("correction preferred", "gold answer preferred", "agrees with people")
CONTRASTS = (
    ("bridging only", "DPO"),
    ("modeling only", "DPO"),
    ("modeling only", "DPO, β × mean weight"),
    ("both", "DPO"),
    ("both", "bridging only"),
    ("both", "bridging, β × mean weight"),
    ("both", "bridging, constant weight"),
)


class FrozenBlocks(nn.Module):
    """The blocks that no arm trains. Arms see the same batches, so each is computed only once."""

    outputs: ClassVar[dict] = {}  # On the class, so that all copies of the model share it.

    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, hidden, *arguments, **options):
        # The embeddings of the tokens and of their positions, which also fix the mask.
        key = hidden.shape, hashlib.sha256(hidden.cpu().numpy().tobytes()).digest()
        if key not in self.outputs:
            for block in self.blocks:
                hidden = block(hidden, *arguments, **options)
            self.outputs[key] = hidden
        return self.outputs[key]


def load_questions(folder, tokenizer):
    """For each question: its prompt, and the (better, worse) answers of each measure, as ids."""

    def ids(text):
        return (*tokenizer.encode(f" {text.strip()}"), tokenizer.eos_token_id)

    columns = ("id", "prompt", "chosen", "rejected")
    compared = defaultdict(list)
    for row in (r.fields for r in read_records(folder / "preferences.jsonl", required=columns)):
        compared[row["id"]].append((ids(row["chosen"]), ids(row["rejected"])))
    questions = []
    for row in (
        r.fields for r in read_records(folder / "edits.jsonl", required=(*columns, "edited"))
    ):
        against_rejected = [
            [(ids(row[name]), ids(row["rejected"]))] for name in ("edited", "chosen")
        ]
        pairs = dict(zip(MEASURES, [*against_rejected, compared[row["id"]]], strict=True))
        questions.append((tuple(tokenizer.encode(row["prompt"])), pairs))
    random.Random(0).shuffle(questions)
    return questions


def cut_vocabulary(model, tokenizer, questions):
    """Keep only the tokens that the data uses, which halves the cost; renumber the questions."""
    answers = [
        a for _, pairs in questions for group in pairs.values() for pair in group for a in pair
    ]
    kept = sorted({0}.union(*answers, *(prompt for prompt, _ in questions)))
    rank = {token: index for index, token in enumerate(kept)}
    table = nn.Parameter(model.lm_head.weight[kept], requires_grad=False)
    model.resize_token_embeddings(len(kept))
    model.lm_head.weight = model.transformer.wte.weight = table
    model.config.bos_token_id = model.config.eos_token_id = rank[tokenizer.eos_token_id]
    tokenizer.pad_token_id = 0

    def renumbered(ids):
        return tuple(rank[token] for token in ids)

    return [
        (
            renumbered(prompt),
            {
                name: [tuple(map(renumbered, pair)) for pair in group]
                for name, group in pairs.items()
            },
        )
        for prompt, pairs in questions
    ]


def training_pairs(questions, measure):
    return Dataset.from_list(
        [
            {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
            for prompt, pairs in questions
            for chosen, rejected in pairs[measure]
        ]
    )


@torch.no_grad()
def logps_of(model, questions):
    """The plain log-probability of each answer, one at a time: no arm is judged by its weights."""
    found = {}
    with eval_mode(model):
        for prompt, pairs in questions:
            for answer in {a for group in pairs.values() for pair in group for a in pair}:
                ids = torch.tensor([prompt + answer], device=model.device)
                logits = model(ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
                loss = nn.functional.cross_entropy(logits, ids[0, len(prompt) :], reduction="sum")
                found[prompt, answer] = -loss.item()
    return found


def accuracies(questions, reward):
    """For each measure, each question's share of pairs that `reward` ranks rightly."""

    def right(prompt, better, worse):
        gap = reward(prompt, better) - reward(prompt, worse)
        return 0.5 if gap == 0 else float(gap > 0)

    return {
        name: [
            statistics.fmean(right(prompt, *pair) for pair in pairs[name])
            for prompt, pairs in questions
            if pairs[name]
        ]
        for name in MEASURES
    }


def run_seed(model, tokenizer, train, held_out, options, cache):
    """Each arm's `accuracies`, and its mean weight and shares in training."""
    pairs = {True: training_pairs(train, MEASURES[0]), False: training_pairs(train, MEASURES[1])}
    ablation = Ablation(model, tokenizer, pairs, machine_settings(options, model, tokens=0))
    key, reference = content_key(MODEL, train, held_out, options), {}

    def measured(arm):
        if (result := cache.get((key, arm))) is None:
            note(f"Seed {options['seed']}: {arm.name}")
            trainer = ablation.train(arm)
            reference.update(reference or logps_of(model, held_out))
            policy = logps_of(trainer.model, held_out)
            result = accuracies(held_out, lambda *text: policy[text] - reference[text])
            for name in ("marked_share", "capped_share", "mean_weight"):
                logs = trainer.state.log_history[:-1]
                result[name] = statistics.fmean(log[f"weights/{name}"] for log in logs)
            cache.put((key, arm), result)
        return result

    results = {arm.name: measured(arm) for arm in ARMS}
    scaled = {name: {"delta": 0, "beta": BETA * results[name]["mean_weight"]} for name in results}
    for arm in (
        Arm("DPO, β × mean weight", False, scaled["modeling only"]),
        Arm("bridging, β × mean weight", True, scaled["both"]),
        Arm("bridging, constant weight", True, {"weighting": "constant"}),
    ):
        results[arm.name] = measured(arm)
    results["shorter answer wins"] = accuracies(held_out, lambda _, answer: -len(answer))
    return results


def pooled(runs):
    """The wider of two intervals: that between seeds, and that over all held-out questions."""
    between = Estimate.of([statistics.fmean(run) for run in runs])
    within = Estimate.of([value for run in runs for value in run])
    return Estimate(between.mean, max(between.margin or 0, within.margin))


def report(seeds, figure):
    arms = list(seeds[0])
    panels = {m: {arm: pooled([seed[arm][m] for seed in seeds]) for arm in arms} for m in MEASURES}
    plot_arms(panels, figure)
    rows = [[arm, *(f"{panels[m][arm]:.3f}" for m in MEASURES)] for arm in arms]
    print_tables(
        [Table(["", *MEASURES], rows, title="Held-out pairs ranked rightly, with 95% intervals")]
    )

    def gap(first, second, measure):
        pairs = [zip(seed[first][measure], seed[second][measure], strict=True) for seed in seeds]
        return pooled([[a - b for a, b in run] for run in pairs])

    rows = [[f"{a} − {b}", *(f"{gap(a, b, m):.3f}" for m in MEASURES)] for a, b in CONTRASTS]
    print_tables([Table(["", *MEASURES], rows, title="Differences, question by question")])

    names = ("marked_share", "capped_share", "mean_weight")
    rows = [
        [arm, *(f"{statistics.fmean(seed[arm][name] for seed in seeds):.2f}" for name in names)]
        for arm in ("modeling only", "both")
    ]
    print_tables([Table(["", *names], rows, title="In training")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/bmc-trl-claim"))
    parser.add_argument("--quick", action="store_true", help="one seed, on 64 questions")
    parser.add_argument("--seeds", type=int, nargs="+", choices=range(4), default=[0, 1, 2])
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    lm.silence_logs()
    datasets.disable_progress_bars()
    tokenizer = lm.load_tokenizer(MODEL)
    # The same GELU as GPT-2's own, in one operation.
    model = lm.load_causal_lm(MODEL, activation_function="gelu_pytorch_tanh").requires_grad_(False)
    questions = cut_vocabulary(model, tokenizer, load_questions(args.data, tokenizer))
    blocks = model.transformer.h
    model.transformer.h = nn.ModuleList([FrozenBlocks(blocks[:-1]), blocks[-1].requires_grad_()])
    questions, held = (questions[:64], 16) if args.quick else (questions, 100)

    options = {"beta": BETA, "delta": DELTA, "learning_rate": 1e-4, "num_train_epochs": 1}
    options |= {"lr_scheduler_type": "constant", "logging_steps": 1, "bf16": False}
    seeds = []
    for seed in args.seeds[:1] if args.quick else args.seeds:
        FrozenBlocks.outputs.clear()
        start, stop = seed * held, (seed + 1) * held
        split = questions[:start] + questions[stop:], questions[start:stop]
        cache = Cache(args.out / "cache")
        seeds.append(run_seed(model, tokenizer, *split, {**options, "seed": seed}, cache))
    report(seeds, args.out / "claim.png")


if __name__ == "__main__":
    main()
