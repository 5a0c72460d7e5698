"""FSDP2 and DeepSpeed on CPUs."""

from unittest import mock

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState


def shard_on_cpu(create=Accelerator.__init__):
    """Accelerate offers FSDP to accelerators only, although torch's own runs on CPU ranks."""

    def create_sharded(self, *args, **kwargs):
        create(self, *args, **kwargs)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        )
        for state in (PartialState, AcceleratorState):
            state._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)

    return mock.patch.object(Accelerator, "__init__", create_sharded)


def deepspeed_on_cpu():
    """Accelerate offers DeepSpeed to accelerators only, although it runs on CPU ranks."""
    found = "gloo", DistributedType.MULTI_CPU
    return mock.patch.object(PartialState, "_prepare_backend", lambda *_: found)


def zero_options(stage):
    """A trainer's options for DeepSpeed ZeRO."""
    automatic = (
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    return {"deepspeed": config | dict.fromkeys(automatic, "auto"), "use_cpu": False}
