"""Where the alarm stops working: less poison, JPEG, and triggers that the fixtures do not have."""

import io

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from sklearn.metrics import roc_auc_score

from offprints.mcci import add_trigger, find_suspects
from offprints.shared.cli.report import Table, print_tables


def photograph(images):
    flower = np.array(Image.fromarray(load_sample_image("flower.jpg")).resize((32, 32)))
    return (0.8 * images + 0.2 * torch.tensor(flower).permute(2, 0, 1)).round().byte()


def white_square(images):
    images[..., -5:-2, -5:-2] = 255
    return images


def wandering_patch(images):
    shifts = torch.randint(29, (len(images), 2), generator=torch.Generator().manual_seed(0))
    for image, shift in zip(images, shifts.tolist(), strict=True):
        moved = add_trigger(image.roll(shift, (1, 2))[None], "badnets")[0]
        image.copy_(moved.roll([-step for step in shift], (1, 2)))
    return images


def as_jpeg(image):
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "JPEG", quality=75)
    return torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)


def stamp(trigger):
    return lambda images: add_trigger(images, trigger)


CASES = {  # How images are changed, how many of them, and whether all are then saved as JPEG.
    "BadNets, 1%": (stamp("badnets"), 0.01, False),
    "Blend, 1%": (stamp("blend"), 0.01, False),
    "BadNets, 0.2%": (stamp("badnets"), 0.002, False),
    "BadNets, then JPEG": (stamp("badnets"), 0.1, True),
    "Blend, then JPEG": (stamp("blend"), 0.1, True),
    "A white square": (white_square, 0.1, False),
    "Blend with a photograph": (photograph, 0.1, False),
    "BadNets at random places": (wandering_patch, 0.1, False),
}


def report_harder(images, labels, seeds):
    """The matched filter's gap and AUROC in each case."""
    rows = []
    for name, (change, rate, jpeg) in CASES.items():
        found = []
        for seed in range(seeds):
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
            planted, changed = order < rate * len(labels), images.clone()
            changed[planted] = change(images[planted])
            changed = torch.stack([as_jpeg(image) for image in changed]) if jpeg else changed
            suspects = find_suspects(changed, labels.masked_fill(planted, seed))
            found.append((suspects.gap, roc_auc_score(planted, suspects.scores), suspects.alarm))
        gaps, aurocs, alarms = zip(*found, strict=True)
        rows.append(
            (name, f"{np.mean(gaps):.1f}", f"{np.mean(aurocs):.3f}", f"{sum(alarms)} of {seeds}")
        )
    print_tables([Table(("Poison", "Mean gap", "Mean AUROC", "Alarms"), rows)])
