"""The largest sizes that the functions and the flags take."""

from offprints.shared.validate import check_counts, check_limit

MOST = {
    "batch_size": 10**4,
    "block": 10**4,
    "budget": 10**7,
    "canaries": 10**3,
    "length": 10**4,
    "max_new_tokens": 10**6,
    "restarts": 10**4,
    "samples": 10**5,
    "top": 10**7,
}
_MOST_REQUESTS = 10**8


def check_sizes(**sizes: int) -> None:
    """Refuse any that is not a whole number from 1 to its limit."""
    check_counts(**sizes)
    for name, size in sizes.items():
        check_limit(f"`{name}`", size, MOST[name])


def check_work(trials: int, budget: int, samples: int) -> None:
    """Refuse sizes that are each within their limit, but absurd together."""
    check_limit("trials × (budget + samples)", trials * (budget + samples), _MOST_REQUESTS)
