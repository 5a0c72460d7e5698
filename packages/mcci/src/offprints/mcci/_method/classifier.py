"""The semantic branch $W_f f(x) + b$, which is also the plain classifier that is exported."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from offprints.shared import torch_utils
from offprints.shared.errors import InputError, first_line

from .validate import as_images

Progress = Callable[[int, int], None]


class Classifier(nn.Module):
    """Raw pixels to logits: normalise, resize if asked to, then the backbone and one layer.

    Attributes:
        autocast: A dtype in which the backbone alone computes. No weight is converted.
    """

    mean: Tensor
    std: Tensor
    autocast: torch.dtype | None = None

    def __init__(
        self,
        backbone: nn.Module,
        *,
        num_classes: int,
        shape: Sequence[int],
        mean: float | Sequence[float],
        std: float | Sequence[float],
        backbone_size: int | None,
    ) -> None:
        super().__init__()
        like = next(backbone.parameters(), torch.zeros(()))
        self.backbone, self.backbone_size = backbone, backbone_size
        for name, value in (("mean", mean), ("std", std)):
            values = torch.as_tensor(value, dtype=like.dtype, device=like.device).reshape(-1, 1, 1)
            if len(values) not in (1, shape[0]) or (name == "std" and not values.gt(0).all()):
                raise InputError(
                    f"`{name}` is {value}. Give 1 or {shape[0]} values; `std` above 0."
                )
            self.register_buffer(name, values.expand(shape[0], 1, 1).clone())
        try:
            with evaluating(self):
                ramp = torch.linspace(0, 1, shape[-1]).to(like).expand(2, *shape)
                first, second = self.features(ramp), self.features(ramp)
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"The backbone fails on images of shape {tuple(shape)} ({first_line(error)}). "
                "Give it the image size that it needs."
            ) from error
        if (first - second).norm() > 1e-2 * first.norm():
            raise InputError(
                "The backbone's output is random even in evaluation mode. Switch that off, as with "
                "`mask_ratio=0` for a masked autoencoder."
            )
        self.head = nn.Linear(first.shape[1], num_classes).to(like)

    def forward(self, images: Tensor) -> Tensor:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            images = as_images(images)  # Normalised ones would silently be normalised again.
        return self.head(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        """The backbone's output, as one vector for each image."""
        pixels = images.to(self.mean.dtype) / (255 if images.dtype == torch.uint8 else 1)
        pixels = (pixels - self.mean) / self.std
        if self.backbone_size is not None:
            shrinks = self.backbone_size < max(pixels.shape[-2:])
            pixels = F.interpolate(pixels, self.backbone_size, mode="bicubic", antialias=shrinks)
        with torch.autocast(pixels.device.type, self.autocast) if self.autocast else nullcontext():
            output = self.backbone(pixels)
        if getattr(self.backbone, "output_fmt", None) == "NHWC" and output.ndim == 4:
            output = output.permute(0, 3, 1, 2)  # As timm's Swin gives its maps.
        return _pooled(output).to(pixels.dtype) if self.autocast else _pooled(output)


def _pooled(output: Any) -> Tensor:
    """One feature vector for each image, from vectors, tokens, maps or a Hugging Face output."""
    for name in ("pooler_output", "image_embeds", "logits", "last_hidden_state"):
        if (part := getattr(output, name, None)) is not None:
            return _pooled(part)
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
        raise InputError(
            f"The backbone returns a {type(output).__name__}. It must return vectors (n, width), "
            "tokens (n, tokens, width) or maps (n, width, rows, columns)."
        )
    return output if output.ndim == 2 else output.mean(dim=1 if output.ndim == 3 else (2, 3))


@contextmanager
def evaluating(module: nn.Module) -> Generator[None]:
    """Eval mode without gradients. Afterwards each layer is back in the mode that it had."""
    with torch_utils.eval_mode(module), torch.no_grad():
        yield


def map_batches(
    module: nn.Module,
    images: Tensor,
    function: Callable[[Tensor], Tensor] | None = None,
    *,
    progress: Progress | None = None,
) -> Tensor:
    """Evaluate a module, or a function that uses it, on its device. The result is on the CPU."""
    device, results, done = next(module.buffers()).device, [], 0
    with evaluating(module):
        for batch in images.split(64):
            results.append((function or module)(batch.to(device)).cpu())
            done += len(batch)
            if progress:
                progress(done, len(images))
    return torch.cat(results)
