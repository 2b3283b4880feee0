"""The ranks that work together on a patched model, in process groups apart from DDP's."""

from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn

from pymmperf.balance.encoder.placement import Placement
from pymmperf.distributed import SizeExchange
from pymmperf.distributed.groups import GroupLike, joint_group, separate_group
from pymmperf.integrations.transformers.head import is_tensor_parallel


class Ranks:
    """Every rank of the job makes one. Groups are held as exchanges, which a deep copy of the model shares."""

    def __init__(self, dp_group: GroupLike, cp_group: GroupLike) -> None:
        self.sequence = None if cp_group is None else SizeExchange(separate_group(cp_group))
        """The ranks that have the same batch, and a shard of its tokens each."""
        spans_cp = cp_group is None or dp_group is None
        self.all = SizeExchange(separate_group(dp_group) if spans_cp else joint_group(dp_group, cp_group))
        """The ranks over which gradients are averaged."""

    def placement(self) -> Placement:
        """A sequence's ranks own its items together, and any single rank may encode one."""
        group = self.all.group
        if self.sequence is None:
            return Placement.data_parallel(group)
        leader = min(dist.get_process_group_ranks(self.sequence.group))
        leaders = np.concatenate(self.all.gather(lambda: [leader]))
        if len(sizes := np.unique(np.unique(leaders, return_counts=True)[1])) > 1:
            raise ValueError(f"all context-parallel groups must have one size, got {sizes.tolist()}")
        owners = np.argsort(leaders, kind="stable").reshape(1, -1, sizes[0], 1)
        return Placement(owners, np.arange(group.size()).reshape(1, -1, 1, 1), group)

    def check_tensor_parallelism(self, model: nn.Module) -> None:
        """Tensor-parallel ranks repeat a batch and do not average their gradients, so they must not trade items."""
        sharded: Any = next(filter(is_tensor_parallel, model.modules()), None)
        if sharded is None:
            return
        mesh = sharded.weight.device_mesh
        repeating = set(dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1)))
        sharing = set(dist.get_process_group_ranks(self.all.group))
        # If there are no other ranks, the loads are equal and nothing ever moves.
        if len(repeating & sharing) > 1 and sharing - repeating:
            raise ValueError(
                f"dp_group holds the tensor-parallel ranks {sorted(repeating & sharing)}; "
                "give patch_model the data-parallel group instead"
            )
