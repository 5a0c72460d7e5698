"""What needs the ranks to work together, on two CPU ranks against one process."""

import math
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

from offprints.shared import lm
from offprints.shared.lm import scoring
from offprints.shared.trainer.config import PairConfig
from testkit.plain_dpo import PlainDPO
from testkit.ranks import run_two_ranks
from testkit.sharding import deepspeed_on_cpu, shard_on_cpu, zero_options
from testkit.tiny import tiny_model, tiny_pairs
from testkit.training import assert_same, build

BACKENDS = {
    "ddp": nullcontext,
    "fsdp2": shard_on_cpu,
    "zero2": deepspeed_on_cpu,
    "zero3": deepspeed_on_cpu,
}
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "optim": "adamw_torch"}
JOBS = {
    "epochs": {"max_steps": 5, "loss_type": ["sigmoid", "sft"], "gradient_accumulation_steps": 2},
    "resumed": {**SAVING, "sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 1e-3},
    "budget": {"max_steps": 4, "max_kl": math.inf, "kl_steps": 2},
}


def train(job, folder, ranks, **more):
    options = {
        "learning_rate": 0.05,
        **JOBS[job],
        "per_device_train_batch_size": 4 // ranks,
        **more,
    }
    model = lm.load_causal_lm(folder.parent / "model")  # ZeRO-3 may split it as it loads.
    return build(PlainDPO, PairConfig, model, folder, data=tiny_pairs(16), **options)


def whole_weights(trainer):
    for module in trainer.model.modules():
        getattr(module, "reshard", lambda: None)()
    weights = dict(trainer.model.named_parameters())
    gathered = nullcontext()
    if trainer.is_deepspeed_enabled:
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(weights.values()))
    with gathered:
        return {
            name: (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
            for name, value in weights.items()
        }


def run_job(job, folder, **more):
    trainer, calls = train(job, folder, 2, **more), []
    score = trainer.score_reference
    trainer.score_reference = lambda batch: calls.append(1) or score(batch)
    trainer.train()
    if job == "resumed":
        trainer = train(job, folder, 2, **more)
        trainer.train(str(folder / "checkpoint-2"))
    if job == "budget":
        first, second = (log["kl"] for log in trainer.state.log_history if "kl" in log)
        trainer = train(job, folder, 2, **more, max_kl=(first + second) / 2)
        trainer.train()
    heads = {found.inside_head for found in trainer._scorer._capabilities.values()}
    return {"weights": whole_weights(trainer), "references": len(calls), "heads": list(heads)}


def be_a_rank(backend, folder):
    scoring.LOGIT_BUDGET = 500  # So that the ranks project different numbers of chunks.
    # On resuming, Transformers 5.17 loads to the rank's device, and torch knows no "cpu:0".
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
    )
    for job in JOBS:
        more = zero_options(int(backend[-1])) if "zero" in backend else {}
        with BACKENDS[backend]():
            outcome = run_job(job, folder / job, **more)
        if torch.distributed.get_rank() == 0:
            torch.save(outcome, folder / f"{job}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request, tmp_path_factory):
    if "zero" in request.param and not find_spec("deepspeed"):
        pytest.skip("`nox -s deepspeed` runs this")
    folder = tmp_path_factory.mktemp("ranks")
    tiny_model().save_pretrained(folder / "model")
    run_two_ranks(__file__, request.param, folder)
    return request.param, folder


@pytest.mark.parametrize("job", JOBS)
def test_two_ranks_end_where_one_process_does(backend, job):
    name, folder = backend
    found = torch.load(folder / f"{job}.pt")
    alone = train(job, folder / f"{job}-alone", 1, **({"max_steps": 2} if job == "budget" else {}))
    alone.train()
    assert_same(found["weights"], whole_weights(alone), atol=2e-5)
    assert found["heads"] == ["chunked" if name in ("fsdp2", "zero3") else None]
    if job == "epochs":
        assert found["references"] == 4  # Those of the first epoch, of ten batches in all.


if __name__ == "__main__":
    be_a_rank(sys.argv[1], Path(sys.argv[2]))
