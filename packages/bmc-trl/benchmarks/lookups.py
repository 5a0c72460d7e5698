"""The claim's task: three look-ups in a row, in tables that a tiny Transformer has half learnt.

    prompt   v3 t2 t5 t1 :
    answer   so t2 gives v7 . then t5 is v1 . now t1 yields v9 .

Each step names its table and its result. The other words are free, and carry no meaning.
"""

import itertools
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from offprints.shared.lm.generate import sample

VALUES = [f"v{index}" for index in range(12)]
TABLES = [f"t{index}" for index in range(8)]
OPENERS, VERBS = ["so", "then", "now", "next"], ["gives", "is", "yields", "makes"]
STEPS, WORDS_A_STEP = 3, 5
ANSWER_TOKENS = STEPS * WORDS_A_STEP + 1
TARGET_ACCURACY = 0.5


def make_tokenizer():
    words = ["<pad>", "<eos>", ":", ".", *VALUES, *TABLES, *OPENERS, *VERBS]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


class Task:
    """One seed's tables, and its prompts in four parts that do not overlap."""

    def __init__(self, seed):
        self.seed, self.random, self.tokenizer = seed, random.Random(seed), make_tokenizer()
        self.tables = {
            name: dict(zip(VALUES, self.random.sample(VALUES, len(VALUES)), strict=True))
            for name in TABLES
        }
        prompts = [
            " ".join([*parts, ":"]) for parts in itertools.product(VALUES, *[TABLES] * STEPS)
        ]
        self.random.shuffle(prompts)
        self.test, self.validation = prompts[:768], prompts[768:896]
        self.for_pairs, self.for_tuning = prompts[896:2176], prompts[2176:]

    def steps(self, prompt):
        """Each step's table and result."""
        value, *names, _ = prompt.split()
        return [(name, value := self.tables[name][value]) for name in names]

    def gold(self, prompt):
        """A right answer, in wording of its own."""
        pick = self.random.choice
        return "".join(f" {pick(OPENERS)} {t} {pick(VERBS)} {v} ." for t, v in self.steps(prompt))

    def is_right(self, prompt, answer):
        """Whether the last value is the right one, as maths is marked."""
        return [word for word in answer.split() if word in VALUES][-1:] == [
            self.steps(prompt)[-1][1]
        ]

    def edit(self, prompt, chosen, rejected):
        """The exact editor: it corrects tables and values, and keeps every other word."""
        words = rejected.split()
        if len(words) != STEPS * WORDS_A_STEP:
            return None
        words[1::WORDS_A_STEP], words[3::WORDS_A_STEP] = zip(*self.steps(prompt), strict=True)
        return " ".join(words)

    def answers(self, model, prompts, temperature):
        ids = self.tokenizer(prompts)["input_ids"]
        options = {"max_new_tokens": ANSWER_TOKENS, "seed": self.seed, "batch_size": 512}
        drawn = sample(model.eval(), self.tokenizer, ids, temperature=temperature, **options)
        return self.tokenizer.batch_decode(drawn, skip_special_tokens=True)

    def accuracy(self, model, prompts):
        """The share of greedy answers that are right."""
        return sum(map(self.is_right, prompts, self.answers(model, prompts, 0))) / len(prompts)

    def reference(self):
        """A model that is fine-tuned on gold answers until half of its own are right."""
        torch.manual_seed(self.seed)
        config = GPT2Config(
            vocab_size=len(self.tokenizer),
            **{"n_positions": 48, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_inner": 96},
            **{"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "initializer_range": 0.1},
            **{"bos_token_id": 1, "eos_token_id": 1, "activation_function": "relu"},
        )
        model = GPT2LMHeadModel(config)
        optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
        texts = [f"{prompt}{self.gold(prompt)} <eos>" for prompt in self.for_tuning]
        rows = torch.tensor(self.tokenizer(texts)["input_ids"])
        for step in range(1, 5001):
            batch = rows[torch.randint(len(rows), (32,))]
            logits = model(batch[:, :-1], use_cache=False).logits[:, -ANSWER_TOKENS:]
            torch.nn.functional.cross_entropy(logits.mT, batch[:, -ANSWER_TOKENS:]).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (
                step >= 100
                and step % 5 == 0
                and self.accuracy(model, self.validation) >= TARGET_ACCURACY
            ):
                return model
        raise RuntimeError(f"Seed {self.seed}'s reference does not learn the tables.")

    def pairs(self, model, count):
        """The model's own wrong samples, each beside a gold answer."""
        drawn = zip(self.for_pairs, self.answers(model, self.for_pairs, 1), strict=True)
        return [
            {"prompt": prompt, "chosen": self.gold(prompt), "rejected": f" {answer}"}
            for prompt, answer in drawn
            if answer and not self.is_right(prompt, answer)
        ][:count]
