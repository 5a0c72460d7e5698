"""The models and images that the benchmarks measure."""

import csv
import io

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.fx.experimental.optimization import fuse


class Folded(nn.Module):
    """A network on [0, 1] pixels, with batch norm folded and channels last, for all methods."""

    def __init__(self, network, mean, std):
        super().__init__()
        self.network = fuse(network.eval()).to(memory_format=torch.channels_last)
        self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        self.eval().requires_grad_(False)

    def forward(self, images):
        images = (images - self.mean) / self.std
        return self.network(images.contiguous(memory_format=torch.channels_last))


def resnet18():
    network = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    return Folded(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])


def as_tensor(picture):
    return torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1).contiguous() / 255


def photos(data, model, side=112):
    """The photos that the model still gets right at this size, by name, in the list's order."""
    folder, kept = data / "imagenet-cc-photos", {}
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            with Image.open(folder / row["file"]) as picture:
                image = as_tensor(picture.resize((side, side), Image.Resampling.BICUBIC))
            if model(image[None]).argmax() == int(row["label"]):
                kept[row["file"]] = image
    return kept


def linear(seed, shape=(3, 32, 32), classes=10):
    """Random weights and an image, with a boundary so near that the box plays no part."""
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(classes, *shape, generator=generator).flatten(1)
    weights /= weights.shape[1] ** 0.5
    image = 0.3 + 0.4 * torch.rand(shape, generator=generator)
    return (lambda images: images.flatten(1) @ weights.T), image, weights


def cifar(data, split):
    with np.load(data / "cifar10-small" / "cifar10_small.npz") as file:
        jpeg, ends, labels = (file[f"{split}_{name}"] for name in ("jpeg", "offsets", "labels"))
    files = np.split(jpeg, ends[1:-1])
    images = torch.stack([as_tensor(Image.open(io.BytesIO(file))) for file in files])
    return images, torch.from_numpy(labels).long()


def mosaics(images, labels):
    """Each four images as one of 64 × 64, with its labels."""
    tiles = images.view(-1, 2, 2, 3, 32, 32).permute(0, 3, 1, 4, 2, 5)
    return tiles.reshape(-1, 3, 64, 64), labels.view(-1, 4)


def small_network(data, path, *, multilabel):
    """Four convolutions, trained once and kept at `path`. The multi-label one sees mosaics."""
    torch.manual_seed(0)
    layers = []
    for before, after, stride in ((3, 16, 2), (16, 32, 1), (32, 48, 2), (48, 64, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    pool = nn.AdaptiveMaxPool2d(1) if multilabel else nn.AdaptiveAvgPool2d(1)
    network = nn.Sequential(*layers, nn.Conv2d(64, 10, 1), pool, nn.Flatten())
    if not path.exists():
        _train(network, *cifar(data, "train"), multilabel)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(network.state_dict(), path)
    network.load_state_dict(load_file(path))
    return Folded(network, [0.5], [0.25])


def _train(network, images, labels, multilabel, epochs=8, batch=96):
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    steps = epochs * (len(images) // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(batch):
            inputs = (images[rows] - 0.5) / 0.25
            inputs = inputs.flip(-1) if torch.rand(()) < 0.5 else inputs
            if multilabel:
                inputs, present = mosaics(inputs, labels[rows])
                wanted = F.one_hot(present, 10).amax(1).float()
                loss = F.binary_cross_entropy_with_logits(network(inputs), wanted)
            else:
                loss = F.cross_entropy(network(inputs), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
