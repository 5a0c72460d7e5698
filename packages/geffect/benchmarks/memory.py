"""The peak memory of unlearning all weights with AdamW, KL, the callback and a budget, on a CPU.

    python benchmarks/memory.py

The model has the proportions of Llama-3.2-1B, at a sixteenth of its size. What `offload` would move
from a GPU to the host goes into mapped files here, so the process's other memory is what a GPU
would hold. It is sampled every millisecond, on Linux.
"""

import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback

from offprints.geffect import GEffectCallback, UnlearningConfig, UnlearningTrainer
from offprints.geffect._method import offload
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables

WEIGHTS_AT_1B = 1.236e9
FORGET = [{"question": f"Who is number {n}?", "answer": "A printer."} for n in range(2)]
RETAIN = [{"question": f"What is item {n}?", "answer": "A platen."} for n in range(2)]


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def to_mapped_file(tensor):
    with tempfile.NamedTemporaryFile() as file:
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape).copy_(tensor.detach())


def unlearn(tokenizer, width, is_offloaded):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 15}
    config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **heads, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": 2, "per_device_train_batch_size": 1, "warmup_steps": 0}
        options |= {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 1}
        options |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        trainer = UnlearningTrainer(
            LlamaForCausalLM(config),
            UnlearningConfig(folder, offload=is_offloaded, **options),
            forget=FORGET,
            retain=RETAIN,
            processing_class=tokenizer,
            callbacks=[GEffectCallback(every=1, budget=100)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer.model.num_parameters()


def measure(is_offloaded):
    lm.silence_logs()
    offload.to_host, tokenizer = to_mapped_file, lm.load_tokenizer("EleutherAI/pythia-31m")
    unlearn(tokenizer, 16, is_offloaded)  # What is imported late is not counted.
    samples = [private_bytes()]

    def sample():
        while True:
            samples.append(private_bytes())
            time.sleep(0.001)

    threading.Thread(target=sample, daemon=True).start()
    count = unlearn(tokenizer, 480, is_offloaded)
    return count, (max(samples) - samples[0]) / count


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave the process.
    rows = []
    for is_offloaded in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            count, each = process.submit(measure, is_offloaded).result()
        rows.append([str(is_offloaded), f"{each:.1f}", f"{each * WEIGHTS_AT_1B / 2**30:.1f}"])
    header = ["offload", "bytes a weight", "GiB at 1.24B weights"]
    print_tables([Table(header, rows, title=f"Peak memory with {count / 1e6:.0f}M weights")])


if __name__ == "__main__":
    main()
