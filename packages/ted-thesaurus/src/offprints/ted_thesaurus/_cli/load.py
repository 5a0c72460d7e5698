"""Load the model under audit, unless the work would take too long."""

from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError

from .options import ModelFlags

_CPU_SPEED = 1e11  # Operations a second, on a few cores.
_MOST_HOURS = 6


def load_model(name: str, loading: ModelFlags, *, dtype: str, tokens: int) -> tuple[Any, Any]:
    """A model and its tokenizer. `tokens` estimates how many will pass through the model."""
    lm.silence_logs()
    trust, device = {"trust_remote_code": loading.trust_remote_code}, lm.best_device()
    tokenizer = lm.load_tokenizer(name, **trust)
    if device.type == "cpu" and not loading.ignore_size:
        hours = 2 * _count_parameters(name, trust) * tokens / _CPU_SPEED / 3600
        if hours > _MOST_HOURS:
            raise InputError(
                f"On a CPU this may take {hours:.0f} hours. Use fewer phrases, a lower --limit or "
                "--max-new-tokens, or add --ignore-size."
            )
    model: Any = lm.load_causal_lm(name, dtype=loading.dtype or dtype, **trust)
    return model.to(device), tokenizer


def _count_parameters(name: str, trust: dict[str, bool]) -> int:
    try:
        return lm.meta_causal_lm(name, **trust).num_parameters()
    except InputError:  # An adapter has no config. Other errors show when the model is loaded.
        return 0
