"""The ranks that work together on a patched model, in process groups apart from DDP's."""

from typing import Any

import numpy as np
import torch.distributed as dist

from pymmperf._utils.versions import has_tensor_parallel_mark
from pymmperf.balance.encoder.fsdp import is_fully_sharded
from pymmperf.balance.plans import Placement
from pymmperf.distributed.groups import SOLO, GroupLike, SharedGroup, joint_group, resolve_group, separate_group
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.ops.checks import IntArray
from pymmperf.ops.cross_entropy.arguments import is_dtensor


class Ranks:
    """Every rank of the job makes one."""

    def __init__(self, dp_group: GroupLike, cp_group: GroupLike, metadata_only: bool = False) -> None:
        with all_gather_metadata(resolve_group(None), "patch_model") as metadata:  # These decide which groups are made.
            if cp_group is not None:
                resolve_group(cp_group, "cp_group")
            metadata.same["giving a cp_group of several ranks"] = cp_group is not None
            metadata.same["giving dp_group beside cp_group"] = cp_group is not None and dp_group is not None
            metadata.sizes = [int(metadata_only)]
        metadata_only = bool(np.all(metadata.all_sizes))  # Ranks that differ here raise once the group is made.
        self._sequence = SharedGroup(SOLO if cp_group is None else separate_group(cp_group))
        spans_cp = cp_group is None or dp_group is None
        self._all = SharedGroup(
            separate_group(dp_group, metadata_only=metadata_only) if spans_cp else joint_group(dp_group, cp_group)
        )
        self._has_checked_model = False

    @property
    def all(self) -> dist.ProcessGroup:
        """The ranks over which gradients are averaged."""
        return self._all.group

    @property
    def sequence(self) -> dist.ProcessGroup:
        """The ranks that have the same batch, and a shard of its tokens each."""
        return self._sequence.group

    def leader(self) -> int:
        """Return the first rank of the job that has this rank's batch."""
        return dist.get_rank() if self.sequence is SOLO else min(dist.get_process_group_ranks(self.sequence))

    def placement(self, leaders: IntArray) -> Placement:
        """A sequence's ranks own its items together, and any single rank may encode one."""
        if self.sequence is SOLO:
            return Placement.data_parallel(len(leaders))
        owners = np.argsort(leaders, kind="stable").reshape(1, -1, self.sequence.size(), 1)
        return Placement(owners, np.arange(len(leaders)).reshape(1, -1, 1, 1))

    def check_tensor_parallelism(self, model: Any) -> None:
        """Tensor-parallel ranks repeat a batch and do not average their gradients, so they must not trade items."""
        if self._has_checked_model:
            return
        sharing, size = set(dist.get_process_group_ranks(self.all)), getattr(model, "tp_size", None) or 1
        repeating = _tensor_parallel_ranks(model)
        # If there are no other ranks, the loads are equal and nothing ever moves.
        if len(repeating & sharing) > 1 and sharing - repeating:
            raise ValueError(
                f"dp_group holds the tensor-parallel ranks {sorted(repeating & sharing)}; "
                "give patch_model the data-parallel group instead"
            )
        if not repeating and size < len(sharing) and size * len(sharing) > dist.get_world_size():
            raise ValueError(
                f"the model has tp_size={size}, so a dp_group of {len(sharing)} ranks holds tensor-parallel ones; "
                "give patch_model the data-parallel group instead"
            )
        self._has_checked_model = True


def _tensor_parallel_ranks(model: Any) -> set[int]:
    """Any distributed weight counts as tensor-parallel unless FSDP2 explains it, so an unknown scheme is refused."""
    under_fsdp = {part for unit in filter(is_fully_sharded, model.modules()) for part in unit.modules()}
    for module in model.modules():
        weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
        if is_dtensor(weight):
            mesh = weight.device_mesh
            fsdp_dims = 1 + weight.placements[0].is_replicate() if module in under_fsdp else 0
            if mesh.ndim > fsdp_dims or has_tensor_parallel_mark(module):
                return set(dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1)))
    return set()
