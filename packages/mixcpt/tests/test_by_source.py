"""The loss by source, against a dense one on each row alone; and rows that are too long."""

import copy
from collections import Counter

import pytest
import torch
from datasets import Dataset

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer
from offprints.mixcpt._math import chunked
from testkit.tiny import tiny_model
from testkit.training import assert_same, build, trained, weights

LENGTHS = {"domain": (9, 14, 5), "instructions": (6, 4), "general": (3,)}
ROWS = [
    {"input_ids": [3 + (length * n) % 23 for n in range(length)], "source": source}
    for source, lengths in LENGTHS.items()
    for length in lengths
]
BEST_FIT = {"packing": True, "max_length": 16}


def ours(model, folder, data=ROWS, **options):
    sizes = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6}
    options = {**sizes, "learning_rate": 0.05, **options}
    return build(MixCPTTrainer, MixCPTConfig, model, folder, data=data, **options)


def dense_loss(model, teacher, weight, direction="forward"):
    total = 0
    for row in ROWS:
        ids = torch.tensor([row["input_ids"]], device=model.device)
        log_p, log_q = (m(ids).logits[0, :-1].log_softmax(-1) for m in (model, teacher))
        if row["source"] == "domain":
            total -= log_p.gather(1, ids[0, 1:, None]).sum()
        else:
            first, second = log_q.detach(), log_p
            if direction == "reverse":
                first, second = second, first
            total += weight * (first.exp() * (first - second)).sum()
    return total / sum(len(row["input_ids"]) - 1 for row in ROWS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"general_weight": 1.5, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 6},
        {"kl_direction": "reverse"},
        BEST_FIT,
        {"padding_free": True, "max_length": None},
        {"teacher_cache": "cache"},
    ],
    ids=["padded", "accumulated", "reverse", "best-fit", "flat", "cached"],
)
def test_documents_get_next_token_loss_and_general_rows_the_divergence(
    options, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(chunked, "CPU_BUDGET", (1500, 900))
    monkeypatch.chdir(tmp_path)
    trainer = ours(tiny_model(), tmp_path, use_cpu=device == "cpu", **options)
    found, model = trained(trainer), tiny_model().to(device)
    teacher, weight = copy.deepcopy(model), options.get("general_weight", 4)
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(trainer.state.global_step):
        dense_loss(model, teacher, weight, options.get("kl_direction", "forward")).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert_same(found, weights(model))
    if not options:
        logs = trainer.evaluate(Dataset.from_list(ROWS))
        assert logs["eval_loss"] == pytest.approx(dense_loss(model, teacher, 4).item(), abs=1e-5)
        assert trainer.evaluate(Dataset.from_list(ROWS[:3]))["eval_teacher_kl"] > 1e-4


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (3, 6)),
        ({"packing": True, "packing_strategy": "wrapped", "max_length": 8}, (2, 8)),
        (BEST_FIT, (1, 14)),
        ({"padding_free": True, "max_length": None}, (1, 13)),
    ],
    ids=["padded", "wrapped", "best-fit", "flat"],
)
def test_the_teacher_reads_only_the_general_rows(options, shape, tmp_path):
    trainer, shapes = ours(tiny_model(), tmp_path, max_steps=2, **options), []
    embeddings = trainer.teacher_model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    trainer.train()
    assert shapes[-2:] == [shape] * 2


def test_a_stream_gets_the_same_loss(tmp_path):
    stream = ours(tiny_model(), tmp_path, Dataset.from_list(ROWS).to_iterable_dataset())
    assert_same(trained(stream), trained(ours(tiny_model(), tmp_path)))


def test_without_general_rows_every_token_is_distilled_with_no_swap(tmp_path):
    found, expected = (
        trained(ours(tiny_model(), tmp_path, ROWS[:3], **options))
        for options in ({}, {"alpha": 0.5, "kl_direction": "reverse"})
    )
    assert_same(found, expected, atol=0)
    with pytest.raises(ValueError, match="needs documents and general rows"):
        ours(tiny_model(), tmp_path, ROWS[:3], general_weight=2)
    with pytest.raises(ValueError, match="Keep one"):
        ours(tiny_model(), tmp_path, general_weight=2, swap=True)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"packing": True}, {"packing": True, "packing_strategy": "bfd_split"}],
    ids=["padded", "best-fit", "split"],
)
def test_each_token_of_a_long_row_is_predicted_once(options, is_stream, tmp_path):
    data = Dataset.from_list(ROWS).to_iterable_dataset() if is_stream else ROWS
    trainer, found = ours(tiny_model(), tmp_path, data, max_length=5, **options), Counter()
    for batch in trainer.get_train_dataloader():
        assert batch["input_ids"].shape[1] <= 5
        is_scored = batch["labels"][:, 1:] != -100
        parts = batch["input_ids"][:, :-1], batch["labels"][:, 1:], batch["is_general"][:, 1:]
        found.update(zip(*(part[is_scored].tolist() for part in parts), strict=True))
    assert found == Counter(
        (*row["input_ids"][n : n + 2], row["source"] != "domain")
        for row in ROWS
        for n in range(len(row["input_ids"]) - 1)
    )
