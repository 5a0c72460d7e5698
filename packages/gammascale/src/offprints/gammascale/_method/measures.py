"""How lazy a network is: its sharpness, its kernel's alignment, and how far its weights moved."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from offprints.shared.devices import free_memory
from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode
from offprints.shared.validate import check_choice, check_int

from .._adapters.precision import in_float64, least_precise_dtype, targets_on
from .._adapters.roles import find_readout
from .._adapters.wrapper import GammaScaled
from .._math.choices import Loss
from .._math.losses import as_columns, as_rows, loss_and_gradient
from .._math.metrics import centred_alignment, top_eigenvalue
from .batches import as_examples

Kernel = Literal["features", "tangent"]


def sharpness(
    model: GammaScaled,
    inputs: Any,
    targets: Any,
    *,
    loss: Loss = "mse",
    single_rate: bool = False,
    seed: int = 0,
) -> float:
    """The top eigenvalue λ of the loss's Hessian, in η's units: SGD is stable for η < 2/λ.

    Lanczos' method finds the highest eigenvalue, where power iteration would find the largest in
    size, which on the plateau may be negative. The model runs in evaluation mode, so with batch
    norm or dropout λ is only a rough guide to training.

    Args:
        model: The network as it is now. At large γ, the start says little about the end.
        inputs: One batch.
        targets: Its classes, or numbers.
        loss: As in `Recipe`.
        single_rate: For one rate on all weights, instead of those of `param_groups`.
        seed: For Lanczos' first vector.
    """
    check_choice("loss", loss, Loss)
    seed = check_int("seed", seed, least=0)
    inputs, targets = _prepare_batch(model, inputs, targets)
    weights, sqrt_rates = _weights_and_sqrt_rates(model, single_rate=single_rate)
    # Fused attention has no second derivative.
    with eval_mode(model), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        outputs = as_rows(model(inputs), len(inputs)).T
        columns = as_columns(targets, len(outputs), outputs.dtype, loss)
        value, _ = loss_and_gradient(outputs, columns, loss)
        gradient = _flat_gradient(value, weights, sqrt_rates, create_graph=True)
        if not gradient.isfinite().all():
            return math.nan

        def hessian_vector_product(vector: np.ndarray) -> np.ndarray:
            product = gradient @ torch.from_numpy(vector.ravel()).to(gradient)
            return (
                _flat_gradient(product, weights, sqrt_rates, retain_graph=True)
                .cpu()
                .double()
                .numpy()
            )

        start = np.random.default_rng(seed).standard_normal(len(gradient))
        return top_eigenvalue(
            hessian_vector_product, start, tolerance=torch.finfo(gradient.dtype).eps ** 0.5
        )


def alignment(
    model: GammaScaled,
    inputs: Any,
    targets: Any,
    *,
    kernel: Kernel = "features",
    single_rate: bool = False,
) -> float:
    r"""The centred alignment (CKA) of a kernel $K$ with the targets', from 0 to 1.

    $$ \frac{\langle K, YY^\top \rangle}{\lVert K \rVert \, \lVert YY^\top \rVert} $$

    It is NaN if either is constant. The model runs in evaluation mode.

    Args:
        model: The network as it is now.
        inputs: One batch.
        targets: Its classes, or numbers.
        kernel: That of the `"features"` which enter the readout, or the `"tangent"` kernel, summed
            over the outputs. That takes a backward pass for each example and output.
        single_rate: Weigh all layers alike in the tangent kernel, instead of by their rates.
    """
    check_choice("kernel", kernel, Kernel)
    inputs, targets = _prepare_batch(model, inputs, targets)
    if single_rate and kernel == "features":
        raise InputError("`single_rate` has no effect on the features' kernel. Leave it out.")
    with eval_mode(model):
        if kernel == "features":
            gram = _feature_kernel(model, inputs)
        else:
            gram = _tangent_kernel(model, inputs, single_rate=single_rate)
    if targets.is_floating_point():
        rows = in_float64(targets.reshape(len(targets), -1))
        return centred_alignment(gram, rows @ rows.T)
    return centred_alignment(gram, in_float64(targets.view(-1, 1) == targets.view(1, -1)))


@torch.no_grad()
def weight_movement(model: GammaScaled) -> dict[str, float]:
    r"""$\lVert\theta - \theta_0\rVert / \lVert\theta_0\rVert$ for each trainable parameter.

    Those that started at 0 are left out. In a lazy run it is proportional to γ.
    """
    _check_model(model)
    moved = {}
    for name, weight in model.module.named_parameters():
        start = in_float64(model.twin.get_buffer(name))
        if weight.requires_grad and start.any():
            moved[name] = float((in_float64(weight) - start).norm() / start.norm())
    return moved


@torch.no_grad()
def _feature_kernel(model: GammaScaled, inputs: Tensor) -> Tensor:
    readout_inputs: list[Tensor] = []
    readout = find_readout(model.module, model.readout)
    with readout.register_forward_pre_hook(lambda _, given: readout_inputs.append(given[0])):
        model.module(inputs.clone())
    if not readout_inputs:
        raise InputError("The model's last layer never ran. Name the one that does as `readout`.")
    features = in_float64(as_rows(readout_inputs[-1], len(inputs)))
    features = features - features.mean(0)
    return features @ features.T


@torch.enable_grad()
def _tangent_kernel(model: GammaScaled, inputs: Tensor, *, single_rate: bool) -> Tensor:
    weights, sqrt_rates = _weights_and_sqrt_rates(model, single_rate=single_rate)
    needed = 2 * len(inputs) * sum(weight.numel() for weight in weights) * 8
    if needed > free_memory(inputs.device):
        raise InputError(
            f"The tangent kernel of {len(inputs):,} examples needs {needed / 2**30:,.0f} GiB. Give "
            "fewer, or use the features' kernel."
        )
    outputs = [model.select(model.module(row.clone())).flatten() for row in inputs.split(1)]
    gram = in_float64(inputs.new_zeros(len(inputs), len(inputs)))
    for column in zip(*outputs, strict=True):
        rows = [_flat_gradient(value, weights, sqrt_rates, retain_graph=True) for value in column]
        jacobian = in_float64(torch.stack(rows))
        gram += jacobian @ jacobian.T
    return gram


def _weights_and_sqrt_rates(
    model: GammaScaled, *, single_rate: bool
) -> tuple[list[Tensor], list[float]]:
    """The trainable weights, and the square roots of their rates for η = 1."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": trained, "lr": 1.0}] if single_rate else model.param_groups(1.0)
    weights = [weight for group in groups for weight in group["params"]]
    return weights, [math.sqrt(group["lr"]) for group in groups for _ in group["params"]]


def _flat_gradient(
    value: Tensor, weights: list[Tensor], sqrt_rates: list[float], **options: Any
) -> Tensor:
    """The gradient as one vector, with each weight's part scaled by the root of its rate."""
    parts = torch.autograd.grad(value, weights, materialize_grads=True, **options)
    return torch.cat(
        [part.flatten() * scale for part, scale in zip(parts, sqrt_rates, strict=True)]
    )


def _prepare_batch(model: GammaScaled, inputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    _check_model(model)
    inputs, targets = as_examples((inputs, targets))
    device = next(model.parameters()).device
    dtype = least_precise_dtype(model.module) if inputs.is_floating_point() else inputs.dtype
    return inputs.to(device, dtype), targets_on(targets, device)


def _check_model(model: object) -> None:
    if not isinstance(model, GammaScaled):
        raise InputError(f"`model` is a {type(model).__name__}. Give a `GammaScaled`.")
