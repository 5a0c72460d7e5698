"""The two losses, for outputs of shape `(..., outputs, batch)`."""

import torch
from torch import Tensor

from offprints.shared.errors import InputError

from .choices import Loss

IGNORED = -100  # As in torch and Transformers, the class of a token that is not to be predicted.
TRAINED_LOSS_RATIO = 0.9  # A run has learned once its loss is below this share of `constant_loss`.


def as_columns(targets: Tensor, outputs: int, dtype: torch.dtype, loss: Loss) -> Tensor:
    """Classes as one-hot columns, or numbers as they are: shape `(outputs, batch)`."""
    if targets.is_floating_point():
        if loss != "mse":
            raise InputError("Cross-entropy needs classes. Give whole numbers, or the loss mse.")
        if (width := targets[0].numel()) != outputs:
            raise InputError(
                f"The model has {outputs} outputs, and each target {width}. Make them agree, or "
                "give classes as integers."
            )
        return targets.reshape(len(targets), outputs).T.to(dtype).contiguous()
    if targets.ndim != 1:
        raise InputError(f"The classes have shape {tuple(targets.shape)}. Give one an example.")
    low, high = int(targets.min()), int(targets.max())
    if low < 0 or high >= outputs:
        raise InputError(
            f"The classes run from {low} to {high}, and the model has {outputs} outputs. Number "
            "them from 0, and give the model one output for each."
        )
    return (torch.arange(outputs, device=targets.device)[:, None] == targets).to(dtype)


def token_columns(targets: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """A class for each token as one-hot columns. That of an ignored token is all zeros."""
    targets = targets.flatten()
    is_predicted = targets != IGNORED
    return as_columns(targets * is_predicted, outputs, dtype, "cross-entropy").mul_(is_predicted)


def over_predicted(
    losses: Tensor, gradient: Tensor, targets: Tensor, batch_size: int
) -> tuple[Tensor, Tensor]:
    """Correct `loss_and_gradient` for `token_columns`, to a mean over the predicted tokens.

    The gradient is `batch_size` times that of the mean, as it is with a class for each example.
    """
    is_predicted = targets.sum(-2)
    count = is_predicted.sum().clamp(min=1)
    return losses * (len(is_predicted) / count), gradient.mul_(is_predicted * (batch_size / count))


def loss_and_gradient(outputs: Tensor, targets: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
    """The mean loss, shape `(...)`, and the gradient of each example's loss in its outputs."""
    size = outputs.shape[-1]
    if loss == "mse":
        error = outputs - targets
        return (error * error).sum((-2, -1)) / (2 * size), error
    log_probs = outputs.log_softmax(-2)
    return (log_probs * targets).sum((-2, -1)) / -size, log_probs.exp() - targets


def constant_loss(targets: Tensor, loss: Loss) -> float:
    """The loss of the best output that ignores the input."""
    mean = targets.mean(-1, keepdim=True)
    if loss == "mse":
        return float(loss_and_gradient(mean.expand_as(targets), targets, loss)[0])
    return float(torch.special.entr(mean).sum())


def as_rows(output: Tensor, size: int, *, per_token: bool = False) -> Tensor:
    """A model's output as `(batch, outputs)`, or with a row for each token."""
    if output.ndim == 0 or len(output) != size:
        raise InputError(
            f"The model turned {size} examples into an output of shape {tuple(output.shape)}. It "
            "must have one row for each."
        )
    return output.flatten(0, -2) if per_token else output.reshape(size, -1)
