from functools import partial

from offprints.bmc_trl import BMCConfig, BMCTrainer
from testkit.training import update


def test_the_update(assert_as_on_cpu):
    assert_as_on_cpu(partial(update, BMCTrainer, BMCConfig))
