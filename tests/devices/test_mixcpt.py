from functools import partial

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer
from testkit.tiny import tiny_pairs
from testkit.training import update


def test_the_update(assert_as_on_cpu):
    texts = [{"text": row["prompt"] + row["chosen"]} for row in tiny_pairs()]
    assert_as_on_cpu(partial(update, MixCPTTrainer, MixCPTConfig, data=texts))
