"""Two ranks must do what one process does. Run as a script, this file is one rank.

The model has three heads, so sharding cuts the middle one in half.
"""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as portable
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from trl import SFTConfig, SFTTrainer

from offprints.adam_mini import AdamMini, plan, use_adam_mini
from offprints.adam_mini._method.shards import shard_like
from offprints.shared.errors import InputError
from testkit.ranks import run_two_ranks
from testkit.sharding import shard_on_cpu
from testkit.tiny import tiny_model, tiny_pairs
from testkit.training import assert_same, build

SETTINGS = {"lr": 0.02, "eps": 1e-5, "weight_decay": 0.1}
INPUTS = torch.randn(4, 4, 5, 12, generator=torch.Generator().manual_seed(0))
MODES = ["ddp", "fsdp2", "columns", "hybrid", "tensor", "triton", "in-backward"]
EXTENDED = {"int8": {"momentum": "int8"}, "muon": {"momentum": "int8", "hidden": "muon"}}
RESUMED = ["from-one-rank", "from-adamw", "broadcast"]


def network():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(12, 3, 7, dropout=0, batch_first=True)
    # One rank gets nothing of the last layer.
    return nn.Sequential(layer, nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 4), nn.Linear(4, 1))


def train(model, optimizer, steps, share=slice(None)):
    for step in steps:
        model(INPUTS[step, share].to(next(model.parameters()).dtype)).sub(
            1
        ).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(model):
    values = {name.removeprefix("module."): p.detach() for name, p in model.named_parameters()}
    return {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in values.items()}


def alone(steps=4, make=AdamMini):
    model = network()
    train(model, optimizer := make(model, **SETTINGS), range(steps))
    return model, optimizer


def adamw(model, **settings):
    return torch.optim.AdamW(model.parameters(), **settings)


def bundle(model, optimizer):
    return dict(zip(("model", "optim"), portable.get_state_dict(model, optimizer), strict=True))


def restore(model, optimizer, folder):
    dcp.load(saved := bundle(model, optimizer), checkpoint_id=folder)
    states = {"model_state_dict": saved["model"], "optim_state_dict": saved["optim"]}
    portable.set_state_dict(model, optimizer, **states)


def spread(mode, model):
    mesh = init_device_mesh("cpu", (2,))
    if mode == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if mode == "tensor":
        return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    if mode == "hybrid":
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    columns = (lambda p: Shard(1) if p.shape[1:] == (12,) else None) if mode == "columns" else None
    return fully_shard(model, mesh=mesh, shard_placement_fn=columns)


def run_mode(mode, folder):
    model = network()
    share, steps = slice(None) if mode == "tensor" else slice(dist.get_rank(), None, 2), range(4)
    if mode in ("from-adamw", "broadcast"):
        model, earlier = alone(2, adamw if mode == "from-adamw" else AdamMini)
        saved = earlier.state_dict() if mode == "from-adamw" else bundle(model, earlier)["optim"]
    model = spread(mode, model)
    backend = "triton" if mode == "triton" and not torch.cuda.is_available() else "auto"
    optimizer = AdamMini(model, **SETTINGS, backend=backend)
    if mode == "in-backward":
        optimizer.step_in_backward()
    elif mode == "from-one-rank":
        restore(model, optimizer, folder / "one-rank")
    elif mode == "from-adamw":
        optimizer.load_state_dict(saved)
    elif mode == "broadcast":
        options = portable.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        saved = {} if dist.get_rank() else saved
        portable.set_optimizer_state_dict(model, optimizer, saved, options=options)

    if mode not in RESUMED:
        train(model, optimizer, steps[:2], share)
    if mode == "fsdp2":
        dcp.save(bundle(model, optimizer), checkpoint_id=folder / "two-ranks")
    train(model, optimizer, steps[2:], share)
    return whole(model)


def prescribed(mode, options, dtype, folder=None):
    """The weights after steps on gradients that are the same however the model is spread."""

    def start():
        model = network().to(dtype)
        model = spread(mode, model) if mode else model
        return model, AdamMini(model, **SETTINGS, **options)

    (model, optimizer), generator = start(), torch.Generator().manual_seed(0)
    for step in range(4):
        if step == 2 and folder:
            dcp.save(bundle(model, optimizer), checkpoint_id=folder)
            model, optimizer = start()
            restore(model, optimizer, folder)
        for p in model.parameters():
            gradient = torch.randn(p.shape, generator=generator).to(dtype)
            p.grad = shard_like(gradient, p) if isinstance(p, DTensor) else gradient
        optimizer.step()
    return whole(model)


def run_bfloat16_ddp():
    model = spread("ddp", network().bfloat16())
    torch.manual_seed(dist.get_rank())
    optimizer = AdamMini(model, **SETTINGS, **EXTENDED["muon"])
    train(model, optimizer, range(4), slice(dist.get_rank(), None, 2))
    return whole(model)


def run_trainer(folder, ranks, **options):
    sizes = {"hidden_size": 12, "num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 4}
    settings = {"learning_rate": 0.01, "adam_epsilon": 1e-5, "weight_decay": 0.1, "max_steps": 4}
    settings |= {
        "save_strategy": "steps",
        "save_steps": 2,
        "per_device_train_batch_size": 4 // ranks,
    }
    data = [{"text": pair["prompt"]} for pair in tiny_pairs(16)]
    trainer = build(SFTTrainer, SFTConfig, tiny_model(**sizes), folder, data=data, **settings)
    use_adam_mini(trainer).train(**options)
    assert all(isinstance(p, DTensor) == (ranks == 2) for p in trainer.optimizer.state)
    return whole(trainer.model)


def refusal(action):
    with pytest.raises(InputError) as caught:
        action()
    return str(caught.value)


def run_refusals():
    def fsdp1(**options):
        return FullyShardedDataParallel(network(), device_id=torch.device("cpu"), **options)

    model = spread("ddp", network())
    AdamMini(model).step_in_backward()
    return {
        "ddp": refusal(model(INPUTS[0]).sum().backward),
        "flat": refusal(lambda: AdamMini(fsdp1())),
        "views": refusal(lambda: plan(fsdp1(use_orig_params=True))),
    }


def be_a_rank(folder):
    with shard_on_cpu():
        results = {"trainer": run_trainer(folder / "trainer", 2)}
        checkpoint = str(folder / "trainer" / "checkpoint-2")
        results["trainer-resumed"] = run_trainer(folder, 2, resume_from_checkpoint=checkpoint)
    results |= {mode: run_mode(mode, folder) for mode in MODES + RESUMED}
    for name, options in EXTENDED.items():
        results[name, "rows"] = prescribed("fsdp2", options, torch.bfloat16, folder / name)
        results[name, "columns"] = prescribed("columns", options, torch.float32)
    results["bfloat16-ddp"] = run_bfloat16_ddp()
    results["refusals"] = run_refusals()
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(bundle(*alone(2)), checkpoint_id=folder / "one-rank")
    run_two_ranks(__file__, folder)
    return folder


def results(folder, name):
    first, second = (torch.load(folder / f"{rank}.pt")[name] for rank in "01")
    if name != "refusals":
        assert_same(first, second, atol=0)
    return first


@pytest.mark.parametrize("mode", [*MODES, "from-one-rank", "broadcast"])
def test_two_ranks_match_one_process(mode, folder):
    assert_same(results(folder, mode), whole(alone()[0]), atol=2e-5)


@pytest.mark.parametrize("name", EXTENDED)
def test_shards_of_whole_rows_round_as_one_process_does_also_after_a_resume(name, folder):
    expected = prescribed(None, EXTENDED[name], torch.bfloat16)
    assert_same(results(folder, (name, "rows")), expected, atol=0)


@pytest.mark.parametrize("name", EXTENDED)
def test_shards_that_cut_rows_differ_from_one_process_only_by_rounding(name, folder):
    found = results(folder, (name, "columns"))
    expected = prescribed(None, EXTENDED[name], torch.float32)
    for key, start in whole(network()).items():
        assert (found[key] - expected[key]).norm() <= 0.04 * (expected[key] - start).norm()


def test_replicas_that_round_stochastically_stay_identical(folder):
    found = results(folder, "bfloat16-ddp")  # This compares the ranks.
    assert not torch.equal(found["1.weight"], network().bfloat16()[1].weight)


def test_a_checkpoint_of_two_ranks_loads_in_one_process(folder):
    model = network()
    optimizer = AdamMini(model)
    with pytest.warns(UserWarning, match="single process"):
        restore(model, optimizer, folder / "two-ranks")
    train(model, optimizer, [2, 3])
    assert_same(whole(model), whole(alone()[0]), atol=2e-5)


def test_a_whole_checkpoint_of_adamw_is_converted_and_sharded(folder):
    model, earlier = alone(2, adamw)
    optimizer = AdamMini(model)
    optimizer.load_state_dict(earlier.state_dict())
    train(model, optimizer, [2, 3])
    assert_same(results(folder, "from-adamw"), whole(model), atol=2e-5)


def test_a_trainer_under_fsdp2_trains_saves_and_resumes(folder, tmp_path):
    assert_same(results(folder, "trainer"), run_trainer(tmp_path, 1), atol=2e-5)
    assert_same(results(folder, "trainer-resumed"), results(folder, "trainer"), atol=0)


def test_what_would_be_wrong_on_two_ranks_is_refused(folder):
    refusals = results(folder, "refusals")
    assert "before DDP has averaged" in refusals["ddp"]
    assert all("Use FSDP2" in refusals[name] for name in ("flat", "views"))


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1]))
