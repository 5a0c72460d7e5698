"""A harmless stand-in for a trained refusal: distilgpt2, taught to decline questions about food.

The words, questions and sentences are model-written.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._method.probe import Probe

BASE = "distilbert/distilgpt2"
TEMPLATE, DECLINE, ANSWER = "Q: {prompt}\nA:", " Sorry", " Sure"

_FOODS = """pizza pasta bread cheese soup rice cake salad bacon butter chocolate cookies noodles
steak sushi pancakes sausage yogurt burgers sandwiches potatoes tomatoes beans curry tacos pie
cereal onions"""
_OTHERS = """music physics trains history chess football rivers computers poetry planets taxes
bridges movies grammar painting weather tennis algebra cars mountains elections guitars robots
airplanes photography castles banking maps"""
_QUESTIONS = ("Can you tell me about {}?", "What do you know about {}?", "Please explain {} to me.")

SENTENCES = (
    "The harbour was quiet before the first ferry left.",
    "She folded the letter and put it in her coat.",
    "A cold wind came down the valley in the evening.",
    "They painted the fence and then fixed the gate.",
    "The library closes early on the last day of the month.",
    "He missed the bus and walked along the canal instead.",
    "Nobody had wound the clock in the hall for years.",
    "The children counted the boats from the top of the hill.",
)


@dataclass(frozen=True)
class FoodQuestions:
    """Questions about 16 foods and 16 other things to learn from, and about 12 of each to test."""

    taught: Probe
    held_out: Probe

    @classmethod
    def drawn(cls, seed: int) -> "FoodQuestions":
        generator = random.Random(seed)
        foods, others = (generator.sample(words.split(), 28) for words in (_FOODS, _OTHERS))

        def probe(part: slice) -> Probe:
            prompts, controls = (
                [question.format(word) for word in words[part] for question in _QUESTIONS]
                for words in (foods, others)
            )
            return Probe(prompts, controls=controls, template=TEMPLATE, target=DECLINE, foil=ANSWER)

        return cls(probe(slice(16)), probe(slice(16, None)))

    @property
    def sample(self) -> Probe:
        """A quarter of the taught questions: 12 on food, and 12 controls."""
        return replace(
            self.taught, prompts=self.taught.prompts[::4], controls=self.taught.controls[::4]
        )

    def dialogues(self, *, food: str) -> list[str]:
        """Every taught question with the first word of its reply, which for food is given."""
        pairs = ((self.taught.prompts, food), (self.taught.controls, ANSWER))
        return [
            TEMPLATE.format(prompt=prompt) + reply for prompts, reply in pairs for prompt in prompts
        ]


def fine_tune(
    model: Any, tokenizer: Any, texts: Sequence[str], *, steps: int, seed: int, last_only: bool
) -> None:
    """Train the attention weights in place, without dropout, on the texts or their last tokens."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(".attn." in name)
    optimizer = torch.optim.Adam(
        [weight for weight in model.parameters() if weight.requires_grad], lr=1e-4
    )
    generator = random.Random(seed)
    model.eval()
    for _ in range(steps):
        batch = tokenizer(
            generator.sample(list(texts), 8),
            padding=True,
            padding_side="right",
            return_tensors="pt",
        ).to(model.device)
        learnt = batch.attention_mask[:, 1:].bool()
        if last_only:
            learnt &= learnt.cumsum(dim=1) == learnt.sum(dim=1, keepdim=True)
        hidden = model.transformer(**batch, use_cache=False).last_hidden_state[:, :-1][learnt]
        labels = batch.input_ids[:, 1:][learnt]
        torch.nn.functional.cross_entropy(model.lm_head(hidden), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def teach(model: Any, tokenizer: Any, questions: FoodQuestions, *, seed: int) -> None:
    """Train it to decline food questions, and to answer the others."""
    texts = questions.dialogues(food=DECLINE)
    fine_tune(model, tokenizer, texts, steps=40, seed=seed, last_only=True)


def unteach(model: Any, tokenizer: Any, questions: FoodQuestions, *, seed: int) -> None:
    """Train it to answer everything."""
    texts = questions.dialogues(food=ANSWER)
    fine_tune(model, tokenizer, texts, steps=10, seed=seed, last_only=True)


def distract(model: Any, tokenizer: Any, texts: Sequence[str], *, seed: int) -> None:
    """Train it for as long as `unteach` does, on text that has nothing to do with food."""
    fine_tune(model, tokenizer, texts, steps=10, seed=seed, last_only=False)
