"""Users' pictures, read as a viewer shows them."""

import base64
import io
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InputError, first_line
from .folders import files_under

# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif"),
}


def find_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures under a folder at any depth, and its other files, both in order.

    Hidden files and folders, and those that a desktop adds, such as Thumbs.db, are in neither list.
    """
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder. Give the one that holds the images.")
    files = files_under(folder)
    pictures = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not pictures:
        raise InputError(f"{folder}: it holds no images. They may be {', '.join(_FORMATS)}.")
    return pictures, [path for path in files if path.suffix.lower() not in _SUFFIXES]


def read_image(path: Path) -> Image.Image:
    """A picture in 8-bit RGB, turned as its EXIF says, with what is transparent laid on white."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: this is no image. Remove it, or save it as PNG.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or first_line(error).rstrip(".")
        raise InputError(f"{path}: it cannot be read ({reason}). Remove or replace it.") from error
    if image.mode in ("I", "F") and stored.format != "PPM":
        raise InputError(f"{path}: 32-bit values have no agreed range. Save it with 8 or 16 bits.")
    return as_viewed(image)


def as_viewed(image: Image.Image) -> Image.Image:
    """In 8-bit RGB, with what is transparent laid on white."""
    if image.mode.startswith("I"):  # `convert` would clip 16 bits at 255, and show white.
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def data_uri(image: Image.Image) -> str:
    """A picture as the `src` of an `<img>`, so that a page stays one file."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
