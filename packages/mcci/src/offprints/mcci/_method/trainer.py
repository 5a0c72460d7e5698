"""The training loop: cross-entropy on the given labels, for both branches together."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import seeded

from .classifier import Progress, map_batches
from .config import DEFAULT_LEARNING_RATES, Optimizer, TrainConfig
from .matched_filter import MatchedFilter
from .model import MATCH_LOGITS, MCCI
from .sources import training_set
from .validate import as_labels, check_two_classes


def fit(
    model: MCCI,
    images: Any,
    labels: Any = None,
    *,
    epochs: int = 10,
    batch_size: int = 64,
    optimizer: Optimizer = "adamw",
    learning_rate: float | None = None,
    backbone_learning_rate: float | None = None,
    flip: bool | None = None,
    features: Tensor | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> tuple[float, ...]:
    """Train a model in place, and leave it in evaluation mode, ready for `export`.

    Args:
        model: It may be on any device. The images go there a batch at a time.
        images: Raw pixels of shape `(n, channels, height, width)`, as uint8 or floats from 0 to 1;
            or whatever `read_images` takes or returns, such as a folder or a `Dataset`.
        labels: Class numbers, or names, which are numbered in sorted order. By default those of
            the images' source.
        epochs: Passes over the images. The paper makes 100.
        batch_size: The most images in a step. The paper takes 128.
        optimizer: "adamw" warms up and then follows a cosine. "adadelta" is the paper's, and
            divides its rate by ten after 30%, 60% and 90% of the steps.
        learning_rate: The highest rate: by default 0.005 for AdamW, and 0.1 for Adadelta.
        backbone_learning_rate: The backbone's, if it is to differ. Fine-tuning wants about 0.0001.
        flip: Mirror half of the images. That is the default unless the backbone is frozen.
        features: A frozen backbone's features, if you have them from `model.semantic.features`.
            Otherwise they are computed here, once.
        seed: For the order, the flips and dropout.
        progress: Called with the steps done and their total.

    Returns:
        Each epoch's mean loss.
    """
    config = TrainConfig(
        epochs, batch_size, optimizer, learning_rate, backbone_learning_rate, flip, seed
    )
    return tuple(Trainer(model, images, labels, config, features).run(progress=progress))


class Trainer:
    """Trains one model. An epoch is seeded by its number, so a resumed run is the same run."""

    def __init__(
        self,
        model: MCCI,
        images: Any,
        labels: Any,
        config: TrainConfig,
        features: Tensor | None = None,
    ) -> None:
        config.check(frozen=model.frozen)
        data = training_set(images, labels, model.shape)
        self.model, self.config, self.pixels = model, config, model._checked_pixels(data.pixels)
        self.labels = as_labels(data.labels, classes=model.num_classes)
        check_two_classes(self.labels)
        shape = (len(self.pixels), model.semantic.head.in_features)
        if features is not None and not (model.frozen and features.shape == shape):
            raise InputError(f"`features` needs a frozen backbone, and the shape {shape}.")
        if model.frozen and features is None:
            features = map_batches(model, self.pixels, model.semantic.features)
        self.features, self.memory_format = features, _memory_format(model, self.pixels[:2])
        flagged = model.calibrate(data)
        # A matched filter is fixed and sees no augmentation, so its logits are computed once.
        fixed = isinstance(model.indicator, MatchedFilter)
        self.indications = map_batches(model, self.pixels, model.indication) if fixed else None
        if self.indications is not None:  # Also the images whose patch shows only at their corners.
            self.indications[flagged, self.labels[flagged]] = MATCH_LOGITS
        self.optimizer = _optimizer(model, config)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]

    def run(self, start: int = 0, *, progress: Progress | None = None) -> Iterator[float]:
        """Train from epoch `start` on, and give each epoch's mean loss."""
        for epoch in range(start, self.config.epochs):
            with seeded(self.config.seed * 1_000_003 + epoch, self.model.training_median.device):
                loss = self._epoch(epoch, progress)
            if not math.isfinite(loss):
                raise InputError(
                    f"The loss is {loss} in epoch {epoch + 1}. Lower the learning rate."
                )
            yield loss
        self.model.zero_grad()
        self.model.eval().training_median.copy_(self.model._fake_indicator(self.pixels, "median"))

    def _epoch(self, epoch: int, progress: Progress | None) -> float:
        self.model.train()
        # Batches of equal size, since batch normalisation fails on a last one of one image.
        steps = math.ceil(len(self.pixels) / self.config.batch_size)
        total, losses = steps * self.config.epochs, []
        for step, rows in enumerate(
            torch.randperm(len(self.pixels)).tensor_split(steps), epoch * steps
        ):
            for group, rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
                group["lr"] = rate * self.config.learning_rate_factor((step + 0.5) / total)
            logits = self._logits(rows)
            loss = F.cross_entropy(logits, self.labels[rows].to(logits.device))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            torch.clear_autocast_cache()  # A caller's would keep the old weights.
            losses.append(loss.detach())
            if progress:
                progress(step + 1, total)
        return float(torch.stack(losses).mean())

    def _logits(self, rows: Tensor) -> Tensor:
        model, like = self.model, self.model.training_median
        pixels = self.pixels[rows].to(like.device)
        if self.features is not None:
            logits = model.semantic.head(self.features[rows].detach().to(like))
        else:
            if self.config.flip is not False:
                mirrored = (torch.rand(len(rows), 1, 1, 1) < 0.5).to(like.device)
                pixels = torch.where(mirrored, pixels.flip(-1), pixels)
            logits = model.semantic(pixels.contiguous(memory_format=self.memory_format))
        if self.indications is not None:
            return logits + self.indications[rows].to(like)
        return logits + model.indication(pixels)


def _memory_format(model: MCCI, pixels: Tensor) -> torch.memory_format:
    """Channels last makes convolutions faster, but fails in a backbone that flattens by `view`."""
    if not model.frozen:
        with suppress(RuntimeError):
            map_batches(model.semantic, pixels.contiguous(memory_format=torch.channels_last))
            return torch.channels_last
    return torch.contiguous_format


def _optimizer(model: MCCI, config: TrainConfig) -> torch.optim.Optimizer:
    rate = config.learning_rate or DEFAULT_LEARNING_RATES[config.optimizer]
    heads = (model.semantic.head, model.indicator, model.indicator_head)
    groups = [
        {"params": [weight for part in parts for weight in part.parameters()], "lr": group_rate}
        for parts, group_rate in (
            (heads, rate),
            ([model.semantic.backbone], config.backbone_learning_rate or rate),
        )
    ]
    if config.optimizer == "adadelta":
        return torch.optim.Adadelta(groups, weight_decay=1e-4)
    return torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
