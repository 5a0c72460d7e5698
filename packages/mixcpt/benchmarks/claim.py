"""Does Mix-CPT forget less, for the same learning? Three controls, three seeds, and one whole run.

    python benchmarks/claim.py --data DIR

DIR holds these files, with these columns. The same command resumes an interrupted run.

    pubmedqa-labeled/pubmedqa.jsonl         text, question, long_answer
    xquad-en/paragraphs.jsonl               title, text
    self-instruct-human/instructions.jsonl  prompt, completion
    qa-feedback/preferences.jsonl           prompt, chosen, rejected
"""

import argparse
import os
import random
import time
from pathlib import Path

import datasets

from offprints.mixcpt import adapt
from offprints.mixcpt._adapters.scoring import Passage, Scorer, passages
from offprints.mixcpt._cli.plot import STYLES
from offprints.mixcpt._cli.report import report_run
from offprints.mixcpt._method.arms import LOSSES, MODEL, Task
from offprints.mixcpt._method.frontier import MIXCPT, PLAIN, UNSWAPPED, at_equal_learning
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.io.records import read_records
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

BASE, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
ABSTRACTS, RATE = 16, 1e-4
SLOW = "plain training, half the rate"
# The epochs take each arm to about the same domain loss.
ARMS = {
    PLAIN: {**LOSSES[PLAIN], "num_train_epochs": 3},
    SLOW: {**LOSSES[PLAIN], "num_train_epochs": 5, "learning_rate": RATE / 2},
    UNSWAPPED: {**LOSSES[UNSWAPPED], "num_train_epochs": 5},
    MIXCPT: {**LOSSES[MIXCPT], "num_train_epochs": 5},
}


def read(path, *columns):
    return [record.fields for record in read_records(path, required=columns)]


def make_task(abstracts, general, seed):
    """The seed draws the abstracts and orders the batches. Their conclusions are held out."""
    encode = lm.load_tokenizer(MODEL).encode
    questions = [(encode(row["question"]), encode(f" {row['long_answer']}")) for row in abstracts]
    documents = [row["text"] for row in abstracts]
    texts = {
        "domain": passages(documents, encode, 96),
        "conclusions": [Passage(asked + answer, len(asked)) for asked, answer in questions],
        "general": passages(general, encode, 40),
    }
    options = {
        "packing": True,
        "packing_strategy": "bfd_split",
        "max_length": 512,
        "per_device_train_batch_size": 1,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant_with_warmup",
        "warmup_steps": 4,
        "bf16": True,
        "seed": seed,
    }
    return Task(documents, texts, options)


def run_arm(task, name, out):
    cache, options = Cache(out / "cache"), ARMS[name]
    if (found := cache.get(key := (MODEL, task, options))) is None:
        note(f"Seed {task.options['seed']}: {name}")
        began, epochs = time.process_time(), options["num_train_epochs"]
        course = task.run(name, readings=epochs, teacher_cache=out / "teacher", **options)
        cache.put(key, found := {"course": course, "seconds": time.process_time() - began})
    return found


def print_frontier(runs):
    """The arms at equal learning, and Mix-CPT's lead seed by seed, as a seed fixes the data."""
    levels = [at_equal_learning(courses) for courses in runs]
    starts = [courses[PLAIN][0] for courses in runs]

    def estimate(name, text, others):
        pairs = zip(levels, others, strict=True)
        return f"{Estimate.of([level[name][text] - other[text] for level, other in pairs]):.3f}"

    ours = [level[MIXCPT] for level in levels]
    rows = [
        [
            name,
            f"{Estimate.of([level[name]['step'] for level in levels]).mean:.0f}",
            *(estimate(name, text, starts) for text in ("general", "conclusions")),
            *(estimate(name, text, ours) for text in ("general", "conclusions")),
        ]
        for name in levels[0]
    ]
    start, end = (
        Estimate.of([reading["domain"] for reading in part]).mean for part in (starts, ours)
    )
    title = (
        f"Changes in nats a token, where the domain loss has fallen from {start:.2f} to {end:.2f}"
    )
    header = ["", "steps", "general", "conclusions", "general − Mix-CPT's", "conclusions − its"]
    footer = f"± is a 95% interval over {len(runs)} seeds." if len(runs) > 1 else "One seed."
    print_tables([Table(header, rows, title=title, footer=footer)])


def plot_frontier(runs, path):
    """Each seed's path is pale, and their mean is solid."""
    styles = {**STYLES, SLOW: ("s--", plot.NEUTRAL)}
    titles = {"general": "Forgetting: Wikipedia", "conclusions": "Transfer: held-out conclusions"}
    with plot.figure(path, panels=2) as panels:
        for axes, (text, title) in zip(panels, titles.items(), strict=True):
            for name in runs[0]:
                style, colour = styles[name]
                courses = [courses[name] for courses in runs]
                learnt = [[c[0]["domain"] - point["domain"] for point in c] for c in courses]
                change = [[point[text] - c[0][text] for point in c] for c in courses]
                for path_of_seed in zip(learnt, change, strict=True):
                    axes.plot(*path_of_seed, color=colour, alpha=0.2, linewidth=0.8)
                means = (
                    [sum(v) / len(v) for v in zip(*part, strict=True)] for part in (learnt, change)
                )
                axes.plot(*means, style, color=colour, label=name, markersize=4)
            axes.set(title=title, xlabel="fall in loss on the abstracts, nats a token")
            axes.set_ylabel("change in loss, nats a token")
        panels[0].legend()


def run_stages(data, abstracts, general, out):
    """All stages on a base model, which is taught the template of its chat model."""
    generator = random.Random(0)
    abstracts = generator.sample(abstracts, ABSTRACTS)
    tasks = read(data / "self-instruct-human/instructions.jsonl", "prompt", "completion")
    instructions = generator.sample(tasks, 48)
    pairs = read(data / "qa-feedback/preferences.jsonl", "prompt", "chosen", "rejected")
    pairs = generator.sample(list({row["prompt"]: row for row in pairs}.values()), 16)
    began = time.process_time()
    manifest = adapt(
        BASE,
        abstracts,
        instructions[:32],
        pairs,
        out=out,
        weights={"domain": 2},
        keep_instructions=16,
        keep_preferences=8,
        chat_template=CHAT,
        eval_domain=[{"text": f"{row['question']} {row['long_answer']}"} for row in abstracts],
        eval_general=[{"text": text[:250]} for text in general],
        eval_tokens=1536,
        every_stage={"max_length": 512, "per_device_train_batch_size": 2, "bf16": True},
        cpt={"learning_rate": RATE, "per_device_train_batch_size": 1, "warmup_steps": 4},
        sft={"learning_rate": RATE, "num_train_epochs": 2},
    )
    note(f"The stages took {time.process_time() - began:.0f} CPU-seconds in this call.")
    report_run(manifest, out, as_json=False)
    print_format(manifest, instructions[32:], out)


def print_format(manifest, rows, out):
    """Was the format learnt? The loss of held-out responses, and of the token that ends them."""
    tokenizer, texts = lm.load_tokenizer(manifest.model), {"response": [], "end of turn": []}
    for row in rows:
        turn = [{"role": "user", "content": row["prompt"]}]
        asked = lm.ChatTemplate(tokenizer).encode(turn)
        ids = asked + tokenizer.encode(row["completion"])
        texts["response"].append(Passage(ids, len(asked)))
        texts["end of turn"].append(Passage([*ids, tokenizer.eos_token_id], len(ids)))
    models = {"nothing": BASE, **{stage: str(out / stage) for stage in manifest.stages}}
    table = [
        [stage, *(f"{loss:.2f}" for loss in Scorer(lm.load_causal_lm(name)).means(texts).values())]
        for stage, name in models.items()
    ]
    print_tables([Table(["after", *texts], table, title=f"Loss on {len(rows)} held-out chats")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/mixcpt-claim"))
    parser.add_argument("--only", choices=["frontier", "stages"])
    parser.add_argument("--quick", action="store_true", help="one seed's frontier, on 4 abstracts")
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    lm.silence_logs()
    datasets.disable_progress_bars()
    rows = read(args.data / "pubmedqa-labeled/pubmedqa.jsonl", "text", "question", "long_answer")
    paragraphs = read(args.data / "xquad-en/paragraphs.jsonl", "title", "text")
    general = list({row["title"]: row["text"] for row in paragraphs}.values())  # One an article.
    if args.only != "stages":
        seeds, count, step = (1, 4, 4) if args.quick else (3, ABSTRACTS, 1)
        runs, seconds = [], 0
        for seed in range(seeds):
            task = make_task(random.Random(seed).sample(rows, count), general[::step], seed)
            arms = {name: run_arm(task, name, args.out) for name in ARMS}
            runs.append({name: arm["course"] for name, arm in arms.items()})
            seconds += sum(arm["seconds"] for arm in arms.values())
        note(f"The frontier took {seconds / 60:.0f} CPU-minutes.")
        print_frontier(runs)
        plot_frontier(runs, args.out / "claim.png")
    if args.only != "frontier" and not args.quick:
        run_stages(args.data, rows, general, args.out / "stages")


if __name__ == "__main__":
    main()
