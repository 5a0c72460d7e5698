from functools import partial

from offprints.chipo_trl import ChiPOConfig, ChiPOTrainer
from testkit.training import update


def test_the_update(assert_as_on_cpu):
    assert_as_on_cpu(partial(update, ChiPOTrainer, ChiPOConfig))
