"""A step of ChiPOTrainer beside stock DPOTrainer. Run it with `python -m testkit.gpu chipo-trl`."""

from offprints.chipo_trl import ChiPOTrainer
from testkit.gpu.training import compare_pair_steps, pair_cases


def measure(size):
    return compare_pair_steps(ChiPOTrainer, {"alpha": 0}, size, pair_cases(size))
