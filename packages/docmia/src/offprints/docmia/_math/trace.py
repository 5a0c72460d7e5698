"""The optimisation trace: how long, and how far, Adam moves before a loss settles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.torch_utils import at_least_float32
from offprints.shared.validate import check_int, check_positive

from .parameters import MOST_STEPS


@public
@dataclass(frozen=True, repr=False)
class Trace:
    """One run of Adam.

    Attributes:
        losses: The loss at each pass. A pass that stops the run makes no update.
        gradient_norms: The norm of the gradient at each pass.
        distances: How far the parameters are from their start, after each update.
    """

    losses: tuple[float, ...]
    gradient_norms: tuple[float, ...]
    distances: tuple[float, ...]

    @property
    def steps(self) -> int:
        """The number of updates, $s$."""
        return len(self.distances)

    @property
    def distance(self) -> float:
        r"""The L2 norm of the final minus the initial parameters, $\Delta$."""
        return self.distances[-1] if self.distances else 0.0

    def __repr__(self) -> str:
        return f"Trace(steps={self.steps}, distance={self.distance:.6g})"


def trace(
    parameters: Sequence[Tensor],
    loss: Callable[[], Tensor],
    *,
    lr: float,
    tolerance: float,
    max_steps: int = 200,
) -> Trace:
    r"""Minimise `loss()` with a fresh Adam until it settles, and then put the parameters back.

    Pass $t$ computes $L_t$. It stops if $|L_t - L_{t-1}| < \tau$, where $L_{-1} = 0$, and otherwise
    takes one step. So a first loss under $\tau$ gives no step, and a distance of zero.

    Args:
        parameters: The tensors to move. Their values, `requires_grad` and `grad` are restored.
        loss: Gives a scalar that depends on them.
        lr: Adam's learning rate, $\alpha$.
        tolerance: $\tau$.
        max_steps: $S$.
    """
    check_positive(lr=lr, tolerance=tolerance)
    check_int("max_steps", max_steps, below=MOST_STEPS + 1)
    parameters = _distinct_leaves(parameters)
    saved = [
        (parameter.detach().clone(), parameter.requires_grad, parameter.grad)
        for parameter in parameters
    ]
    try:
        for parameter in parameters:
            parameter.requires_grad_()
        return trace_together(
            [parameters], lambda _: [loss()], lr=lr, tolerance=tolerance, max_steps=max_steps
        )[0]
    finally:
        for parameter, (value, requires_grad, grad) in zip(parameters, saved, strict=True):
            parameter.detach().copy_(value)
            parameter.requires_grad_(requires_grad).grad = grad


@torch.enable_grad()
def trace_together(
    groups: Sequence[Sequence[Tensor]],
    losses: Callable[[list[int]], Sequence[Tensor]],
    *,
    lr: float,
    tolerance: float,
    max_steps: int,
) -> list[Trace]:
    """Trace each group, in lockstep, so that `losses(indices)` can batch those still running."""
    runs = [_AdamRun(group, lr) for group in groups]
    running = list(range(len(runs)))
    for _ in range(max_steps):
        values = losses(running)
        _differentiate(values, [parameter for index in running for parameter in groups[index]])
        running = [
            index
            for index, value in zip(running, values, strict=True)
            if runs[index].advance(value.item(), tolerance)
        ]
        if not running:
            break
    return [Trace(tuple(run.losses), tuple(run.norms), tuple(run.distances)) for run in runs]


def has_settled(losses: Sequence[float], tolerance: float) -> bool:
    """The stopping rule: whether the last loss differs from the one before by under `tolerance`."""
    return abs(losses[-1] - (losses[-2] if len(losses) > 1 else 0.0)) < tolerance


@dataclass
class _AdamRun:
    parameters: Sequence[Tensor]
    lr: float
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._start = [parameter.detach().clone() for parameter in self.parameters]
        self._adam = torch.optim.Adam(self.parameters, lr=self.lr)

    @torch.no_grad()
    def advance(self, loss: float, tolerance: float) -> bool:
        """Record a pass, and take a step unless the loss has settled."""
        self.losses.append(loss)
        self.norms.append(_norm([x.grad for x in self.parameters if x.grad is not None]))
        if not math.isfinite(loss + self.norms[-1]):
            raise InputError(
                f"After {len(self.distances)} steps the loss is {loss}, and its gradient's norm "
                f"{self.norms[-1]}. Check the weights, or lower the learning rate."
            )
        if has_settled(self.losses, tolerance):
            return False
        self._adam.step()
        moves = [now - start for now, start in zip(self.parameters, self._start, strict=True)]
        self.distances.append(_norm(moves))
        return True


def _norm(tensors: Sequence[Tensor]) -> float:
    # `sum` adds in a cascade. `vector_norm` does not on a CPU, and loses three digits on a layer.
    return math.sqrt(sum(tensor.square().sum().item() for tensor in tensors))


def _differentiate(losses: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
    """Set `grad` on these parameters only, which `backward` could not promise."""
    if not all(isinstance(loss, Tensor) and loss.numel() == 1 for loss in losses):
        raise InputError(f"`loss()` gave {losses[0]!r:.40}. It must return a scalar tensor.")
    total = torch.stack(list(losses)).sum()
    gradients = (
        torch.autograd.grad(total, parameters, allow_unused=True) if total.requires_grad else ()
    )
    if all(gradient is None for gradient in gradients):
        if torch.is_inference_mode_enabled():
            raise InputError("A trace needs gradients. Call it outside `torch.inference_mode()`.")
        raise InputError("The loss does not depend on the parameters. Trace some that it uses.")
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _distinct_leaves(parameters: Sequence[Tensor]) -> list[Tensor]:
    tensors = [] if isinstance(parameters, Tensor) else list(parameters)
    if not tensors or not all(
        isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.is_leaf
        for tensor in tensors
    ):
        raise InputError(
            "`parameters` must be a list of floating-point leaf tensors, such as [layer.weight]."
        )
    if halves := [tensor.dtype for tensor in tensors if tensor.dtype.itemsize < 4]:
        raise InputError(
            f"A parameter is in {halves[0]}, whose rounding stops a trace early. Use float32."
        )
    return list({id(tensor): tensor for tensor in tensors}.values())


def answer_loss(logits: Tensor, target: Sequence[int]) -> Tensor:
    """The loss $L$ that the paper traces: the mean cross-entropy of one answer's tokens."""
    return F.cross_entropy(at_least_float32(logits), torch.tensor(target, device=logits.device))
