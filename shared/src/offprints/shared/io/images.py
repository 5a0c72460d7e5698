"""Users' pictures, read as a viewer shows them."""

import base64
import io
from dataclasses import dataclass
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


def is_image_file(path: Path) -> bool:
    """Whether the suffix is that of a picture that can be read."""
    return path.suffix.lower() in _SUFFIXES


def find_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures under a folder at any depth, and its other files, both in order.

    Hidden files and folders, and those that a desktop adds, such as Thumbs.db, are in neither list.
    """
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder. Give the one that holds the images.")
    files = files_under(folder)
    pictures = [path for path in files if is_image_file(path)]
    if not pictures:
        raise InputError(f"{folder}: it holds no images. They may be {', '.join(_FORMATS)}.")
    return pictures, [path for path in files if not is_image_file(path)]


def read_image(
    source: Path | bytes, *, where: str | None = None, min_side: int | None = None
) -> Image.Image:
    """A picture in 8-bit RGB, turned as its EXIF says, with what is transparent laid on white.

    Args:
        source: A file, or its bytes.
        where: What messages call it. By default its path.
        min_side: Lets a large JPEG be decoded at a half to an eighth of its size, which is several
            times as fast, as long as both sides keep this many pixels.
    """
    where = where or str(source)
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            if min_side:
                stored.draft(None, (min_side, min_side))
            image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError as error:
        raise InputError(f"{where}: this is no image. Remove it, or save it as PNG.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or first_line(error).rstrip(".")
        raise InputError(f"{where}: it cannot be read ({reason}). Remove or replace it.") from error
    if image.mode in ("I", "F") and stored.format != "PPM":
        raise InputError(f"{where}: 32-bit values have no agreed range. Save it with 8 or 16 bits.")
    return as_viewed(image)


@dataclass(frozen=True)
class StoredImage:
    """A picture that is not decoded yet.

    Attributes:
        source: Its file, its file's bytes, or the user's own Pillow image.
        where: Its place, for messages.
    """

    source: Path | bytes | Image.Image
    where: str

    def read(self, *, min_side: int | None = None) -> Image.Image:
        """Decode it, as `read_image` does."""
        if not isinstance(self.source, Image.Image):
            return read_image(self.source, where=self.where, min_side=min_side)
        try:
            return as_viewed(self.source)
        except OSError as error:
            raise InputError(f"{self.where}: it cannot be read ({error}).") from error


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
