"""Does Mix-CPT forget less than plain training, for the same learning? Three controls, three seeds.

    python benchmarks/claim.py --data DIR

DIR holds `pubmedqa-labeled/pubmedqa.jsonl` (text, question, long_answer) and
`xquad-en/paragraphs.jsonl` (title, text). The same command resumes an interrupted run.
"""

import argparse
import os
import random
import time
from pathlib import Path

import datasets

from offprints.mixcpt._arms import LOSSES, MODEL, Task
from offprints.mixcpt._frontier import MIXCPT, PLAIN, UNSWAPPED
from offprints.mixcpt._measure import Passage, passages
from offprints.shared import lm
from offprints.shared.cli import note
from offprints.shared.records import read_records
from offprints.shared.results import Cache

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
    note(str(found))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/mixcpt-claim"))
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    lm.quieten()
    datasets.disable_progress_bars()
    rows = read(args.data / "pubmedqa-labeled/pubmedqa.jsonl", "text", "question", "long_answer")
    paragraphs = read(args.data / "xquad-en/paragraphs.jsonl", "title", "text")
    general = list({row["title"]: row["text"] for row in paragraphs}.values())  # One an article.
    for seed in range(3):
        task = make_task(random.Random(seed).sample(rows, ABSTRACTS), general, seed)
        for name in ARMS:
            run_arm(task, name, args.out)


if __name__ == "__main__":
    main()
