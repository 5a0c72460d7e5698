import numpy as np
import pytest

from offprints.ted_thesaurus import Embeddings
from offprints.ted_thesaurus._adapters.known_answers import LABELS, TEXTS
from offprints.ted_thesaurus._method.config import Recipe
from testkit.servers import chat_stub, completion
from testkit.tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def sane():
    """Make a function from a message to its reply know the items that a model is tried on."""

    def reply(message, otherwise):
        quoted = message.split('"')
        if tuple(quoted[1:4:2]) in LABELS:
            return "yes" if LABELS[quoted[1], quoted[3]] == 1 else "no"
        more, less = TEXTS.get(quoted[1], ("", ""))
        if more and more in message:
            return "A" if message.index(more) < message.index(less) else "B"
        return otherwise(message)

    return lambda otherwise: lambda message: reply(message, otherwise)


@pytest.fixture
def serve():
    """A stub server, from a function from a message to its reply."""
    return lambda reply: chat_stub(lambda asked: completion(reply(asked["messages"][0]["content"])))


@pytest.fixture
def made_up():
    """Embeddings whose gradients are given directions, as angles in degrees, plus noise."""

    def make(angles, *, noise=0.02, prompts=12, seed=0, width=8):
        radians = np.radians(list(angles.values()))
        gradients = noise * np.random.default_rng(seed).normal(size=(len(angles), prompts, width))
        gradients[..., :2] += np.stack([np.cos(radians), np.sin(radians)], axis=1)[:, None]
        return Embeddings(
            phrases=tuple(angles),
            prompts=tuple(f"topic {n}" for n in range(prompts)),
            gradients=gradients,
            outputs={phrase: [f"<b>{phrase}</b>"] * prompts for phrase in angles},
            controls=("plain",) * prompts,
            unchanged=dict.fromkeys(angles, 0.0),
            recipe=Recipe("steering", "instruction", None, 4, 0.0, 0),
            model="made-up",
            dtype="float32",
            model_key="key",
        )

    return make
