"""The layer, and the checks that its basis belongs to its input."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int, check_limit

from .._math.formula import GraphSegments, normalise, without_autocast
from .._math.fused import FusedNormalise, can_fuse
from .config import MOST_K

Scale = Literal["rms", "norm"]


class SuppliedInputs(NamedTuple):
    """The basis and batch that a layer uses when its caller passes only the features."""

    basis: Tensor | None = None
    batch: Tensor | None = None
    batch_size: int | None = None


@public
class GraphNormV2(nn.Module):
    r"""Normalise each channel of each graph, after removing a learned direction from it.

    $$ u_j = Q \tau_j, \qquad z_j = x_j - u_j u_j^\top x_j, \qquad
    y_j = \gamma_j \frac{z_j}{\sqrt{\operatorname{mean}(z_j^2) + \epsilon}} + \beta_j $$

    $Q$ is the graph's basis, from `AddSpectralBasis`. With the anchored basis, a new layer equals
    a new `GraphNorm`. There are no running statistics, so training and evaluation agree.

    Args:
        in_channels: The width of the features.
        k: That of `AddSpectralBasis`. The basis has `k + 1` columns.
        eps: $\epsilon$.
        scale: "norm" takes the sum of $z_j^2$ in place of its mean, as the paper's theorems do.
        check: Refuse a basis whose values do not fit the graphs or, after `swap_norms`, the
            edges that the model is called with. On a GPU this waits for the device once a call.

    Attributes:
        tau: Shape `(in_channels, k + 1)`. It starts at ones. Keep weight decay off it.
        weight: $\gamma$.
        bias: $\beta$.
    """

    _version = 1  # Of the state dict, in whose metadata torch stores it.

    def __init__(
        self,
        in_channels: int,
        k: int = 4,
        *,
        eps: float = 1e-5,
        scale: Scale = "rms",
        check: bool = True,
    ) -> None:
        super().__init__()
        check_int("in_channels", in_channels)
        check_limit("k", check_int("k", k, least=0), MOST_K)
        check_float("eps", eps, least=0)
        check_choice("scale", scale, Scale)
        self.in_channels, self.k, self.eps = in_channels, k, eps
        self.scale, self.check = scale, check
        self.tau = nn.Parameter(torch.ones(in_channels, k + 1))
        self.weight = nn.Parameter(torch.ones(in_channels))
        self.bias = nn.Parameter(torch.zeros(in_channels))
        self._supplied = SuppliedInputs()

    @torch.no_grad()
    def reset_parameters(self, basis: Tensor | None = None, batch: Tensor | None = None) -> None:
        """Start again at plain centring.

        Args:
            basis: Needed only if it is the orthonormal one. No single `tau` centres all graphs
                then, and the least-squares one over those given is taken.
            batch: Its rows' graphs.
        """
        start = torch.ones(self.k + 1, dtype=torch.float64)
        if basis is not None:
            basis, graphs = self._moved_basis(basis, batch, torch.device("cpu"), torch.float64)
            missing = graphs.spread(graphs.sizes.rsqrt())[:, 0] - basis.sum(1)
            start += torch.linalg.pinv(basis, rtol=1e-4) @ missing
        self.tau.copy_(start.to(self.tau.dtype))
        self.weight.fill_(1)
        self.bias.zero_()

    def forward(
        self,
        x: Tensor,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        basis: Tensor | None = None,
    ) -> Tensor:
        """Normalise. Sums are taken in float32 at least, and the result has the dtype of `x`.

        Args:
            x: Shape `(nodes, in_channels)`.
            batch: Each node's graph, in any order. None for one graph.
            batch_size: The number of graphs. It is counted if not given.
            basis: `data.basis`, shape `(nodes, k + 1)`.
        """
        if batch is None:
            batch, batch_size = self._supplied.batch, self._supplied.batch_size
        basis = self._checked_basis(x, batch, self._supplied.basis if basis is None else basis)
        dtype = torch.promote_types(x.dtype, torch.float32)
        with without_autocast(x):
            tensors = [
                tensor if tensor.dtype == dtype else tensor.to(dtype)
                for tensor in (x, basis, self.tau, self.weight, self.bias)
            ]
            graphs = GraphSegments.of(tensors[0], batch, batch_size)
            if self.check and not torch.compiler.is_compiling():
                self._check_fit(tensors[1].detach(), graphs, torch.finfo(basis.dtype).eps)
            divisor = graphs.sizes if self.scale == "rms" else 1.0
            formula: Any = FusedNormalise.apply if can_fuse(basis) else normalise
            return formula(*tensors, graphs, divisor, self.eps).to(x.dtype)

    @torch.no_grad()
    def departure(self, basis: Tensor, batch: Tensor | None = None) -> Tensor:
        r"""How far each channel has moved from plain centring, shape `(in_channels,)`.

        It is the distance from $u_j$ or $-u_j$ to the constant unit vector, averaged over the
        graphs: 0 for centring, and 1 if nothing is removed.
        """
        dtype = torch.promote_types(self.tau.dtype, torch.float32)
        basis, graphs = self._moved_basis(basis, batch, self.tau.device, dtype)
        u, e = basis @ self.tau.T.to(dtype), graphs.spread(graphs.sizes.rsqrt())
        squares = torch.minimum(graphs.total((u - e) ** 2), graphs.total((u + e) ** 2))
        return squares.sqrt().sum(0) / (1 if batch is None else len(batch.unique()))

    def extra_repr(self) -> str:
        scale = ', scale="norm"' if self.scale == "norm" else ""
        return f"{self.in_channels}, k={self.k}{scale}"

    def _moved_basis(
        self, basis: Tensor, batch: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> tuple[Tensor, GraphSegments]:
        self._check_columns(basis)
        basis = basis.to(device).to(dtype)
        return basis, GraphSegments.of(basis, None if batch is None else batch.to(device))

    def _checked_basis(self, x: Tensor, batch: Tensor | None, basis: Tensor | None) -> Tensor:
        if basis is None:
            raise InputError(
                f"GraphNormV2 got no basis. Run `data = AddSpectralBasis(k={self.k})(data)`, and "
                "pass `basis=data.basis` to the layer, or to a model that went through "
                "`swap_norms`. Or call any model within `supply_basis(model, data.basis, batch)`."
            )
        if x.ndim != 2 or x.shape[1] != self.in_channels or not x.is_floating_point():
            raise InputError(
                f"x is {x.dtype} of shape {tuple(x.shape)}, but this layer takes floats of shape "
                f"(nodes, {self.in_channels})."
            )
        self._check_columns(basis)
        if basis.shape[0] != x.shape[0]:
            raise InputError(
                f"The basis has {len(basis)} rows, but x has {len(x)}. If nodes were sampled or "
                "pooled, run AddSpectralBasis on the new graph. If these rows are not nodes, keep "
                "another norm here, as with `swap_norms(model, skip=[name])`."
            )
        if batch is not None and batch.shape != x.shape[:1]:
            raise InputError(
                f"batch has the shape {tuple(batch.shape)}, but needs an entry for each of the "
                f"{len(x)} nodes. The basis is passed by name: `basis=data.basis`."
            )
        return basis

    def _check_columns(self, basis: Tensor) -> None:
        if basis.ndim != 2 or basis.shape[1] != self.k + 1 or not basis.is_floating_point():
            raise InputError(
                f"The basis is {basis.dtype} of shape {tuple(basis.shape)}, but k={self.k} needs "
                f"floats of shape (nodes, {self.k + 1}). Use AddSpectralBasis(k={self.k})."
            )

    def _check_fit(self, basis: Tensor, graphs: GraphSegments, rounding: float) -> None:
        """Refuse a basis that was computed for other graphs.

        An anchored basis has rows that sum to 1 / sqrt(n), and an orthonormal one has unit columns.
        """
        tolerance = max(1e-3, 4 * rounding)
        misfit = basis @ basis.new_ones(self.k + 1, 1)
        misfit.mul_(graphs.spread(graphs.sizes.sqrt())).sub_(1).abs_()
        if not len(basis) or misfit.max().item() <= tolerance:
            return
        unanchored = graphs.total(misfit) / graphs.sizes  # A hub's row may be rounded by more.
        lengths = graphs.total(basis * basis)
        is_orthonormal = torch.minimum(lengths, (lengths - 1).abs()).amax(1) <= tolerance
        is_orthonormal &= lengths.amax(1) > 0.5
        if not (fits := is_orthonormal | (unanchored[:, 0] <= tolerance)).all():
            graph = int(fits.byte().argmin())
            raise InputError(
                f"The basis does not fit graph {graph}, of {int(graphs.sizes[graph])} nodes. If "
                "these are several graphs, pass `batch`. If nodes were sampled or removed, run "
                "AddSpectralBasis again. For a basis of your own making, set `check=False`."
            )
        if can_fuse(basis) and (self.tau == 1).all() and unanchored.max() > tolerance:
            raise InputError(
                "With an orthonormal basis, a tau of ones does not centre. Start it with "
                "`norm.reset_parameters(basis, batch)`, or `swap_norms(model, basis=basis)`."
            )


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Parameter groups for an optimiser, with weight decay on everything but `tau`.

    Decay would pull `tau` to zero, where nothing is centred and its gradient vanishes.
    """
    taus = {id(layer.tau) for layer in model.modules() if isinstance(layer, GraphNormV2)}
    decayed, exempt = [], []
    for parameter in model.parameters():
        (exempt if id(parameter) in taus else decayed).append(parameter)
    return [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": exempt, "weight_decay": 0.0},
    ]
