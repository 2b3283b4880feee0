"""`Layout`: one module's arrangement of all ranks, and its process groups."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pymmperf._utils.versions import timeout_of
from pymmperf.distributed.groups import device_types
from pymmperf.layouts.config import as_sizes, is_size_name
from pymmperf.ops.checks import IntArray, check_choice

GroupDim = Literal["pp", "dp", "cp", "tp", "dp_cp"]
DIMS: tuple[GroupDim, ...] = ("pp", "dp", "cp", "tp")


def arrange_ranks(name: str, given: Any, order: str, world_size: int) -> IntArray:
    """Return the ranks as [pp, dp, cp, tp], from a mapping of sizes or a DeviceMesh."""
    if isinstance(given, DeviceMesh):
        names = list(given.mesh_dim_names or ())
        if not names or not set(names) <= set(DIMS) or given.size() != world_size:
            raise ValueError(
                f"the mesh of {name} must cover all {world_size} ranks, with dims named among {DIMS}; "
                f"got {given.size()} ranks and {given.mesh_dim_names}"
            )
        names += [dim for dim in DIMS if dim not in names]
        ranks = given.mesh.numpy().astype(np.int64).reshape(*given.shape, *[1] * (len(DIMS) - given.ndim))
        return ranks.transpose([names.index(dim) for dim in DIMS])
    if not isinstance(given, Mapping):
        raise TypeError(f"the layout of {name} must be a dict such as {{'tp': 2}} or a DeviceMesh, got {given!r}")
    if unknown := [key for key in given if not is_size_name(key)]:
        raise ValueError(f"the layout of {name} has the key {unknown[0]!r}; expected tp, cp, pp or dp")
    sizes = {"tp": 1, "cp": 1, "pp": 1} | as_sizes(given, f"{name}.")
    model_parallel = sizes["tp"] * sizes["cp"] * sizes["pp"]
    if model_parallel * sizes.setdefault("dp", world_size // model_parallel) != world_size:
        product = " × ".join(
            f"{dim} {size}" for dim, size in sizes.items() if dim != "dp" or "dp" in as_sizes(given, "")
        )
        raise ValueError(f"{name} has {product}, which does not fit {world_size} ranks")
    names = [dim for dim in str(order).lower().split("-")[::-1] if dim != "ep"]
    if sorted(names) != sorted(DIMS):
        raise ValueError(f"order must name tp, cp, dp and pp once each, as in 'tp-cp-dp-pp', got {order!r}")
    return np.arange(world_size).reshape([sizes[dim] for dim in names]).transpose([names.index(dim) for dim in DIMS])


class Layout:
    """One module's tensor (tp), context (cp), pipeline (pp) and data (dp) parallelism. `ModuleLayouts` makes it.

    Attributes:
        tp, cp, pp, dp: the sizes.
        ranks: [pp, dp, cp, tp], the global ranks.

    Example:
        >>> dist = torch.distributed
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> layout = pymmperf.ModuleLayouts({"text_decoder": {}}).decoder
        >>> layout.dp, layout.rank("dp"), layout.group("dp_cp").size()
        (1, 0, 1)
    """

    def __init__(self, name: str, ranks: IntArray, alone: dist.ProcessGroup, mesh: DeviceMesh | None) -> None:
        """Every rank makes every layout, in one order. `alone` is the group of just this rank."""
        self.name, self.ranks = name, ranks
        self.pp, self.dp, self.cp, self.tp = ranks.shape
        # No two layouts share a group: DDP's reductions on one start at moments that differ between ranks.
        self._groups = {dim: self._new_group(dim, alone) for dim in DIMS}
        self._groups["dp_cp"] = (
            self._groups["dp" if self.cp == 1 else "cp"] if 1 in (self.dp, self.cp) else self._new_group("dp_cp", alone)
        )
        self._mesh = mesh

    def __deepcopy__(self, memo: dict[int, object]) -> "Layout":
        return self

    def __repr__(self) -> str:
        return f"Layout({self.name!r}, tp={self.tp}, cp={self.cp}, pp={self.pp}, dp={self.dp})"

    def group(self, dim: GroupDim) -> dist.ProcessGroup:
        """Return this rank's group along "tp", "cp", "pp" or "dp"; or "dp_cp", over which gradients are averaged."""
        check_choice("dim", dim, get_args(GroupDim))
        return self._groups[dim]

    def rank(self, dim: GroupDim) -> int:
        """Return this rank's place in `group(dim)`."""
        return self.group(dim).rank()

    @property
    def mesh(self) -> DeviceMesh:
        """With the dims pp, dp, cp and tp, for FSDP2 and DTensor; or the mesh that the layout was made from."""
        if self._mesh is None:
            self._mesh = DeviceMesh.from_group(
                [self._groups[dim] for dim in DIMS],
                _mesh_device_type(self._groups["dp"]),
                mesh=torch.tensor(self.ranks, dtype=torch.int32, device="cpu"),
                mesh_dim_names=DIMS,
            )
        return self._mesh

    def members(self, dim: str) -> IntArray:
        """Return the global ranks of every group along `dim`, as [groups, ranks in each]."""
        axes = [DIMS.index(each) for each in dim.split("_")]
        size = int(np.prod([self.ranks.shape[axis] for axis in axes]))
        return np.moveaxis(self.ranks, axes, range(-len(axes), 0)).reshape(-1, size)

    def _new_group(self, dim: str, alone: dist.ProcessGroup) -> dist.ProcessGroup:
        members = self.members(dim)
        return alone if members.shape[1] == 1 else own_group_among(members)


def _mesh_device_type(group: dist.ProcessGroup) -> str:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type in device_types(group) and torch.accelerator.is_available():
        return accelerator.type
    return "cpu"


def own_group_among(members: IntArray) -> dist.ProcessGroup:
    """Create a group for each row, with the default group's time-out. Every rank calls this."""
    return dist.new_subgroups_by_enumeration(members.tolist(), timeout=timeout_of(dist.group.WORLD))[0]
