"""A step of MixCPTTrainer beside stock SFTTrainer. Run it with `python -m testkit.gpu mixcpt`.

Ours also runs a teacher. With `alpha=1` it has none, and computes the same loss as stock.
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
    rows = [{"text": random_text(size, length - 1, generator)} for _ in range(count * STEPS)]
    options = {"per_device_train_batch_size": count, "num_train_epochs": 1, "max_length": length}
    case = f"{count} × {length} tokens" + ", LoRA" * lora
    theirs = train(SFTTrainer, SFTConfig, size, rows, options, lora=lora)
    ours = train(MixCPTTrainer, MixCPTConfig, size, rows, options, lora=lora)
    yield compare_steps(case, "SFTTrainer", theirs, ours, same=())
    if not lora:
        plain = train(MixCPTTrainer, MixCPTConfig, size, rows, options | {"alpha": 1})
        yield compare_steps(f"{case}, no teacher", "SFTTrainer", theirs, plain)
