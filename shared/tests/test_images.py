import base64
import io
import random

import pytest
from PIL import Image

from offprints.shared.errors import InputError
from offprints.shared.io.images import data_uri, find_images, read_image


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("RGB", (1, 2, 3), "a.png", (1, 2, 3)),
        ("L", 77, "a.bmp", (77, 77, 77)),
        ("1", 1, "a.png", (255, 255, 255)),
        ("I;16", 77 * 257, "a.png", (77, 77, 77)),
        ("I;16", 77 * 257, "a.pgm", (77, 77, 77)),
        ("I;16B", 65535, "a.tif", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "a.png", (255, 255, 255)),
        ("LA", (0, 51), "a.png", (204, 204, 204)),
        ("CMYK", (255, 0, 0, 0), "a.tif", (0, 255, 255)),
        ("P", (9, 8, 7), "a.gif", (9, 8, 7)),
    ],
)
def test_every_mode_reads_as_a_viewer_shows_it(tmp_path, mode, colour, name, expected):
    Image.new(mode, (3, 2), colour).save(tmp_path / name)
    image = read_image(tmp_path / name)
    assert (image.mode, image.size, image.getpixel((0, 0))) == ("RGB", (3, 2), expected)


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    image, exif = Image.new("RGB", (3, 2)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0))
    exif[0x0112] = 6  # Shown a quarter turn clockwise.
    image.save(tmp_path / "a.png", exif=exif)
    turned = read_image(tmp_path / "a.png")
    assert (turned.size, turned.getpixel((1, 0))) == ((2, 3), (255, 0, 0))


def test_an_unreadable_file_is_named(tmp_path):
    noise = Image.frombytes("L", (64, 64), random.Random(0).randbytes(4096))
    noise.save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:2000])
    (tmp_path / "page.jpg").write_text("<html>")
    noise.convert("F").save(tmp_path / "depth.tif")
    problems = {"cut.png": "truncated", "page.jpg": "no image", "depth.tif": "32-bit"}
    for name, problem in (problems | {"gone.png": "No such file"}).items():
        with pytest.raises(InputError, match=f"{name}: .*{problem}"):
            read_image(tmp_path / name)


def test_finds_pictures_at_any_depth_and_leaves_litter_out(tmp_path):
    names = ["b/c/2.JPG", "a.png", "notes.txt", "b/._2.jpg", ".git/3.png", "__MACOSX/a.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "b/c")
    pictures, others = find_images(tmp_path)
    assert pictures == [tmp_path / name for name in ("a.png", "b/c/2.JPG", "link/2.JPG")]
    assert others == [tmp_path / "notes.txt"]


def test_a_folder_without_pictures_is_refused(tmp_path):
    with pytest.raises(InputError, match="no images"):
        find_images(tmp_path)
    with pytest.raises(InputError, match="no such folder"):
        find_images(tmp_path / "gone")


def test_a_data_uri_holds_the_same_pixels():
    image = Image.new("RGB", (2, 1), (1, 2, 3))
    head, body = data_uri(image).split(",")
    assert head == "data:image/png;base64"
    assert Image.open(io.BytesIO(base64.b64decode(body))).tobytes() == image.tobytes()
