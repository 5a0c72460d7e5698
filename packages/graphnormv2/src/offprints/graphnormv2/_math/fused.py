r"""The formula with a backward pass of its own, which keeps two tensors of the input's size.

The layer is bound by memory, so both passes reuse one scratch tensor. With $g$ the gradient of the
output, $s = u^\top x$ and $t = u^\top \bar z$, the gradients are

$$ \bar z = \frac{\gamma}{\sigma} \left(g - \frac{g^\top z}{n \sigma^2} z\right), \quad
\bar x = \bar z - u t, \quad \bar\tau = -Q^\top (\bar z s + x t) $$
"""

from typing import Any

import torch
from torch import Tensor

from .formula import GraphSegments, normalise, without_autocast


def can_fuse(basis: Tensor) -> bool:
    """Whether the custom backward pass applies.

    It does not under `torch.compile`, which fuses the plain formula itself, under `torch.func`, or
    if the basis needs a gradient.
    """
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or basis.requires_grad
    )


class FusedNormalise(torch.autograd.Function):
    """`FusedNormalise.apply` takes what `normalise` takes."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, basis, tau, weight, bias, graphs, divisor, eps = inputs
        scratch = torch.empty_like(x, memory_format=torch.contiguous_format)
        if graphs.batch is None:  # Then u need not be formed.
            s = (tau.T * (basis.T @ x)).sum(0, keepdim=True)
            z = torch.addmm(x, basis, tau.T * s, alpha=-1)
        else:
            u = basis @ tau.T
            s = graphs.total(torch.mul(u, x, out=scratch))
            z = torch.addcmul(x, u, graphs.spread(s, scratch), value=-1, out=u)
        inverse = graphs.total(torch.mul(z, z, out=scratch)).div_(divisor).add_(eps).rsqrt_()
        ctx.save_for_backward(x, basis, tau, weight, bias, z, s, inverse)
        ctx.settings = graphs, divisor, eps
        return torch.addcmul(bias, z, graphs.spread(weight * inverse, scratch), out=scratch)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (g,), (*inputs, z, s, inverse) = gradients, ctx.saved_tensors
        with without_autocast(g):
            if torch.is_grad_enabled():  # A second derivative is wanted.
                # Aliases, or a layer that is used twice would follow x back to its own weights.
                inputs = [tensor.view_as(tensor) for tensor in inputs]
                wanted = [tensor for tensor in inputs if tensor.requires_grad]
                y = normalise(*inputs, *ctx.settings)
                found = iter(torch.autograd.grad(y, wanted, g, create_graph=True))
                return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
            (x, basis, tau, weight, _), (graphs, divisor, _) = inputs, ctx.settings
            scratch, scale = g * z, weight * inverse
            d_weight = graphs.total(scratch) * inverse
            d_z = g * graphs.spread(scale, scratch)
            d_z.addcmul_(z, graphs.spread(scale * inverse * d_weight / divisor, scratch), value=-1)
            d_x, d_tau = _projection_backward(d_z, x, s, basis, tau, graphs, scratch)
            return d_x, None, d_tau, d_weight.sum(0), g.sum(0), None, None, None


def _projection_backward(
    d_z: Tensor,
    x: Tensor,
    s: Tensor,
    basis: Tensor,
    tau: Tensor,
    graphs: GraphSegments,
    scratch: Tensor,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and tau. This may overwrite `d_z` and `scratch`."""
    if graphs.batch is None:
        along = basis.T @ d_z
        t = (tau.T * along).sum(0, keepdim=True)
        return d_z.addmm_(basis, tau.T * t, alpha=-1), -(along * s + (basis.T @ x) * t).T
    u = basis @ tau.T
    t = graphs.total(torch.mul(u, d_z, out=scratch))
    d_x = torch.addcmul(d_z, u, graphs.spread(t, scratch), value=-1, out=u)
    scratch.mul_(x).addcmul_(d_z, graphs.spread(s))
    return d_x, -(basis.T @ scratch).T
