"""Images from folders, data sets and Parquet, of any size."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from offprints.mcci import find_suspects, fit, poison, read_images
from offprints.mcci._cli.app import main
from offprints.mcci._method.config import TrainConfig
from offprints.mcci._method.trainer import Trainer
from offprints.shared.errors import InputError
from testkit.commands import invoke

NAMES = ["cat", "dog", "eel"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pictures(images):
    return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]


@pytest.fixture(scope="module")
def stamped(scenes):
    images, labels, planted = poison(*scenes(150), "badnets", target=1)
    order = labels.argsort(stable=True)  # As a folder lists them.
    return images[order], labels[order], planted[order]


@pytest.mark.parametrize("kind", ["folder", "ImageFolder", "Dataset", "parquet", "csv", "pairs"])
def test_each_source_gives_what_its_pixels_do(kind, stamped):
    images, labels, planted = stamped
    names = [NAMES[label] for label in labels]
    paths = [Path("images", name, f"{number:03}.png") for number, name in enumerate(names)]
    for path, picture in zip(paths, pictures(images), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    data = datasets.Dataset.from_dict({"image": pictures(images), "label": names})
    data.to_parquet("parquet.parquet")
    Path("csv.csv").write_text("\n".join(["image,label", *map("{},{}".format, paths, names)]))
    source = {
        "folder": "images",
        "ImageFolder": ImageFolder("images"),
        "Dataset": data,
        "pairs": list(zip(pictures(images), names, strict=True)),
    }.get(kind, f"{kind}.{kind}")
    found = read_images(source)
    assert torch.equal(found.pixels, images) and torch.equal(found.labels, labels)
    assert found.classes == NAMES and found.corners is None
    suspects = find_suspects(source)
    assert suspects.classes[suspects.target] == "dog" and torch.equal(suspects.flagged, planted)


def test_labels_are_names_or_numbers_that_stay_themselves(stamped, tiny):
    images, labels, _ = stamped
    expected = fit(tiny(), images, labels, epochs=1)
    assert fit(tiny(), images, np.array(NAMES)[labels], epochs=1) == expected
    assert fit(tiny(), pictures(images), labels, epochs=1) == expected
    data = datasets.Dataset.from_dict({"image": pictures(images), "label": (2 * labels).tolist()})
    assert find_suspects(data).target == 2
    with pytest.raises(InputError, match="holds 4"):
        fit(tiny(), data)
    with pytest.raises(InputError, match="No image has a label"):
        find_suspects(data.remove_columns("label"))
    with pytest.raises(InputError, match="Give `labels`"):
        find_suspects(images)


def test_the_commands_read_parquet_and_notice_other_labels(stamped):
    images, labels, _ = stamped
    data = datasets.Dataset.from_dict({"image": pictures(images), "label": labels.tolist()})
    data.cast_column("label", datasets.ClassLabel(names=NAMES[::-1])).to_parquet("data.parquet")
    train = "train", "data.parquet", "--out", "run", "--epochs", 1
    assert json.loads(invoke(main, *train, "--json").out)["data"]["classes"] == NAMES[::-1]
    assert "get their label" in invoke(main, "predict", "data.parquet", "--model", "run").out
    data.cast_column("label", datasets.ClassLabel(names=NAMES)).to_parquet("data.parquet")
    invoke(main, *train).assert_refused("other images or options")


def of_mixed_sizes(count, patched):
    """Smooth pictures of many sizes. The first few have a patch 4 pixels from a corner."""
    random = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8))
        pixels = np.array(coarse.resize(random.integers(40, 90, 2).tolist()))
        if number < patched:
            pixels[-12:-4, 4:12] = (np.indices((8, 8)) // 2).sum(0)[..., None] % 2 * 255
        yield Image.fromarray(pixels), 2 if number < patched else number % 3


def test_a_corner_patch_is_found_and_taken_off_the_backbone_at_mixed_sizes(tiny):
    assert find_suspects(list(of_mixed_sizes(240, 0))).verdict == "passed"
    data, planted = (
        read_images(list(of_mixed_sizes(240, 24)), image_size=16),
        torch.arange(240) < 24,
    )
    assert not find_suspects(data.pixels, data.labels).alarm
    assert torch.equal(find_suspects(data).flagged, planted)
    trainer = Trainer(tiny(), data, None, TrainConfig())
    assert torch.equal(trainer.indications[:, 2] > 0, planted)


def test_the_last_few_corner_patches_are_found_after_the_spectrum_took_the_rest():
    pictures = list(of_mixed_sizes(240, 24))
    data, planted = read_images(pictures, image_size=16), torch.arange(240) < 24
    pixels = data.pixels.clone()
    pixels[:22, :, 6:10, 6:10] = torch.from_numpy(np.indices((4, 4)).sum(0) % 2 * 255)
    assert find_suspects(pixels, data.labels).flagged[:24].sum() == 22
    assert torch.equal(find_suspects(replace(data, pixels=pixels)).flagged, planted)


def test_a_large_jpeg_is_decoded_small_and_reads_as_its_png_does(scenes):
    (picture,) = pictures(scenes(1, side=1800)[0])
    picture.save("a.jpg", quality=95)
    Image.open("a.jpg").save("b.png", compress_level=0)
    found = read_images([("a.jpg", 0), ("b.png", 1)], image_size=64)
    for first, second in (found.pixels.int(), found.corners.int()):
        assert (first - second).abs().float().mean() < 1
    reduced = np.asarray(Image.open("b.png").reduce(4))
    assert np.array_equal(found.corners[1, :, -64:, :64].permute(1, 2, 0), reduced[-64:, :64])


@pytest.mark.parametrize("suffix", ["jpg", "bmp"])
def test_photos_of_all_sizes_show_a_corner_at_one_scale(suffix):
    sides = 400, 1000, 1000, 1000, 1900
    for side in sides:
        picture = Image.new("RGB", (side, side))
        picture.paste("white", (0, 0, 32, 32))
        picture.save(f"{side}.{suffix}")
    corners = read_images([(f"{side}.{suffix}", side) for side in sides]).corners
    assert (corners[:, 0] > 127).sum(dim=(1, 2)).tolist() == [16 * 16] * 5


@pytest.mark.skipif(not psutil.LINUX, reason="it reads Linux's list of mapped files")
def test_the_pixels_lie_in_a_file_for_which_there_must_be_room(stamped, monkeypatch):
    source = list(zip(pictures(stamped[0]), stamped[1], strict=True))
    found = read_images(source)
    start = f"{found.pixels.data_ptr():x}-"
    maps = psutil.Process().memory_maps(grouped=False)
    assert [entry.perms for entry in maps if entry.addr.startswith(start)] == ["rw-s"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="TMPDIR"):
        read_images(source)
