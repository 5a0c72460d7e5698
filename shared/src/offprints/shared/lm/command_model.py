"""To be deleted once the packages import these from `lm`."""

from typing import Any

from . import checkpoint
from .load import silence_logs
from .time_limit import check_time as check_time


def load_model(name: str, loading: Any, *, package: str) -> tuple[Any, Any]:
    """`lm.load_model`, after `lm.silence_logs`."""
    silence_logs()
    return checkpoint.load_model(name, loading, package=package)
