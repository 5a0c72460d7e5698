"""Loading a user's model and processor."""

from typing import Any

from transformers import AutoModelForImageTextToText, AutoProcessor

from offprints.shared.errors import InputError
from offprints.shared.lm import base_model_name, best_device, load_errors


def load_model(name: str, *, trust_remote_code: bool = False) -> Any:
    """An image-to-text model in float32, or one with the LoRA adapter in that folder."""
    base_model_name(name, package="docmia")  # Transformers loads an adapter itself, if it can.
    auto: Any = AutoModelForImageTextToText
    with load_errors(name):
        model, report = auto.from_pretrained(
            name, dtype="float32", trust_remote_code=trust_remote_code, output_loading_info=True
        )
    if report["missing_keys"]:  # Transformers would fill them at random and carry on.
        raise InputError(f"{name} has no weights for {min(report['missing_keys'])}. Save it whole.")
    return model.to(best_device())


def load_processor(name: str, *, one_tile: bool = False, trust_remote_code: bool = False) -> Any:
    """A model's processor. With `one_tile`, SmolVLM sees each page as one tile, unsplit."""
    with load_errors(name):
        processor: Any = AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
    if one_tile:
        images = getattr(processor, "image_processor", None)
        if images is None or not hasattr(images, "max_image_size"):
            raise InputError(f"{name} does not cut pages into tiles. Leave --one-tile out.")
        images.do_image_splitting = False
        images.size.longest_edge = images.max_image_size["longest_edge"]
    return processor
