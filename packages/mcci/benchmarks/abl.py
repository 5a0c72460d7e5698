"""Anti-Backdoor Learning (Li et al., NeurIPS 2021), as we read it: the claim's baseline."""

import torch
from torch.nn import functional as F

from offprints.mcci import fit
from offprints.mcci._method.classifier import map_batches

CAP = 5.0  # A loss above this no longer counts, so the ascent cannot run away.


def train_abl(model, images, labels, *, features, seed, **recipe):
    """Set aside the 1% that is learned first, train on the rest, and then unlearn that 1%.

    Returns the plain classifier, and each image's early loss, negated, as a score.
    """
    network, inputs = (model.semantic.head, features) if model.frozen else (model.semantic, images)
    weights = list(network.parameters())
    optimizer, generator = torch.optim.Adam(weights, 2e-3), torch.Generator().manual_seed(seed)
    for _ in range(2):
        for rows in torch.randperm(len(labels), generator=generator).split(64):
            loss = F.cross_entropy(network(inputs[rows]), labels[rows])
            _step(optimizer, (loss - 0.5).abs())
    losses = F.cross_entropy(map_batches(model, inputs, network), labels, reduction="none")
    isolated, rest = losses.argsort().tensor_split([len(labels) // 100])
    known = None if features is None else features[rest]
    fit(model, images[rest], labels[rest], features=known, seed=seed, **recipe)

    # Descend on the rest while ascending on the isolated images, until they have lost their label.
    # Ascent alone halved the clean accuracy.
    optimizer = torch.optim.Adam(weights, 3e-4)
    for _ in range(150):
        rows = rest[torch.randint(len(rest), (64,), generator=generator)]
        ascent = F.cross_entropy(network(inputs[isolated]), labels[isolated], reduction="none")
        descent = F.cross_entropy(network(inputs[rows]), labels[rows], reduction="none")
        _step(optimizer, descent.clamp(max=CAP).mean() - ascent.clamp(max=CAP).mean())
    return model.export(), -losses


def _step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
