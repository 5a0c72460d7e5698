"""The largest sizes that the functions and the flags take."""

from offprints.shared.lm.options import MOST_WORKERS
from offprints.shared.validate import check_counts, check_limit

MOST = {
    "batch_size": 10**5,
    "max_length": 10**7,
    "max_new_tokens": 10**6,
    "retries": 100,
    "workers": MOST_WORKERS,
}


def check_sizes(**sizes: int | None) -> None:
    """Refuse any that is given, and is no whole number from 1 to its limit."""
    for name, size in sizes.items():
        if size is not None:
            check_counts(**{name: size})
            check_limit(f"`{name}`", size, MOST[name])
