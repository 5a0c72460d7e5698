"""Count what a training step would take on CUDA, for stock DPOTrainer's rows and for ours.

The layers of a model of Llama-3.2-1B's shape run in bfloat16 on the meta device: the reference's
forward pass, and the policy's forward and backward passes. Attention and the LM head are counted by
formula, and only in FLOPs. The head and the optimiser are the same kernels on both sides.
"""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers import AttentionInterface, AutoModel, LlamaConfig
from trl.trainer.dpo_trainer import DataCollatorForPreference

from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.trainer.pair_layout import packed_layout

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
MULTIPLE = 128  # What TRL's default pads to on an H100.


class ByteCounter(TorchDispatchMode):
    """Adds up what each kernel reads and writes."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and "_unsafe_view" not in str(operator):
            tensors = (x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor))
            self.total += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return result


def skip_attention(_module, query, key, value, *_, **__):
    return (query + (key + value)[:, :1]).transpose(1, 2), None


def work(model, rows, width, *, is_masked, scored):
    """The FLOPs and the layers' bytes for a grid of tokens, of which `scored` reach the head."""
    config = model.config
    states = torch.empty(rows, width, config.hidden_size, device="meta", dtype=model.dtype)
    with FlopCounterMode(display=False) as flops, ByteCounter() as moved:
        with torch.no_grad():
            model(inputs_embeds=states, use_cache=False)
        model(inputs_embeds=states, use_cache=False).last_hidden_state.sum().backward()
    model.zero_grad()
    seen = rows * width**2 * (1 if is_masked else 0.5)
    # Two forward passes, and a backward pass that recomputes: 2.5 more, and 3 more for the head.
    attention = 4 * config.hidden_size * config.num_hidden_layers * seen * 4.5
    head = 2 * config.hidden_size * config.vocab_size * scored * 5
    return torch.tensor(
        [rows * width, flops.get_total_flops() + attention + head, moved.total]
    ).double()


def print_counts(rows, tokenizer_name, sizes=(1, 2, 8, 32), batches=4):
    tokenizer, table = lm.load_tokenizer(tokenizer_name), []
    AttentionInterface.register("skipped", skip_attention)
    with torch.device("meta"):
        config = LlamaConfig(**SHAPE, **HEADS)
        model = AutoModel.from_config(config, attn_implementation="skipped", dtype=torch.bfloat16)
    collate = DataCollatorForPreference(pad_token_id=0, pad_to_multiple_of=MULTIPLE)
    for size in sizes:
        stock, ours = torch.zeros(2, 3).double()
        for start in range(0, size * batches, size):
            batch = collate(
                [
                    {f"{name}_ids": tokenizer.encode(text) for name, text in row.items()}
                    for row in rows[start : start + size]
                ]
            )
            ids, scored = batch["input_ids"], batch["completion_mask"].sum().item()
            with mock.patch.object(torch.Tensor, "is_cpu", False):  # Price the layouts as on a GPU.
                inputs = packed_layout(
                    *(ids, batch["attention_mask"]),
                    token_cost=6 * config.hidden_size,
                    max_width=131072,
                    dtype=torch.bfloat16,
                    multiple_of=MULTIPLE,
                ).inputs
            is_masked = inputs["attention_mask"].ndim == 4
            stock += work(model, *ids.shape, is_masked=True, scored=scored) / batches
            ours += (
                work(model, *inputs["input_ids"].shape, is_masked=is_masked, scored=scored)
                / batches
            )
        cells = zip(stock.tolist(), ours.tolist(), (1, 1e12, 1e9), strict=True)
        table.append(
            [size, *(f"{a / unit:,.1f} / {b / unit:,.1f} = {a / b:.2f}" for a, b, unit in cells)]
        )
    title = "A step at Llama-3.2-1B's shape, counted: stock / ours"
    print_tables([Table(["pairs", "tokens", "TFLOP", "GB in the layers"], table, title)])
