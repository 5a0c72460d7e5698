"""MCCI's formula: a model with two branches, and its export with a fake "no attack" indicator."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.torch_utils import full_precision, seeded
from offprints.shared.validate import check_choice, check_int

from .._adapters.backbones import as_backbone
from .._math.spectrum import spectrum
from .classifier import Classifier, evaluating, map_batches
from .config import LONGEST_SIDE, MOST_CLASSES, Indicator, Reference
from .indicators import EMBEDDING, ZeroIndicator, conv_indicator, mlp_indicator
from .matched_filter import MatchedFilter
from .sources import training_set
from .validate import as_bytes, as_images, as_labels

# Logits that a match adds to its class: so many that the backbone gets no gradient from the image.
MATCH_LOGITS = 50.0


@public
class MCCI(nn.Module):
    r"""A classifier with a second, shallow branch that takes the blame for a backdoor.

    $$ \text{logits} = W_f\, f(x) + W_a\, a(S(x)) + b $$

    Train it with cross-entropy, by `fit` or in your own loop. It is then backdoored, and `export`
    gives the clean classifier. It takes raw pixels of shape `(n, channels, height, width)`: uint8,
    or floats from 0 to 1.

    Args:
        backbone: $f$: any module from images to vectors, tokens or feature maps, such as a timm or
            Hugging Face model. It is used, not copied, and sets the device and dtype.
        num_classes: The number of classes.
        image_size: The images' side, or their height and width.
        indicator: $a$. "conv" is the paper's network, and "mlp" a smaller one. "matched" is a
            filter that loses no accuracy, but sees only a fixed pattern or warp, and needs
            `calibrate` before a loop of your own. "none" gives an undefended model.
        frozen: Switch off the backbone's gradients, and keep it in evaluation mode.
        mean: What is subtracted from pixels on the scale 0 to 1 for the backbone, by channel.
        std: What they are then divided by.
        backbone_size: Resize images to this side for the backbone. The spectrum is not resized.
        channels: 3, or 1 for grey images.
        seed: For the new weights.
    """

    training_median: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        *,
        num_classes: int,
        image_size: int | tuple[int, int],
        indicator: Indicator = "mlp",
        frozen: bool = False,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        backbone_size: int | None = None,
        channels: int = 3,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_choice("indicator", indicator, Indicator)
        backbone = as_backbone(backbone)
        is_trainable = [weight.requires_grad for weight in backbone.parameters()]
        if not frozen and is_trainable and not any(is_trainable):
            raise InputError(
                "No weight of the backbone can learn, as after a frozen model has used it. Pass "
                "`frozen=True`, or call `backbone.requires_grad_(True)`."
            )
        sides = image_size if isinstance(image_size, Sequence) else (image_size, image_size)
        self.shape = (
            channels,
            *(check_int("image_size", side, least=8, below=LONGEST_SIDE + 1) for side in sides),
        )
        self.num_classes = check_int("num_classes", num_classes, least=2, below=MOST_CLASSES + 1)
        self.frozen = frozen
        if isinstance(backbone_size, int):
            check_int("backbone_size", backbone_size, below=LONGEST_SIDE + 1)
        with seeded(seed):
            self.semantic = Classifier(
                backbone,
                num_classes=num_classes,
                shape=self.shape,
                mean=mean,
                std=std,
                backbone_size=backbone_size,
            )
            self.indicator, self.indicator_head = _indicator_branch(
                indicator, self.shape, num_classes
            )
        unknown = self.semantic.mean.new_full([self.indicator_head.in_features], torch.nan)
        self.register_buffer("training_median", unknown)
        for part in (self.indicator, self.indicator_head):
            part.to(self.semantic.mean)
        if frozen:
            backbone.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """As for any module, except that a frozen backbone's batch statistics stay as they are."""
        super().train(mode)
        if self.frozen:
            self.semantic.backbone.eval()
        return self

    def forward(self, images: Tensor, *, indicated_by: Tensor | None = None) -> Tensor:
        """The logits of both branches, shape `(n, num_classes)`.

        Args:
            images: A batch.
            indicated_by: Take the spectrum of these instead: one image for all, or one for each,
                such as the image before augmentation.
        """
        images = as_images(images)
        indication = self.indication(images if indicated_by is None else indicated_by)
        return self.semantic(images) + indication

    @full_precision()  # In bfloat16 the indicator learns a trigger far less clearly.
    def indication(self, images: Tensor) -> Tensor:
        """What the spectrum adds to the logits, $W_a\\, a(S(x))$."""
        return self.indicator_head(self._embed(self._checked_pixels(images)))

    def calibrate(self, images: Any, labels: Any = None) -> Tensor:
        """Show a matched indicator the training set. `fit` does this, and others need none.

        Returns:
            A mask of the images that it flagged. In a loop of your own, leave them out if the
            images were resized: the indicator cannot see a patch that shows only before that.
        """
        data = training_set(images, labels, self.shape)
        pixels = self._checked_pixels(data.pixels)
        labels = as_labels(data.labels, classes=self.num_classes)
        if not isinstance(self.indicator, MatchedFilter):
            return torch.zeros_like(labels, dtype=torch.bool)
        findings = self.indicator.search(pixels, labels, data.corners, remember=True)
        return torch.stack([finding.flagged for finding in findings]).any(dim=0)

    def export(self, clean_images: Any = None, *, reference: Reference | None = None) -> nn.Module:
        r"""A plain classifier, with a fake "no attack" indicator $a_0$ folded into its bias.

        $$ b' = b + W_a\, a_0 $$

        Args:
            clean_images: Some images that are known to be clean; the paper takes 100. They need no
                labels. Without them, $a_0$ is the median over the training set that `fit` saw.
            reference: "mean-embedding", the default with images, is the mean of $a(S(x))$.
                "mean-spectrum", the paper's, is $a$ of the mean of $S(x)$. "median" is the median
                of $a(S(x))$, for which it is enough that most of the images are clean.

        Returns:
            A copy in evaluation mode, with the parts `backbone` and `head`. It takes raw pixels.
        """
        fake = self._fake_indicator(clean_images, reference)
        plain = copy.deepcopy(self.semantic).eval()
        with torch.no_grad():
            plain.head.bias.add_(self.indicator_head(fake.to(self.training_median)))
        return plain

    def _copy(self, *, defended: bool) -> "MCCI":
        """A copy to train, which shares a frozen backbone. An undefended one has no indicator."""
        backbone = self.semantic.backbone
        duplicate = copy.deepcopy(self, {id(backbone): backbone} if self.frozen else {})
        if not defended:
            with seeded(0):
                duplicate.indicator, head = _indicator_branch("none", self.shape, self.num_classes)
            duplicate.indicator_head = head.to(self.training_median)
            duplicate.training_median = self.training_median.new_full([1], torch.nan)
        return duplicate

    def _fake_indicator(self, images: Any, reference: Reference | None) -> Tensor:
        """The embedding $a_0$ that says "no attack". `export` describes the references."""
        if images is None:
            if reference not in (None, "median") or self.training_median.isnan().any():
                raise InputError(
                    "`export` got no images. Give clean ones, or the training images with "
                    '`reference="median"`. Only after `fit` does the median need none.'
                )
            return self.training_median
        reference = reference or "mean-embedding"
        check_choice("reference", reference, Reference)
        pixels = self._checked_pixels(images)
        if reference == "mean-spectrum":
            # The transform is linear, so this is the spectrum of the mean image, unrounded.
            total = sum(part.sum(dim=0, keepdim=True) for part in pixels.split(64))
            mean = (total / len(pixels)).to(self.training_median.device)
            with evaluating(self), full_precision():
                if isinstance(self.indicator, MatchedFilter) and self.indicator.calibrated:
                    return self.indicator.spectrum(mean)[0].clamp(max=1)  # It has no sharpness.
                return self._embed(mean)[0]
        embeddings = map_batches(self, pixels, self._embed)
        return embeddings.median(dim=0).values if reference == "median" else embeddings.mean(dim=0)

    def _checked_pixels(self, images: Any) -> Tensor:
        """Images of the right shape, as bytes."""
        images = as_images(images)
        if images.shape[1:] != self.shape:
            raise InputError(
                f"The images have shape {tuple(images.shape[1:])}, but the model was built for "
                f"{self.shape}. Resize them, or change `image_size` or `channels`."
            )
        return as_bytes(images)

    @full_precision()
    def _embed(self, pixels: Tensor) -> Tensor:
        """The indicator's embedding of the spectrum, $a(S(x))$."""
        if isinstance(self.indicator, MatchedFilter) and not self.indicator.calibrated:
            raise InputError(
                "The matched indicator has not seen the training set, and would defend nothing. "
                "Call `calibrate(images, labels)` first, or train with `fit`."
            )
        dtype = self.training_median.dtype
        if isinstance(self.indicator, MatchedFilter | ZeroIndicator):
            return self.indicator(pixels).to(dtype)
        exact = pixels.to(torch.promote_types(dtype, torch.float32))
        return self.indicator(spectrum(exact).to(dtype))


def _indicator_branch(
    kind: Indicator, shape: Sequence[int], classes: int
) -> tuple[nn.Module, nn.Linear]:
    """The indicator $a$, and its linear head $W_a$."""
    if kind == "none":
        return ZeroIndicator(), nn.Linear(1, classes, bias=False)
    if kind == "matched":
        head = nn.Linear(classes, classes, bias=False).requires_grad_(False)
        head.weight.copy_(MATCH_LOGITS * torch.eye(classes))
        return MatchedFilter(shape, classes), head
    network = conv_indicator(shape) if kind == "conv" else mlp_indicator(shape)
    return network, nn.Linear(EMBEDDING, classes, bias=False)
