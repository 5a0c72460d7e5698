"""The largest sizes that the choosers and the flags take."""

from offprints.shared.validate import check_int, check_limit

MOST = {"max_new_tokens": 10**6, "samples": 10**5}


def check_size(name: str, size: object) -> int:
    """The size, if it is a whole number from 1 to its limit."""
    count = check_int(name, size)
    check_limit(f"`{name}`", count, MOST[name])
    return count
