"""FSDP2 on CPUs."""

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
