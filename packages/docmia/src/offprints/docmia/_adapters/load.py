"""Loading a user's model and processor."""

from dataclasses import replace
from typing import Any

from transformers import AutoProcessor

from offprints.shared.errors import InputError, first_line
from offprints.shared.lm import Checkpoint
from offprints.shared.lm.options import LoadOptions


def open_checkpoint(name: str, loading: LoadOptions | None = None) -> Checkpoint:
    """The files of an image-to-text model, or of an adapter on one, to be loaded in float32."""
    loading = replace(loading or LoadOptions(), dtype="float32")
    return Checkpoint(name, loading, package="docmia", kind="image-text")


def load_processor(name: str, *, one_tile: bool = False, trust_remote_code: bool = False) -> Any:
    """A model's processor. With `one_tile`, SmolVLM sees each page as one tile, unsplit."""
    try:
        processor: Any = AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:  # A trainer's checkpoint often lacks one.
        raise InputError(
            f"Cannot load a processor from {name!r}: {first_line(error).split('. ')[0]}. If none "
            "was saved with the model, give the base model as --processor."
        ) from error
    if one_tile:
        images = getattr(processor, "image_processor", None)
        if images is None or not hasattr(images, "max_image_size"):
            raise InputError(f"{name} does not cut pages into tiles. Leave --one-tile out.")
        images.do_image_splitting = False
        images.size.longest_edge = images.max_image_size["longest_edge"]
    return processor
