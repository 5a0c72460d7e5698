"""A small task, and the slow twin of a sweep's cell."""

import copy

import pytest
import torch
from torch import nn

from offprints.gammascale import GammaScaled
from offprints.gammascale._method.batches import Batches


@pytest.fixture(autouse=True)
def _seed_and_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def blobs():
    """300 points in four overlapping clusters of 8 dimensions."""
    generator, classes = torch.Generator().manual_seed(0), torch.arange(300) % 4
    centres = torch.randn(4, 8, generator=generator, dtype=torch.float64)
    return centres[classes] + 0.7 * torch.randn(300, 8, generator=generator), classes


def torch_loss(outputs, targets, loss):
    if loss == "cross-entropy":
        return nn.functional.cross_entropy(outputs, targets)
    if not targets.is_floating_point():
        targets = nn.functional.one_hot(targets, outputs.shape[1])
    return (outputs - targets.reshape(outputs.shape)).square().sum(1).mean() / 2


@pytest.fixture
def train_alone():
    """One run with autograd and torch's own optimiser: the model, its loss, and the examples."""

    def train(module, data, gamma, lr, recipe, seed=0):
        options = {"init": recipe.init, "readout": recipe.readout, "fan_in": recipe.fan_in}
        model = GammaScaled(copy.deepcopy(module), gamma=gamma, seed=seed, **options).train()
        groups = [{"params": list(model.parameters()), "lr": lr, "eps": 1e-8 / gamma}]
        if not recipe.single_rate:
            groups = model.param_groups(lr, optimizer=recipe.optimizer)
        optimizer = (torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.SGD)(groups)
        batches, device = Batches(data, recipe, seed), next(module.parameters()).device
        for step, (inputs, targets) in enumerate(batches, 1):
            torch.manual_seed(seed * 1_000_003 + step)  # The dropout masks.
            optimizer.zero_grad()
            torch_loss(model(inputs.to(device)), targets.to(device), recipe.loss).backward()
            for weight in model.parameters() if recipe.optimizer == "sign" else ():
                if weight.grad is not None:
                    weight.grad.sign_()
            optimizer.step()
        inputs, targets = (tensor.to(device) for tensor in batches.held_out)
        loss = torch_loss(model.eval()(inputs), targets, recipe.loss).item()
        return model, loss, (inputs, targets)

    return train
