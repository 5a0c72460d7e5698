"""At equal recall of new facts, which way of training moves a model least on other text?

    python benchmarks/claim.py --data DIR

DIR holds xquad-en/paragraphs.jsonl (title, text) and self-instruct-human/instructions.jsonl
(prompt, completion). Each seed invents 24 facts. Each arm trains on them until it answers half of
48 questions that it has never seen, where guessing answers a sixth. The same command resumes.
"""

import argparse
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import datasets
import torch
from biographies import invent
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer, mix
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.io.records import read_records
from offprints.shared.lm.scoring import AnswerBatch, head_at
from offprints.shared.progress import note
from offprints.shared.stats import Estimate
from offprints.shared.torch_utils import eval_mode

SETTINGS = {
    "model": "EleutherAI/pythia-14m",
    "recall": 0.5,
    "rate": 3e-4,
    "batch": 16,  # Documents in a step. The mixture adds general rows to them.
    "every": 6,
    "most_steps": 240,
    "general_tokens": 20,
}
PLAIN, REPLAY, BY_SOURCE = "plain training", "plain replay", "loss by source"
# Name -> (whether general rows are mixed in, the options).
ARMS = {
    PLAIN: (False, {"alpha": 1}),
    "plain, a third of the rate": (False, {"alpha": 1, "learning_rate": 1e-4}),
    "LoRA": (False, {"alpha": 1, "lora": 16, "learning_rate": 2e-3}),
    "swap": (False, {"swap": True}),
    "no swap": (False, {"alpha": 0.5}),
    REPLAY: (True, {"alpha": 1}),
    "swap, mixed": (True, {"swap": True}),
    "swap, mixed, forward KL": (True, {"swap": True, "kl_direction": "forward"}),
    "no swap, mixed": (True, {"alpha": 0.5}),
    "no swap, mixed, forward KL": (True, {"alpha": 0.5, "kl_direction": "forward"}),
    "loss by source, reverse KL": (True, {"kl_direction": "reverse"}),
    BY_SOURCE: (True, {"kl_direction": "forward"}),
}


def read(path, *columns):
    return [record.fields for record in read_records(path, required=columns)]


def load_model():
    # In float32, SDPA's backward pass is far off on Pythia.
    model = lm.load_causal_lm(SETTINGS["model"], attn_implementation="eager")
    for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
        embeddings.requires_grad_(False)
    return model


@torch.no_grad()
def log_probabilities(model, batch):
    with eval_mode(model), head_at(model.get_output_embeddings(), batch.positions) as selection:
        output = model(**{k: v.to(model.device) for k, v in batch.inputs.items()}, use_cache=False)
    return selection.logits(output).log_softmax(dim=-1).cpu()


class Study:
    """One seed's facts and general rows, and the measurements."""

    def __init__(self, data, seed):
        self.seed, self.tokenizer = seed, lm.load_tokenizer(SETTINGS["model"])
        encode, cpu = self.tokenizer.encode, torch.device("cpu")
        documents, questions = invent(seed)
        self.documents = [{"text": text} for text in documents]
        prompts = [encode(text) for text, *_ in questions]
        self.questions = AnswerBatch.of(prompts, [[0]] * len(prompts), cpu)
        candidates = [[encode(f" {value}")[0] for value in values] for _, values, _ in questions]
        self.candidates = torch.tensor(candidates)
        self.truths = torch.tensor([truth for *_, truth in questions])

        paragraphs = read(data / "xquad-en/paragraphs.jsonl", "title", "text")
        openings = [
            encode(text)[:21] for text in {p["title"]: p["text"] for p in paragraphs}.values()
        ]
        self.wikipedia = AnswerBatch.of([o[:1] for o in openings], [o[1:] for o in openings], cpu)
        self.start = log_probabilities(load_model(), self.wikipedia)

        # The instructions are cut into pieces about as long as the documents, to save padding.
        tasks = read(data / "self-instruct-human/instructions.jsonl", "prompt", "completion")
        texts = mix(self.documents, tasks).dataset.filter(lambda row: row["source"] != "domain")
        size = SETTINGS["general_tokens"]
        self.general = [
            ids[start : start + size]
            for ids in map(encode, texts["text"])
            for start in range(0, len(ids) - size + 1, size)
        ]

    def recall(self, model):
        scores = log_probabilities(model, self.questions).gather(1, self.candidates)
        return (scores.argmax(dim=1) == self.truths).float().mean().item()

    def drift(self, model):
        """KL(start ‖ now) over the whole vocabulary, and the rise in the next-token loss."""
        fall = log_probabilities(model, self.wikipedia).neg_().add_(self.start)
        loss = fall.gather(1, self.wikipedia.targets[:, None]).mean().item()
        return {"kl": fall.mul_(self.start.exp()).sum(dim=1).mean().item(), "loss": loss}

    def batches(self, is_mixed):
        """Every arm sees the same documents at each step, and the mixed ones as much other text."""
        order, other = random.Random(self.seed), random.Random(-self.seed - 1)
        end, size, rows = self.tokenizer.eos_token_id, SETTINGS["batch"], []
        documents = [[*self.tokenizer.encode(row["text"]), end] for row in self.documents]
        while len(rows) < SETTINGS["most_steps"] * size * 2:
            shuffled = order.sample(documents, len(documents))
            for start in range(0, len(shuffled), size):
                rows += [{"input_ids": ids, "source": "domain"} for ids in shuffled[start:][:size]]
                general = other.sample(self.general, size // 2 * is_mixed)
                rows += [{"input_ids": ids, "source": "general"} for ids in general]
        return datasets.Dataset.from_list(rows), size + size // 2 * is_mixed

    def train(self, is_mixed, options):
        """The recall every few steps, and the drift at the two readings around the goal."""
        options, curve, earlier = {"learning_rate": SETTINGS["rate"], **options}, [], {}
        rank = options.pop("lora", None)

        class StopAtGoal(TrainerCallback):
            def on_step_end(_, args, state, control, model, **__):
                if state.global_step % SETTINGS["every"]:
                    return
                curve.append({"step": state.global_step, "recall": self.recall(model)})
                if curve[-1]["recall"] >= SETTINGS["recall"]:
                    control.should_training_stop = True
                elif state.global_step < state.max_steps:
                    trained = (pair for pair in model.named_parameters() if pair[1].requires_grad)
                    earlier.update({name: weight.detach().clone() for name, weight in trained})

        rows, batch_size = self.batches(is_mixed)
        with tempfile.TemporaryDirectory() as folder:
            args = MixCPTConfig(
                folder,
                max_steps=SETTINGS["most_steps"],
                per_device_train_batch_size=batch_size,
                train_sampling_strategy="sequential",
                lr_scheduler_type="constant_with_warmup",
                warmup_steps=6,
                seed=self.seed,
                bf16=False,
                activation_checkpointing=False,
                disable_dropout=True,
                save_strategy="no",
                disable_tqdm=True,
                dataloader_pin_memory=False,
                **options,
            )
            trainer = MixCPTTrainer(
                load_model(),
                args,
                train_dataset=rows,
                processing_class=self.tokenizer,
                peft_config=rank
                and LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"),
                callbacks=[StopAtGoal()],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        curve[-1] |= self.drift(trainer.model)
        trainer.model.load_state_dict(earlier, strict=False)
        curve[-2] |= self.drift(trainer.model)
        return curve


def at_goal(curve):
    """The reading, interpolated, where recall first meets the goal. None if it never does."""
    for before, after in pairwise(curve):
        if after["recall"] >= SETTINGS["recall"]:
            share = (SETTINGS["recall"] - before["recall"]) / (after["recall"] - before["recall"])
            return {name: (1 - share) * before[name] + share * after[name] for name in after}
    return None


def print_results(points):
    def ratio(name, control):
        pairs = zip(points[name], points[control], strict=True)
        found = Estimate.of(
            [100 * ours["kl"] / theirs["kl"] for ours, theirs in pairs if ours and theirs]
        )
        return "" if name == control else f"{found:.0f}"

    rows = []
    for name, readings in points.items():
        if not (reached := list(filter(None, readings))):
            rows.append([name, 0])
            continue
        steps, kl, loss = (Estimate.of([r[key] for r in reached]) for key in ("step", "kl", "loss"))
        ratios = (ratio(name, control) for control in (PLAIN, REPLAY, BY_SOURCE))
        rows.append([name, len(reached), f"{steps.mean:.0f}", f"{kl:.2f}", *ratios, f"{loss:.2f}"])
    shares = ["% of\nplain", "% of\nreplay", "% of loss\nby source"]
    header = ["", "seeds", "steps", "drift", *shares, "rise in loss"]
    title = f"On Wikipedia, in nats a token, at a recall of {SETTINGS['recall']:.0%}"
    print_tables([Table(header, rows, title, "± is a 95% interval over the seeds that got there.")])


def draw(points, path):
    with plot.figure(path) as (axes,):
        for name, readings in points.items():
            drifts = [reading["kl"] for reading in readings if reading]
            colour = plot.OURS if name == BY_SOURCE else plot.CONTROL
            axes.plot(drifts, [name] * len(drifts), "o", color=colour, alpha=0.6)
        axes.set(title="Drift at equal recall, for each seed", xlim=0)
        axes.set_xlabel("KL from the starting model on Wikipedia, nats a token")
        axes.invert_yaxis()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/mixcpt-claim"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(7000, 7005))
    parser.add_argument("--quick", action="store_true", help="one seed")
    parser.add_argument("--model", default=SETTINGS["model"])
    parser.add_argument(
        "--arms", nargs="+", choices=ARMS, default=ARMS, help="besides the controls"
    )
    args = parser.parse_args()
    SETTINGS["model"] = args.model
    arms = {name: ARMS[name] for name in ARMS if name in (*args.arms, PLAIN, REPLAY, BY_SOURCE)}

    lm.silence_logs()
    datasets.disable_progress_bars()
    cache, points, seconds = Cache(args.out / "cache"), {name: [] for name in arms}, 0
    for seed in args.seeds[:1] if args.quick else args.seeds:
        study = Study(args.data, seed)
        for name, arm in arms.items():
            if (found := cache.get(key := (SETTINGS, seed, arm))) is None:
                began = time.process_time()
                found = {"curve": study.train(*arm), "seconds": time.process_time() - began}
                cache.put(key, found)
                note(f"Seed {seed}, {name}: {found['curve'][-1]}")
            points[name].append(at_goal(found["curve"]))
            seconds += found["seconds"]
    print_results(points)
    draw(points, args.out / "claim.png")
    print(f"The runs took {seconds / 60:.0f} CPU-minutes. The figure is {args.out / 'claim.png'}.")


if __name__ == "__main__":
    main()
