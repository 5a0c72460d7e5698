r"""The paper's test: a small network as the witness, refitted after each batch.

$$ S_t = \prod_i \frac{1 + \phi(x_i) - \phi(y_i)}{e^\varepsilon} $$

The network $\phi$ of batch $t$ is fitted on earlier batches, to the mean of $\log(1 + \Delta)$.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

BATCH = 100
_BOUND = 0.5 - 1e-6  # A tanh rounds to ±1, which at 1/2 would make a factor 0.
_EPOCHS, _PATIENCE, _LEARNING_RATE, _WIDTH = 100, 10, 5e-4, 32


def log_factors(witness: Callable[[Tensor], Tensor], pairs: Tensor) -> Tensor:
    """log(1 + Δ) for pairs of shape `(n, 2, dimensions)`, before ε is subtracted from each."""
    return torch.log1p(_gaps(witness, pairs))


def _gaps(witness: Callable[[Tensor], Tensor], pairs: Tensor) -> Tensor:
    values = witness(pairs)
    return (values[:, 0] - values[:, 1]).flatten()


class Witness:
    """The network and its optimiser. Both carry over from one fit to the next."""

    @torch.inference_mode(False)
    def __init__(self, dimensions: int, seed: int) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            self.net = nn.Sequential(
                *(nn.Linear(dimensions, _WIDTH), nn.LayerNorm(_WIDTH), nn.ReLU()),
                *(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.ReLU()),
                nn.Linear(_WIDTH, 1),
            ).float()
        self.optimiser = torch.optim.Adam(self.net.parameters(), lr=_LEARNING_RATE, fused=True)
        self.best_loss = math.inf

    def __call__(self, scores: Tensor) -> Tensor:
        return _BOUND * torch.tanh(self.net(scores.float()).to(scores.dtype))

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def gaps(self, pairs: NDArray) -> NDArray:
        """Δ in float64. Both sides get the same arithmetic, so that equal scores give exactly 0."""
        baseline, audited = (self(torch.from_numpy(pairs[:, side].copy())) for side in (0, 1))
        return (baseline - audited).flatten().numpy()

    @torch.inference_mode(False)
    @torch.enable_grad()
    @torch.autocast("cpu", enabled=False)
    def fit(self, training: NDArray, validation: NDArray, rng: np.random.Generator) -> None:
        """Train until the validation loss has not beaten its best of any fit for ten epochs."""
        training, waited = training.astype(np.float32), 0
        held_out = torch.from_numpy(validation.astype(np.float32))
        for _ in range(_EPOCHS):
            for minibatch in torch.from_numpy(rng.permutation(training)).split(BATCH):
                self.optimiser.zero_grad()
                (-log_factors(self, minibatch).mean()).backward()
                self.optimiser.step()
            with torch.no_grad():
                loss = -log_factors(self, held_out).mean().item()
            waited = 0 if loss < self.best_loss else waited + 1
            self.best_loss = min(loss, self.best_loss)
            if waited == _PATIENCE:
                break


class NetworkBettor:
    """Bets on each full batch of 100 pairs. Those of an unfinished batch wait."""

    def __init__(self, dimensions: int, epsilon: float, seed: int) -> None:
        self._witness, self._epsilon, self._seed = Witness(dimensions, seed), epsilon, seed
        self._log_wealths = [0.0]  # The log wealth at ε = 0, after each batch.
        self._seen = 0

    def bet(self, pairs: NDArray) -> NDArray:
        """Given all pairs so far, return the log wealth after each of the new ones."""
        for start in range(BATCH * (len(self._log_wealths) - 1), len(pairs) - BATCH + 1, BATCH):
            if start:
                # The latest batch validates. While there is only one, its last fifth does.
                cut = start - BATCH if start > BATCH else BATCH * 4 // 5
                rng = np.random.default_rng([self._seed, start])
                self._witness.fit(pairs[:cut], pairs[cut:start], rng)
            gaps = self._witness.gaps(pairs[start : start + BATCH])
            self._log_wealths.append(self._log_wealths[-1] + float(np.log1p(gaps).sum()))
        batches = np.arange(self._seen + 1, len(pairs) + 1) // BATCH
        self._seen = len(pairs)
        return np.array(self._log_wealths)[batches] - batches * BATCH * self._epsilon

    def lower_bound(self, threshold: float) -> float:
        """The largest ε whose log wealth has reached the threshold."""
        steps = enumerate(self._log_wealths[1:], 1)
        return max([0.0, *((gain - threshold) / (BATCH * done) for done, gain in steps)])

    def state(self) -> dict[str, NDArray]:
        """The weights, the optimiser's moments and the log wealths, for `restore`."""
        witness = self._witness
        tensors = {f"net.{name}": tensor for name, tensor in witness.net.state_dict().items()}
        for index, moments in witness.optimiser.state_dict()["state"].items():
            tensors |= {f"adam.{index}.{name}": tensor for name, tensor in moments.items()}
        numbers = {"gains": np.array(self._log_wealths), "best_loss": np.array(witness.best_loss)}
        return numbers | {name: tensor.numpy() for name, tensor in tensors.items()}

    @torch.inference_mode(False)
    def restore(self, pairs: NDArray, state: dict[str, NDArray]) -> NDArray:
        """Return the log wealth after each pair."""
        witness, weights, adam = self._witness, {}, {}
        for key, array in state.items():
            kind, _, name = key.partition(".")
            if kind == "net":
                weights[name] = torch.from_numpy(array)
            elif kind == "adam":
                index, name = name.split(".")
                adam.setdefault(int(index), {})[name] = torch.from_numpy(array)
        witness.net.load_state_dict(weights)
        witness.optimiser.load_state_dict(witness.optimiser.state_dict() | {"state": adam})
        self._log_wealths, witness.best_loss = state["gains"].tolist(), float(state["best_loss"])
        return self.bet(pairs)


def estimate_distance(pairs: NDArray, size: int, held_out: int, rng: np.random.Generator) -> float:
    """|Mean Δ| on held-out pairs, for a fresh network that is fitted on `size` others."""
    pairs, cut = rng.permutation(pairs), size * 4 // 5
    witness = Witness(pairs.shape[2], int(rng.integers(2**32)))
    witness.fit(pairs[:cut], pairs[cut:size], rng)
    return abs(float(witness.gaps(pairs[size : size + held_out]).mean()))
