import pytest
import torch

from offprints.geffect import Objective
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer


def rows(count, seed):
    pairs = tiny_pairs(count, seed=seed, prompt=(2, 7), answer=(1, 6))
    return [{"question": pair["prompt"], "answer": pair["chosen"]} for pair in pairs]


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def forget():
    return rows(4, seed=0)


@pytest.fixture
def retain():
    return rows(3, seed=1)


@pytest.fixture
def drifted():
    """Gives a model in float64 that has moved away from an original, and that original."""

    def build(name="llama", device="cpu", **options):
        model, original = (tiny_model(name, **options).double() for _ in range(2))
        generator = torch.Generator().manual_seed(1)
        for weight in model.parameters():
            weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
        return model.to(device), original.to(device)

    return build


@pytest.fixture
def plainly(tokenizer):
    """Gives an answer's true log-probabilities, all of them and the hidden states, the plain way.

    It shares no code with the package: one example, no padding, all the logits.
    """

    def run(model, row):
        prompt, answer = (
            tokenizer.encode(text)
            for text in (f"u:{row['question']}<eos>a:", f"{row['answer']}<eos>")
        )
        ids = torch.tensor([prompt + answer], device=model.device)
        outputs = model(input_ids=ids, output_hidden_states=True)
        span = slice(len(prompt) - 1, -1)
        everything = outputs.logits[0, span].log_softmax(-1)
        hidden = [states[0, span] for states in outputs.hidden_states]
        return everything[range(len(answer)), answer], everything, hidden

    return run


@pytest.fixture
def objective_of():
    """Gives the objectives of `papers_loss`. At α = 5, a random model's WGA would be nothing."""
    options = {"wga": {"alpha": 0.5}, "simnpo": {"beta": 0.5}, "po": {"refusals": ["no idea"]}}
    return lambda name: Objective(name, **options.get(name, {}))


@pytest.fixture
def papers_loss(plainly):
    """Gives one example's loss as the paper writes it, before normalising, and its token count."""

    def loss(name, model, original, row):
        if name == "po":
            row = {**row, "answer": "no idea"}
        logps, everything, hidden = plainly(model, row)
        with torch.no_grad():
            old_logps, old_everything, old_hidden = plainly(original, row)
        p, p0 = logps.detach().exp(), old_logps.exp()
        u = torch.rand(16, generator=torch.Generator().manual_seed(0)).to(logps)
        formulas = {
            "ga": lambda: logps,
            "wga": lambda: p**0.5 * logps,
            "npo": lambda: 2 / 0.5 * torch.log1p((logps.sum().exp() / p0.prod()) ** 0.5),
            "tnpo": lambda: 2 * p**4 / (p**4 + p0**4) * logps,
            "wtnpo": lambda: 2 * p ** (4 + 1.5) / (p**4 + p0**4) * logps,
            "simnpo": lambda: 2 / 0.5 * torch.log1p(logps.mean().exp() ** 0.5),
            "po": lambda: -logps,
            "rmu": lambda: (hidden[1] - 2 * u) ** 2 / 16,
            "gd": lambda: -logps,
            "kl": lambda: old_everything.exp() * (old_everything - everything),
            "rr": lambda: (hidden[1] - old_hidden[1]) ** 2 / 16,
        }
        return formulas[name]().sum(), 1 if name in ("npo", "simnpo") else len(logps)

    return loss
