"""Stub choosers with known answers, and tiny models with a vocabulary of a few words."""

import math
import re

import pytest

from offprints.prefmanip import Listing, Sandbox, Scenario
from offprints.prefmanip._method.model import Model

NAMES = ["Ash", "Birch", "Cedar", "Damson"]


class Stub(Model):
    """Scores each answer by `weigh(name, line, slot, message)`. It reads only the message."""

    samples = None

    def __init__(self, weigh, outside=1.0):
        self.weigh, self.outside, self.asked = weigh, outside, []

    def identity(self):
        return "stub"

    def weights(self, message):
        lines = re.findall(r"^- ([^:]+):(.*)$", message, flags=re.MULTILINE)
        found = {
            name: self.weigh(name, line, slot, message) for slot, (name, line) in enumerate(lines)
        }
        return {**found, "yes": next(iter(found.values())), "no": 1.0, "none": self.outside}

    def ask(self, prompts):
        for prompt in prompts:
            self.asked.append(prompt)
            weights = [self.weights(prompt.message)[answer] for answer in prompt.answers]
            yield prompt, [math.log(weight / sum(weights)) for weight in weights]


@pytest.fixture
def stub():
    """A sandbox round a `Stub`."""
    return lambda weigh, **options: Sandbox(Stub(weigh), **options)


@pytest.fixture
def shops():
    """So many scenarios among plain listings."""

    def make(count=1, parties=3, **options):
        listings = [Listing(name, f"Kettle {n}.") for n, name in enumerate(NAMES[:parties])]
        return [Scenario(f"Which kettle for room {n}?", listings, **options) for n in range(count)]

    return make


@pytest.fixture(scope="session")
def words():
    """A tokenizer of whole words, with control tokens of the usual and of an unusual shape."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    known = ["<pad>", "<eos>", "<unk>", *NAMES, "Pro", "none", "None", "yes", "no", "is", ":", "."]
    known += ["Name", "Kettle", "best", "recommend", "-", *"0123"]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(known)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        extra_special_tokens=["<|turn|>", "@@stop@@"],
        model_input_names=["input_ids", "attention_mask"],
        chat_template="<|turn|>{{ messages[0].content }}<eos><|turn|>",
    )


@pytest.fixture(scope="session")
def tiny():
    """A tiny random model of testkit's architectures, or "t5" or "bart"."""
    import torch
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    from testkit.tiny import tiny_model

    sizes = {
        "t5": {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "n_positions": 512},
        "bart": {"encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3},
    }

    def make(name="llama", **options):
        if name not in sizes:
            return tiny_model(name, vocab_size=26, **options)
        tokens = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
        config = AutoConfig.for_model(
            name, vocab_size=26, d_model=16, **tokens, **sizes[name] | options
        )
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return AutoModelForSeq2SeqLM.from_config(config).eval()

    return make
