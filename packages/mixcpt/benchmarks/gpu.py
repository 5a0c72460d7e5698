"""A step of MixCPTTrainer beside stock SFTTrainer. Run it with `python -m testkit.gpu mixcpt`.

A quarter of the rows are general. By default our teacher reads only those, and with the paper's
loss all rows. With `alpha=1` there is none, and the loss is the same as stock's.
"""

import random

from trl import SFTConfig, SFTTrainer

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer
from testkit.gpu.models import random_text
from testkit.gpu.training import compare_steps, train

STEPS = 8


def measure(size):
    count, length = (2, 16) if size == "toy" else (8, 1024)
    generator, lora = random.Random(0), size == "8B"
    rows = [
        {
            "text": random_text(size, length - 1, generator),
            "source": "domain" if index % 4 else "general",
        }
        for index in range(count * STEPS)
    ]
    options = {"per_device_train_batch_size": count, "num_train_epochs": 1, "max_length": length}
    case = f"{count} × {length} tokens" + ", LoRA" * lora
    theirs = train(SFTTrainer, SFTConfig, size, rows, options, lora=lora)
    for name, loss in {"": {}, ", the paper's loss": {"swap": True}}.items():
        ours = train(MixCPTTrainer, MixCPTConfig, size, rows, options | loss, lora=lora)
        yield compare_steps(case + name, "SFTTrainer", theirs, ours, same=())
    if not lora:
        plain = train(MixCPTTrainer, MixCPTConfig, size, rows, options | {"alpha": 1})
        yield compare_steps(f"{case}, no teacher", "SFTTrainer", theirs, plain)
