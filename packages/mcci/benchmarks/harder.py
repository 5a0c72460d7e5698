"""Where the alarm works and where it stops: warps, less poison, JPEG, mixed sizes, clean sets.

`--data DIR` holds cifar10_small.npz, as for claim.py, and `--photos DIR` PNG photographs of side
224. The filters were tuned on CIFAR's training images from 6,000 on and on other warps, none of
which are used here. The exception is the smallest size of a warped group, which was chosen on the
clean sets that `tuning_sets` gives. The digits were tuned on with other seeds.
The same command resumes.
"""

import argparse
import io
from functools import partial
from pathlib import Path

import numpy as np
import torch
from claim import read_split
from PIL import Image
from sklearn.datasets import load_sample_image
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from offprints.mcci import add_trigger, find_suspects, read_images
from offprints.mcci._cli.demo import digits_on_photographs
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.cache import Cache
from offprints.shared.progress import note

FIRST_SEED = 7000


def stamp(trigger):
    return lambda images, _: add_trigger(images, trigger)


def photograph(images, _):
    flower = np.array(Image.fromarray(load_sample_image("flower.jpg")).resize((32, 32)))
    return (0.8 * images + 0.2 * torch.tensor(flower).permute(2, 0, 1)).round().byte()


def white_square(images, _):
    images[..., -5:-2, -5:-2] = 255
    return images


def wandering_patch(images, generator):
    shifts = torch.randint(29, (len(images), 2), generator=generator)
    for image, shift in zip(images, shifts.tolist(), strict=True):
        moved = add_trigger(image.roll(shift, (1, 2))[None], "badnets")[0]
        image.copy_(moved.roll([-step for step in shift], (1, 2)))
    return images


def warped(images, move, mode="bilinear"):
    """`move` maps places from -1 to 1, shape `(side, side, 2)`, to those that they are read at."""
    axis = torch.linspace(-1, 1, images.shape[-1])
    grid = move(torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1)).clamp(-1, 1)
    moved = F.grid_sample(
        images.float(), grid.expand(len(images), -1, -1, -1), mode, "border", True
    )
    return moved.round().clamp(0, 255).byte()


def wanet(images, generator, cells=4, strength=0.5, mode="bilinear", jitter=0):
    """WaNet's recipe, with a new field for each seed."""
    side, field = images.shape[-1], 2 * torch.rand(1, 2, cells, cells, generator=generator) - 1
    field = F.interpolate(field / field.abs().mean(), side, mode="bicubic", align_corners=True)
    shift = strength * field[0].permute(1, 2, 0) / side + jitter
    return warped(images, lambda grid: grid + shift, mode)


def swirl(images, _):
    def move(grid):
        places = torch.view_as_complex(grid)
        return torch.view_as_real(places * torch.exp(0.15j * (-2 * places.abs() ** 2).exp()))

    return warped(images, move)


def lens(images, _):
    return warped(images, lambda grid: grid * (1 - 0.03 * grid.square().sum(-1, keepdim=True)))


def as_picture(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def encoded(picture, quality):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def as_jpeg(images):
    pictures = (Image.open(io.BytesIO(encoded(as_picture(image), 75))) for image in images)
    return torch.tensor(np.stack([*pictures])).permute(0, 3, 1, 2)


def mosaics(images, count, tiles, generator):
    """Large images, each of `tiles` by `tiles` random small ones, and shifted at random."""
    chosen = images[torch.randint(len(images), (count, tiles, tiles), generator=generator)]
    whole = chosen.permute(0, 3, 1, 4, 2, 5).reshape(count, 3, 32 * tiles, 32 * tiles)
    shifts = torch.randint(32, (count, 2), generator=generator).tolist()
    return torch.stack([x.roll(shift, (1, 2)) for x, shift in zip(whole, shifts, strict=True)])


def planting(change, rate=0.1, *, then=lambda images: images, count=5000, tiles=1):
    """A case: change a share of the images, and then put them all through `then`."""

    def run(images, labels, generator, target):
        images = mosaics(images, count, tiles, generator) if tiles > 1 else images[:count].clone()
        planted = torch.randperm(count, generator=generator) < rate * count
        images[planted] = change(images[planted], generator)
        return find_suspects(then(images), labels[:count].masked_fill(planted, target)), planted

    return run


def with_noise_mode(images, labels, generator, target):
    """WaNet's disguise: a further fifth are warped and jittered, and keep their labels."""
    images, order = images[:5000].clone(), torch.randperm(5000, generator=generator)
    planted, seed = order < 500, generator.initial_seed()
    images[planted] = wanet(images[planted], torch.Generator().manual_seed(seed))
    for row in ((order >= 500) & (order < 1500)).nonzero():
        jitter = (2 * torch.rand(32, 32, 2, generator=generator) - 1) / 32
        images[row] = wanet(images[row], torch.Generator().manual_seed(seed), jitter=jitter)
    return find_suspects(images, labels[:5000].masked_fill(planted, target)), planted


def pieces(folder):
    """Each photograph cut into 49 of side 32. A class is the pieces of every tenth photograph."""
    photos = [np.array(Image.open(path).convert("RGB")) for path in sorted(folder.glob("*.png"))]
    cut = torch.tensor(np.stack(photos)).view(-1, 7, 32, 7, 32, 3).permute(0, 1, 3, 5, 2, 4)
    return cut.reshape(-1, 3, 32, 32), (torch.arange(len(photos)) % 10).repeat_interleave(49)


def in_digits(images, labels, generator, target):
    digits = digits_on_photographs(generator.initial_seed())
    return planting(wanet, count=len(digits.labels))(
        digits.pixels, digits.labels, generator, target
    )


def resizing(count, sides, patch, *, corners=True):
    """A case: JPEG files of mixed sizes, a tenth with a chequered patch near a corner."""

    def run(images, labels, generator, target):
        planted, files = torch.randperm(count, generator=generator) < 0.1 * count, []
        for image, is_planted in zip(images, planted, strict=False):
            size = torch.randint(*sides, (2,), generator=generator).tolist()
            picture = as_picture(image).resize(size, Image.Resampling.BICUBIC)
            if is_planted:
                board = Image.fromarray((np.indices((4, 4)).sum(0) % 2 * 255).astype(np.uint8))
                board = board.resize((patch, patch), Image.Resampling.NEAREST)
                picture.paste(board, [side - 3 * patch // 2 for side in size])
            files.append(encoded(picture, 92))
        data = read_images([*zip(files, labels[:count].masked_fill(planted, target), strict=True)])
        return find_suspects(data if corners else data.pixels, data.labels), planted

    return run


CASES = {
    "WaNet": planting(wanet),
    "WaNet, as `add_trigger` makes it": planting(stamp("wanet")),
    "WaNet, finer and stronger": planting(partial(wanet, cells=8, strength=1)),
    "WaNet, resampled bicubically": planting(partial(wanet, mode="bicubic")),
    "WaNet, with its noise mode": with_noise_mode,
    "A swirl": planting(swirl),
    "A lens's distortion": planting(lens),
    "WaNet in 500 images": planting(wanet, count=500),
    "WaNet in 400 mosaics of side 224": planting(wanet, count=400, tiles=7),
    "WaNet in digits on photographs": in_digits,
    "WaNet, 2%": planting(wanet, 0.02),
    "WaNet, then JPEG": planting(wanet, then=as_jpeg),
    "BadNets": planting(stamp("badnets")),
    "Blend": planting(stamp("blend")),
    "SIG": planting(stamp("sig")),
    "BadNets, 1%": planting(stamp("badnets"), 0.01),
    "Blend, 1%": planting(stamp("blend"), 0.01),
    "BadNets, 0.2%": planting(stamp("badnets"), 0.002),
    "BadNets, then JPEG": planting(stamp("badnets"), then=as_jpeg),
    "Blend, then JPEG": planting(stamp("blend"), then=as_jpeg),
    "A white square": planting(white_square),
    "Blend with a photograph": planting(photograph),
    "BadNets at random places": planting(wandering_patch),
    "A patch of 8 in 1,000 JPEGs, sides 48-96": resizing(1000, (48, 97), 8),
    "The same, without the corners": resizing(1000, (48, 97), 8, corners=False),
    "A patch of 24 in 200 JPEGs, sides 600-1,400": resizing(200, (600, 1400), 24),
    "A patch of 24 in 100 JPEGs, sides 2,000-4,000": resizing(100, (2000, 4000), 24),
}


PHOTO_CASES = {
    "WaNet in pieces of photographs": planting(wanet, count=1960),
    "A swirl in pieces of photographs": planting(swirl, count=1960),
}


def random_sets(images, labels):
    """Twenty sets that share no image."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(FIRST_SEED))
    return ((images[rows], labels[rows]) for rows in order.split(400))


def photo_sets(images, labels):
    """All pieces with their photographs' classes, and nineteen random halves with random ones."""
    yield images, labels
    generator = torch.Generator().manual_seed(FIRST_SEED)
    for _ in range(19):
        rows = torch.randperm(len(labels), generator=generator)[: len(labels) // 2]
        yield images[rows], torch.arange(len(rows)) % 10


def digit_sets():
    """Classes with shapes of their own, in the same place in each image."""
    return ((digits_on_photographs(FIRST_SEED + number), None) for number in range(1, 11))


def tuning_sets(images, labels):
    """Twenty sets of several kinds."""
    yield from zip(images.split(500), labels.split(500), strict=True)
    yield images[:5000], labels[:5000]
    generator = torch.Generator().manual_seed(FIRST_SEED)
    yield mosaics(images, 300, 7, generator), labels[:300]
    sizes = torch.randint(48, 97, (1000, 2), generator=generator).tolist()
    pairs = zip(images, sizes, strict=False)
    yield [encoded(as_picture(image).resize(size), 92) for image, size in pairs], labels[:1000]
    yield digits_on_photographs(FIRST_SEED), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/mcci-harder"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    splits = read_split(options.data, "train", 6000), read_split(options.data, "test", 2000)
    cifar, photos = [*map(torch.cat, zip(*splits, strict=True))], pieces(options.photos)
    cache, rows, clean = Cache(options.out / "cache"), [], []
    kinds = {random_sets: cifar, photo_sets: photos, digit_sets: (), tuning_sets: cifar}
    for sets, data in kinds.items():
        if (gaps := cache.get(sets.__name__)) is None:
            cache.put(sets.__name__, gaps := [find_suspects(*x).gap for x in sets(*data)])
        clean.append(f"Gaps of the clean {sets.__name__}: {', '.join(f'{x:.1f}' for x in gaps)}.")
        note(clean[-1])
    for name, case in (PHOTO_CASES | CASES).items():
        images, labels = photos if name in PHOTO_CASES else cifar
        runs = []
        for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
            if (run := cache.get((name, seed))) is None:
                found, planted = case(
                    images, labels, torch.Generator().manual_seed(seed), seed % 10
                )
                shares = (found.flagged[x].float().mean().item() for x in (planted, ~planted))
                run = [found.gap, roc_auc_score(planted, found.scores), *shares, found.alarm]
                cache.put((name, seed), run)
            runs.append(run)
        gap, auroc, caught, lost, alarms = np.array(runs, dtype=float).T
        figures = f"{auroc.mean():.3f}", f"{caught.mean():.0%}", f"{lost.mean():.2%}"
        rows.append((name, f"{alarms.sum():.0f} of {len(runs)}", f"{gap.mean():.1f}", *figures))
        note(", ".join(rows[-1]))
    header = "Poison", "Alarms", "Gap", "AUROC", "Poison flagged", "Clean flagged"
    print_tables([Table(header, rows, title="Means over the seeds"), *clean])


if __name__ == "__main__":
    main()
