"""Load a local model by name, whether it is a decoder or an encoder-decoder."""

from typing import Any

from offprints.shared import lm
from offprints.shared.errors import require_extra
from offprints.shared.lm.options import LoadOptions

from .local_model import LocalModel

PACKAGE = "prefmanip"


def load_local(name: str, loading: LoadOptions, **options: Any) -> LocalModel:
    """A causal model, an encoder-decoder such as flan-t5, or a LoRA adapter on either."""
    require_extra("torch", "transformers", "psutil", package=PACKAGE, extra="hf")
    lm.silence_logs()
    return LocalModel(*lm.load_model(name, loading, package=PACKAGE, kind="generative"), **options)
