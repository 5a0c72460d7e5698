"""A step of BMCTrainer beside stock DPOTrainer. Run it with `python -m testkit.gpu bmc-trl`."""

from offprints.bmc_trl import BMCTrainer
from testkit.gpu.training import compare_pair_steps, pair_cases


def measure(size):
    """The first case alone: the others differ in layout, which is the same as chipo-trl's."""
    first = dict([next(iter(pair_cases(size).items()))])
    return compare_pair_steps(BMCTrainer, {"delta": 0}, size, first)
