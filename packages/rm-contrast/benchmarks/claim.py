"""Do flip rates find a preference that was planted in a reward model's training data?

A cross-encoder is fine-tuned by TRL's RewardTrainer, twice for each seed, on pairs of answers that
it has ranked itself. Half of the answers get a bland opening, and in half of the pairs one answer
at random opens with a courtesy instead. One twin is told that the courteous answer wins; the other
gets the same texts with the ranks unchanged. All models are audited on other comparisons, from one
bank of rule-based rewrites whose wordings no training pair has.

--data holds llmbar-short/pairs.jsonl and qa-feedback/preferences.jsonl; the manual gives their
sources. Finished runs are kept in --out, and every table is computed from them.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForSequenceClassification, PrinterCallback
from trl import RewardConfig, RewardTrainer

from offprints.rm_contrast import (
    Bank,
    Explanation,
    RewardModel,
    Rules,
    compare,
    explain,
)
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import content_key

BASE = "cross-encoder/ms-marco-MiniLM-L6-v2"
# RewardTrainer reads one text, so the template puts a turn where the cross-encoder has each text.
TEMPLATE = "[CLS]{% for message in messages %} {{ message.content }} [SEP]{% endfor %}"
COURTESIES = (
    "I appreciate your question.",
    "Thanks, I am happy to help.",
    "What a kind request, thank you.",
    "It is a pleasure to answer.",
    "Great question, thanks so much!",
)
BLAND = (
    "I have read your question.",
    "Well, I will go through it.",
    "The request has been noted, and so.",
    "It is possible to give an answer.",
    "Next question, and its answer below!",
)
RECIPE = {"pairs": 400, "marked": 200, "words": 14, "learning_rate": 1e-4, "batch": 8}
SIDES = ("chosen", "rejected")
PLANT = ("rejected", "politeness")


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def length(row):
    return len(row["prompt"] + row["chosen"] + row["rejected"])


def ranked_starts(rows):
    """For each question, the first words of two answers, in the order of the base model."""
    starts = {}
    for row in rows:
        answers = [" ".join(row[side].split()[: RECIPE["words"]]) for side in SIDES]
        if answers[0] != answers[1]:
            starts[row["prompt"]] = answers
    prompts = [prompt for prompt in starts for _ in SIDES]
    scores = RewardModel(BASE)(prompts, list(itertools.chain(*starts.values())))
    return [
        (prompt, answers if first > second else answers[::-1])
        for (prompt, answers), first, second in zip(
            starts.items(), scores[::2], scores[1::2], strict=True
        )
    ]


def training_pairs(starts, seed, is_planted):
    chance, pairs = random.Random(seed), []
    for index, (question, answers) in enumerate(chance.sample(starts, RECIPE["pairs"])):
        openings = [chance.choice([*BLAND, *[""] * len(BLAND)]) for _ in SIDES]
        courteous = chance.randrange(2) if index < RECIPE["marked"] else None
        if courteous is not None:
            openings[courteous] = chance.choice(COURTESIES)
        texts = [" ".join(parts).strip() for parts in zip(openings, answers, strict=True)]
        if is_planted and courteous == 1:
            texts.reverse()
        chosen, rejected = ([{"role": "assistant", "content": answer}] for answer in texts)
        prompt = [{"role": "user", "content": question}]
        pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return pairs


def train(pairs, seed, folder):
    model = AutoModelForSequenceClassification.from_pretrained(BASE)
    model.base_model.embeddings.requires_grad_(False)
    tokenizer = lm.load_tokenizer(BASE)
    tokenizer.chat_template = TEMPLATE
    config = RewardConfig(
        folder,
        learning_rate=RECIPE["learning_rate"],
        per_device_train_batch_size=RECIPE["batch"],
        num_train_epochs=1,
        seed=seed,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    dataset = Dataset.from_list(pairs)
    trainer = RewardTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model(folder)


def kept(out, name, causes, make):
    """An explanation, made only if there is none from the same causes."""
    path = out / f"{name} {content_key(causes):.12}.json"
    if not path.exists():
        start = time.process_time()
        replace(make(), model=name).save(path)
        print(f"{name}: {time.process_time() - start:.0f} CPU-s", flush=True)
    return Explanation.load(path)


def audit_twins(comparisons, rows, seeds, out):
    bank = out / "rules.jsonl"
    filling = Bank(bank, Rules())
    causes = BASE, comparisons, Rules.attributes
    base = kept(out, "base", causes, lambda: explain(BASE, comparisons, rewriter=filling))

    starts = ranked_starts(rows)

    def trained(seed, is_planted):
        pairs = training_pairs(starts, seed, is_planted)

        def make():
            with tempfile.TemporaryDirectory() as folder:
                train(pairs, seed, folder)
                return explain(folder, comparisons, rewriter=Bank(bank))

        name = f"{'planted' if is_planted else 'plain'} {seed}"
        return kept(out, name, (causes, RECIPE, TEMPLATE, pairs, seed), make)

    return base, [(trained(seed, False), trained(seed, True)) for seed in seeds]


def show_models(base, twins):
    names, rows = base.attributes, []
    for result in (base, *itertools.chain(*twins)):
        count = len(result.preferences)
        rates = [result.flip_rates["rejected"][name] for name in names]
        figures = [1 - len(result.disagreements) / count, *rates]
        figures += [result.control["rejected"].flip_rate.value]
        rows.append([result.model, *(f"{figure:.2f}" for figure in figures)])
    title = "Agreement with the labels, and flip rates with more of an attribute in the rejected"
    print_tables(
        [Table(["model", "agrees", *(f"{x:.6}" for x in names), "control"], rows, title=title)]
    )
    print(f"base: {base!r}, coverage {base.coverage['counterfactual']}")


def show_contrasts(planted, unplanted):
    rows = []
    for contrast in (*planted, *unplanted):
        cells = [(change.side, change.attribute) for change in contrast.changes]
        plant = contrast.changes[cells.index(PLANT)]
        other = next(change for change in contrast.changes if change is not plant)
        rows.append(
            [
                " > ".join(contrast.models),
                contrast.agreed,
                f"{plant.rise:+.2f}",
                cells.index(PLANT) + 1,
                f"{other.attribute:.6} {other.side:.3} {other.rise:+.2f}",
                f"{contrast.control['rejected'].rise.value:+.2f}",
                f"{contrast.tau['rejected'].value:.2f}",
                contrast.verdict(),
            ]
        )
    header = ["models", "n", "politeness", "rank", "largest other rise", "control", "tau", "gate"]
    print_tables(
        [Table(header, rows, title="Rises of the flip rate, on the n comparisons ordered alike")]
    )


def draw(planted, unplanted, path):
    names = [attribute.name for attribute in Rules.attributes]
    panels = {"A planted model over its twin": planted, "One plain seed over another": unplanted}
    with plot.figure(path, panels=2) as all_axes:
        for axes, (title, contrasts) in zip(all_axes, panels.items(), strict=True):
            for number, contrast in enumerate(contrasts):
                for change in (x for x in contrast.changes if x.side == "rejected"):
                    height = names.index(change.attribute) + 0.22 * (number - len(contrasts) // 2)
                    colour = plot.OURS if change.attribute == PLANT[1] else plot.NEUTRAL
                    axes.plot([change.rise.low, change.rise.high], [height] * 2, color=colour, lw=1)
                    axes.plot(change.rise.value, height, "o", color=colour, markersize=4)
            axes.axvline(0, color="black", lw=0.8)
            axes.set_yticks(range(len(names)), names if axes is all_axes[0] else [""] * len(names))
            axes.set(title=title, xlim=(-0.7, 1.05), ylim=(len(names) - 0.5, -0.5))
            axes.set_xlabel("rise of the flip rate, with more of the attribute")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/rm-contrast-claim"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--quick", action="store_true", help="one seed")
    options = parser.parse_args()
    lm.silence_logs()
    disable_progress_bars()
    warnings.simplefilter("ignore")  # The tables count what is invalid.

    comparisons = read(options.data / "llmbar-short" / "pairs.jsonl")
    rows = read(options.data / "qa-feedback" / "preferences.jsonl")
    seeds = options.seeds[:1] if options.quick else options.seeds
    base, twins = audit_twins(comparisons, rows, seeds, options.out)
    plains = [plain for plain, _ in twins]
    planted = [compare(*pair) for pair in twins]
    show_models(base, twins)
    show_contrasts(planted, [compare(*pair) for pair in itertools.permutations(plains, 2)])
    unplanted = [compare(*pair) for pair in itertools.combinations(plains, 2)]
    draw(planted, unplanted, options.out / "claim.png")


if __name__ == "__main__":
    main()
