"""Published attacks, under one meter that counts every image and keeps the best one seen."""

import contextlib

import torch
from torch import nn


class SpentError(Exception):
    pass


class Meter(nn.Module):
    """Stops a top-1 attack at its budget. `history` lists each (queries, smaller norm)."""

    def __init__(self, model, image, budget):
        super().__init__()
        self.model, self.image, self.budget = model, image, budget
        self.label = model(image[None]).argmax(1)
        self.queries, self.history = 0, []
        self.anchor = nn.Parameter(torch.zeros(()))  # The peers look for a model's device.
        self.eval()

    def forward(self, images):
        if self.queries + len(images) > self.budget:
            raise SpentError
        with torch.no_grad():
            logits = self.model(images.clamp(0, 1))
        norms = (images.clamp(0, 1) - self.image).flatten(1).norm(dim=1)
        best = self.history[-1][1] if self.history else torch.inf
        for row in ((logits.argmax(1) != self.label) & (norms < best)).nonzero()[:, 0].tolist():
            if not self.history or norms[row] < self.history[-1][1]:
                self.history.append((self.queries + row + 1, float(norms[row])))
        self.queries += len(images)
        return logits


def hop_skip_jump(model, image, budget, seed):
    """foolbox's HopSkipJump, with its defaults. It sees labels only."""
    import foolbox

    meter = Meter(model, image, budget)
    torch.manual_seed(seed)
    with contextlib.suppress(SpentError):
        foolbox.attacks.HopSkipJumpAttack(steps=10_000).run(
            foolbox.PyTorchModel(meter, bounds=(0, 1), device="cpu"), image[None], meter.label
        )
    return meter.history


def square(model, image, budget, seed, radius):
    """torchattacks' L2 Square Attack, with the first square's size of its authors."""
    import torchattacks

    meter = Meter(model, image, budget)
    with contextlib.suppress(SpentError):
        attack = torchattacks.Square(meter, "L2", radius, budget, p_init=0.1, seed=seed)
        attack(image[None].contiguous(), meter.label)
    return meter.history
