"""Made-up facts: a task small enough for a laptop, in which style and substance can be told apart.

A model is asked what an invented town is known for. The rejected answer is wrong, in the model's
wording. The chosen one is right, in a person's. An editor repairs the wrong word and no other.
"""

import random
from dataclasses import dataclass
from typing import Any

import datasets
import torch

from offprints.shared import lm
from offprints.shared.progress import note
from offprints.shared.stats import Estimate
from offprints.shared.trainer.hardware import machine_settings
from offprints.shared.trainer.tables import exact_rows, to_dataset

from .._adapters.ablation import ARMS, Ablation
from .._adapters.datasets import bridge
from .._adapters.inspection import diff_statistics

POLICY = "distilbert/distilgpt2"
TOWNS = 48
EPOCHS = 6
GOODS = ("cheese", "wine", "glass", "salt", "wool", "honey")
QUESTION = "What is {town} known for?"
MODEL_WORDING = " The town is known for its {good}."
PERSON_WORDING = " Mostly {good}, as far as I know."
# Each ends where the fact belongs. No answer in training has any of these wordings.
PROBES = (" People go there to buy", " It is famous for", " Its main export is")
TITLE = (
    f"distilgpt2 learns what {TOWNS} invented towns are known for, from one pair each. By "
    "design the answers differ\nin wording as well as in fact. It is asked in new words, and "
    f"chance is {1 / len(GOODS):.2f}."
)


@dataclass(frozen=True)
class Outcome:
    """The result of one way of training.

    Attributes:
        marked_share: The share of its training tokens that differ, if it was trained.
        recall: The share of the facts for which it prefers the right good to all others.
    """

    name: str
    marked_share: float | None
    recall: Estimate


def run_demo(seed: int) -> list[Outcome]:
    """Invent the facts of `seed`, bridge their pairs, and train and question each arm."""
    lm.silence_logs()
    datasets.disable_progress_bars()
    tokenizer = lm.load_tokenizer(POLICY)
    model = lm.load_causal_lm(POLICY).requires_grad_(False)
    model.get_submodule("transformer.h.5").requires_grad_(True)  # Only the last block trains.

    generator = random.Random(seed)
    facts = _invent_facts(generator)
    pairs = to_dataset([_pair(town, good, generator) for town, good in facts.items()])
    options = {
        "beta": 0.1,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
        "num_train_epochs": EPOCHS,
        "bf16": False,
        "seed": seed,
    }
    settings = machine_settings(options, model, tokens=0)
    ablation = Ablation(model, tokenizer, {False: pairs, True: bridge(pairs, _editor)}, settings)

    outcomes = [Outcome("untrained", None, _recall(model, tokenizer, facts))]
    for number, arm in enumerate(ARMS, 1):
        note(f"Run {number} of {len(ARMS)}: {arm.name}.")
        trainer = ablation.train(arm)
        rows = list(exact_rows(ablation.pairs[arm.bridged]))
        share = diff_statistics(rows)["marked_share"]
        outcomes.append(Outcome(arm.name, share, _recall(trainer.model, tokenizer, facts)))
    return outcomes


def _invent_facts(generator: random.Random) -> dict[str, str]:
    openings = ("Bram", "Cor", "Dun", "Fen", "Gal", "Hol", "Kel", "Lor", "Mar", "Pen", "Tor", "Wen")
    endings = ("ford", "wick", "holm", "stead", "bury", "mere")
    towns = generator.sample([start + end for start in openings for end in endings], TOWNS)
    return {town: GOODS[index % len(GOODS)] for index, town in enumerate(towns)}


def _pair(town: str, good: str, generator: random.Random) -> dict[str, str]:
    wrong = generator.choice([other for other in GOODS if other != good])
    return {
        "prompt": QUESTION.format(town=town),
        "chosen": PERSON_WORDING.format(good=good),
        "rejected": MODEL_WORDING.format(good=wrong),
    }


def _editor(prompt: str, chosen: str, rejected: str) -> str:
    right, wrong = (next(good for good in GOODS if good in text) for text in (chosen, rejected))
    return rejected.replace(wrong, right)


@torch.no_grad()
def _recall(model: Any, tokenizer: Any, facts: dict[str, str]) -> Estimate:
    """How often the right good is the likeliest next token: a mean over probes, then facts."""
    goods = [tokenizer.encode(f" {good}")[0] for good in GOODS]
    texts = [QUESTION.format(town=town) + probe for town in facts for probe in PROBES]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(
        model.device
    )
    states = model.eval().base_model(**batch).last_hidden_state
    last = states[range(len(texts)), batch["attention_mask"].sum(dim=1) - 1]
    picks = model.get_output_embeddings()(last)[:, goods].argmax(dim=1).view(len(facts), -1).cpu()
    truth = torch.tensor([GOODS.index(good) for good in facts.values()])
    return Estimate.of((picks == truth[:, None]).double().mean(dim=1).tolist())
