"""Which Transformers class a checkpoint is, and which of its parts read text."""

from typing import Any, Literal

import transformers
from torch import nn

from .model_info import unwrap_model

Kind = Literal[
    "causal",
    "generative",
    "image-text",
    "classifier",
    "encoder",
    "image-classifier",
    "image-encoder",
]

KIND_NAMES: dict[Kind, str] = {
    "causal": "a causal language model",
    "generative": "a language model",
    "image-text": "a model that reads images and text",
    "classifier": "a sequence classifier",
    "encoder": "a text encoder",
    "image-classifier": "an image classifier",
    "image-encoder": "an image model",
}


def auto_class(config: Any, kind: Kind, *, text_only: bool = False) -> Any:
    """The class that loads a checkpoint whole.

    Args:
        config: The checkpoint's.
        kind: "generative" is "causal" or an encoder-decoder. A multimodal decoder is both.
        text_only: Leave out the parts for images and audio, where Transformers can.
    """
    fixed = {
        "classifier": transformers.AutoModelForSequenceClassification,
        "encoder": transformers.AutoModel,
        "image-classifier": transformers.AutoModelForImageClassification,
        "image-encoder": transformers.AutoModel,
        "image-text": transformers.AutoModelForImageTextToText,
    }
    if kind in fixed:
        return fixed[kind]
    if config.is_encoder_decoder and kind == "generative":
        return transformers.AutoModelForSeq2SeqLM
    causal: Any = transformers.AutoModelForCausalLM
    causal_class: Any = causal._model_mapping.get(type(config), None)
    is_causal = causal_class and (
        text_only or causal_class.__name__ in (config.architectures or ())
    )
    if is_causal or config.is_encoder_decoder:
        return causal
    multimodal = (transformers.AutoModelForImageTextToText, transformers.AutoModelForMultimodalLM)
    return next((auto for auto in multimodal if type(config) in auto._model_mapping), causal)


def text_decoder(model: Any) -> nn.Module:
    """The layers that read text: all of a language model, or that part of a multimodal one."""
    bare = unwrap_model(model)
    return bare if bare.config.get_text_config() is bare.config else bare.get_decoder()


def freeze_other_modalities(model: Any) -> None:
    """Leave the parts for images and audio out of training on text, which never reaches them."""
    parts = filter(None, (text_decoder(model), unwrap_model(model).get_output_embeddings()))
    reached = {weight for part in parts for weight in part.parameters()}
    for weight in unwrap_model(model).parameters():
        if weight not in reached:
            weight.requires_grad_(False)
