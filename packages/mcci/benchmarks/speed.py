"""What the defence costs: the spectrum beside SciPy's, and all else beside the plain model.

It needs no data, as the times do not depend on what the images show.
"""

import argparse
import itertools
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import timm
import torch
from PIL import Image
from scipy import fft
from sklearn.datasets import load_sample_image
from torch.profiler import ProfilerActivity, profile

from offprints.mcci import MCCI, find_suspects, fit, poison, read_images, spectrum
from offprints.mcci._adapters.backbones import small_cnn
from offprints.mcci._math.spectrum import _basis
from offprints.shared.cli.report import Table, print_tables


def race(*calls, rounds):
    """Each call's least time in milliseconds. They take turns, so that a drift hits all alike."""
    best = [np.inf] * len(calls)
    for _, (number, call) in itertools.product(range(rounds), enumerate(calls)):
        start = time.perf_counter()
        call()
        best[number] = min(best[number], 1000 * (time.perf_counter() - start))
    return best


def peak(call):
    """The most MiB that the call's tensors and arrays hold at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    tensors = max(
        np.cumsum([0, *(event.nbytes() for event in events if event.name() == "[memory]")])
    )
    tracemalloc.start()
    call()
    arrays = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{max(tensors, arrays) / 2**20:.1f}"


def noise(count, side):
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8)


def spectra(side):
    images, basis = noise(128, side).float(), _basis(side).float()
    calls = (
        lambda: np.array([[fft.dctn(c, norm="ortho") for c in image] for image in images.numpy()]),
        lambda: (basis @ images @ basis.T).numpy(),
        lambda: spectrum(images).numpy(),
    )
    for call in calls[:2]:
        np.testing.assert_allclose(calls[2](), call(), rtol=1e-4, atol=0.02)
    times = race(*calls, rounds=100 if side == 32 else 4)
    ratios = (f"{duration / times[2]:.2f}" for duration in times[:2])
    return (
        side,
        *(f"{duration:.2f}" for duration in times),
        ", ".join(ratios),
        ", ".join(map(peak, calls)),
    )


def training():
    images, labels = noise(512, 32), torch.arange(512) % 10
    for name, build, count in (("small CNN", small_cnn, 512), ("ResNet-18", resnet, 128)):
        kinds = ("none", "matched", "mlp", "conv")
        models = [MCCI(build(), num_classes=10, image_size=32, indicator=kind) for kind in kinds]
        calls = [lambda m=m, n=count: fit(m, images[:n], labels[:n], epochs=2) for m in models]
        plain, *others = race(*calls, rounds=2)
        yield name, f"{plain / count / 2:.2f}", *(f"{duration / plain:.2f}" for duration in others)


def resnet(num_classes=0):
    return timm.create_model("resnet18", num_classes=num_classes)


@torch.no_grad()
def inference(side, count):
    images, plain = noise(count, side) / 255, resnet(10).eval()
    model = MCCI(resnet(), num_classes=10, image_size=side, indicator="conv").eval()
    exported = model.export(images[:1], reference="mean-spectrum")
    torch.testing.assert_close(exported(images), model(images, indicated_by=images[:1]))
    calls = lambda: plain((images - 0.5) / 0.25), lambda: exported(images), lambda: model(images)
    base, *others = race(*calls, rounds=8)
    times = (f"{duration / base:.2f}" for duration in others)
    return side, f"{base / count:.2f}", *times, ", ".join(map(peak, calls))


def search(count, side):
    images, labels, planted = poison(
        noise(count, side), torch.arange(count) % 10, "blend", target=0
    )
    start = time.perf_counter()
    flagged = find_suspects(images, labels).flagged
    seconds = f"{time.perf_counter() - start:.2f}"
    assert (flagged != planted).sum() <= 0.001 * count
    mistakes = f"{int((planted & ~flagged).sum())}, {int((flagged & ~planted).sum())}"
    return f"{count:,} of side {side}", seconds, mistakes


def reading(count, size):
    """`read_images` on a folder of JPEGs, beside a loop that decodes and resizes each in full."""
    photograph = np.array(Image.fromarray(load_sample_image("china.jpg")).resize(size))
    grain = np.random.default_rng(0).integers(4, size=photograph.shape, dtype=np.uint8)
    side = min(*size, 224)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(number % 2), f"{number}.jpg") for number in range(count)]
        for path in paths[:2]:
            path.parent.mkdir()
            Image.fromarray(photograph ^ grain).save(path, quality=90)
        for path in paths[2:]:
            path.hardlink_to(paths[0])
        calls = (
            lambda: [np.array(Image.open(x).convert("RGB").resize((side, side))) for x in paths],
            lambda: read_images(folder),
        )
        plain, ours = (duration / count for duration in race(*calls, rounds=1))
    return (
        f"{count:,} of {size[0]} by {size[1]}",
        f"{plain:.2f}",
        f"{ours:.2f}",
        f"{plain / ours:.1f}",
    )


class NoisePictures:
    """Labelled pictures of side 224, each made when it is asked for."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(256, size=(224, 224, 3), dtype=np.uint8)
        return Image.fromarray(pixels), index % 10


def memory(count):
    """The most memory that reading and searching add, without the pages of files. For Linux."""

    def private():
        info = psutil.Process().memory_info()
        return (info.rss - info.shared) / 2**20

    seen = [private()]
    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(find_suspects, NoisePictures(count))
        while wait([searching], 0.02).not_done:
            seen.append(private())
    assert not searching.result().alarm
    return f"{count:,}", f"{count * 3 * 224**2 / 2**20:,.0f}", f"{max(seen) - seen[0]:,.0f}"


TABLES = {
    "memory": lambda: Table(
        ("Images of side 224", "Their MiB", "Added MiB"), [memory(10_000)], title="find_suspects"
    ),
    "spectrum": lambda: Table(
        ("Side", "SciPy by channel, ms", "Matrix products", "Ours", "Times as fast", "Peak MiB"),
        list(map(spectra, (32, 64, 96, 224))),
        title="The spectra of 128 images",
    ),
    "training": lambda: Table(
        ("Backbone", "Plain, ms an image and epoch", "matched", "mlp", "conv"),
        list(training()),
        title="Two epochs of `fit` at side 32, with calibration, as multiples of plain training",
    ),
    "inference": lambda: Table(
        ("Side", "Plain, ms an image", "Exported", "Both branches", "Peak MiB"),
        [inference(32, 128), inference(224, 8)],
        title="Inference with ResNet-18, as multiples of timm's own classifier",
    ),
    "search": lambda: Table(
        ("Images", "Seconds", "Missed, wrongly flagged"),
        [search(5000, 32), search(50_000, 32), search(1000, 224)],
        title="find_suspects",
    ),
    "reading": lambda: Table(
        ("JPEG files", "Pillow, ms an image", "Ours", "Times as fast"),
        [reading(5000, (32, 32)), reading(500, (500, 375)), reading(100, (4032, 3024))],
        title="read_images",
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name in parser.parse_args().only:
        print_tables([TABLES[name]()])


if __name__ == "__main__":
    main()
