"""Clocks that wait for the card."""

import gc
import statistics
import time

import torch


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(action):
    """The seconds that one call takes, and its result."""
    began = now()
    found = action()
    return now() - began, found


def median_seconds(action, repeats):
    """After two calls that only warm up."""
    return statistics.median([timed(action)[0] for _ in range(repeats + 2)][2:])


def release():
    """Free what nothing refers to, and start to measure peak memory anew."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_gib():
    """The most that the card has held since `release`."""
    return round(torch.cuda.max_memory_allocated() / 2**30, 1)


def comparison(case, baseline, their_seconds, our_seconds, **more):
    """A row of the results."""
    return {
        "case": case,
        "baseline": baseline,
        "baseline_ms": round(1000 * their_seconds, 2),
        "ms": round(1000 * our_seconds, 2),
        "ratio": round(their_seconds / our_seconds, 2),
        **more,
    }
