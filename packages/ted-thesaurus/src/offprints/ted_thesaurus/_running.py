"""What the commands that run a model share: sizing it up, loading it, and showing progress."""

from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError

from ._options import Loading

_CPU_SPEED = 1e11  # Operations a second, on a few cores.
_MOST_HOURS = 6


def load(name: str, loading: Loading, *, dtype: str, passes: int) -> tuple[Any, Any]:
    """A model and its tokenizer, unless passing so many tokens through it would take too long."""
    lm.silence_logs()
    trust, device = {"trust_remote_code": loading.trust_remote_code}, lm.best_device()
    tokenizer = lm.load_tokenizer(name, **trust)
    if device.type == "cpu" and not loading.ignore_size:
        hours = 2 * _weights(name, trust) * passes / _CPU_SPEED / 3600
        if hours > _MOST_HOURS:
            raise InputError(
                f"On a CPU this may take {hours:.0f} hours. Use fewer phrases, a lower --limit or "
                "--max-new-tokens, or add --ignore-size."
            )
    model: Any = lm.load_causal_lm(name, dtype=loading.dtype or dtype, **trust)
    return model.to(device), tokenizer


def _weights(name: str, trust: dict[str, bool]) -> int:
    try:
        return lm.meta_causal_lm(name, **trust).num_parameters()
    except InputError:  # An adapter has no outline. Any other trouble shows when it is loaded.
        return 0
