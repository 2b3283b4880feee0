"""Process groups for the package's own collectives."""

import os
import warnings
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pymmperf._utils.versions import hccl_options, timeout_of

# By default, each HCCL group takes two buffers of 200 MB on every card, outside torch's allocator.
_METADATA_BUFFER_MB = 4

# Each group holds sockets and threads, so asking again must not make another. By default group, then by request.
_created: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class _Solo:
    """The group of a process that runs without torch.distributed. Nothing calls a collective on a single rank."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0

    def __reduce__(self) -> str:
        return "SOLO"  # It is known by its identity, which copies and pickles then keep.


SOLO: Any = _Solo()


class SharedGroup(NamedTuple):
    """Holds a process group inside a model. A group cannot be copied, so deep copies of the model share it."""

    group: dist.ProcessGroup

    def __deepcopy__(self, memo: dict[int, object]) -> "SharedGroup":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if self.group is SOLO:
            return SharedGroup, (SOLO,)
        raise TypeError("a model that is balanced across ranks cannot be pickled; save its state_dict() instead")


GroupLike: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"


def resolve_group(group: GroupLike, name: str = "group") -> dist.ProcessGroup:
    """The process group that a user's argument stands for. None is all ranks, or `SOLO` without torch.distributed."""
    if group is SOLO or (group is None and not dist.is_initialized()):
        return SOLO
    own = dist.group.WORLD if group is None else group
    if isinstance(own, DeviceMesh):
        if own.ndim == 1:
            own = own.get_group()
        elif own.size() == dist.get_world_size():
            own = dist.group.WORLD
        else:
            raise ValueError(
                f"{name} is a mesh of shape {list(own.shape)} over some of the ranks; pass a mesh of one dimension, "
                "or a process group"
            )
    if not isinstance(own, dist.ProcessGroup):
        raise TypeError(f"{name} must be a process group or DeviceMesh that contains this rank, got {group!r}")
    return own


def warn_if_too_early(caller: str, group: GroupLike) -> None:
    if group is None and not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        warnings.warn(f"{caller} was called before init_process_group, so it balances nothing.", RuntimeWarning, 3)


def separate_group(group: GroupLike, *, metadata_only: bool = False) -> dist.ProcessGroup:
    """Another group with the ranks, back end and time-out of `group` (default: all ranks). Every rank calls this.

    DDP starts its reductions at moments that differ between ranks, so an exchange in the backward pass must not
    share their group. With `metadata_only`, which all ranks give alike, a group that is new gets small buffers.
    """
    if not dist.is_initialized():
        return resolve_group(group)
    return _create(_described_by_all(group), metadata_only)


def joint_group(first: GroupLike, second: GroupLike) -> dist.ProcessGroup:
    """A separate group of the ranks in `second` of every rank in `first`: a plane of a grid. Every rank calls this."""
    firsts, seconds = _described_by_all(first), _described_by_all(second)
    planes = {
        members: tuple(sorted({rank for member in members for rank in seconds[member][0]}))
        for members in {members for members, _, _ in firsts}
    }
    return _create([(planes[members], backend, timeout) for members, backend, timeout in firsts])


def _described_by_all(group: GroupLike) -> list[Any]:
    requests: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(requests, _describe(group))
    for rank, request in enumerate(requests):
        if request is None:
            raise ValueError(f"the group given on rank {rank} is not a process group that contains that rank")
    return requests


def _create(requests: list[Any], metadata_only: bool = False) -> dist.ProcessGroup:
    """This rank's group, from every rank's members, back end and time-out."""
    # Equal lists become one object, so that comparing them does not take a step for each member.
    distinct = {request: request for request in requests}
    member_lists = {members: members for members, _, _ in distinct}
    given = [member_lists[members] for members, _, _ in requests]
    for members in member_lists:
        if others := [member for member in members if given[member] is not members]:
            raise ValueError(
                f"rank {given.index(members)} gave the group {list(members)}, "
                f"but rank {others[0]} gave {list(given[others[0]])}"
            )
    # Every rank has to create every group, in the same order.
    created = _created.setdefault(dist.group.WORLD, {})
    keys = {}
    for request in distinct:
        members, backend, timeout = request
        is_small = metadata_only and "hccl" in backend and (request, False) not in created
        keys[request] = key = request, is_small
        if key not in created:
            name, options = (
                None if backend == "undefined" else backend,
                hccl_options(_METADATA_BUFFER_MB) if is_small else None,
            )
            created[key] = dist.new_group(list(members), timeout=timeout, backend=name, pg_options=options)
    return created[keys[requests[given[dist.get_rank()][0]]]]


def apart_from_ddp(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """For a group of all ranks, a separate one. A smaller one stays, since only all ranks together can make another."""
    if group.size() == 1 or group.size() < dist.get_world_size():
        return group
    if group not in _twins:
        is_in_order = dist.get_process_group_ranks(group) == list(range(group.size()))
        _twins[group] = separate_group(group) if is_in_order else None
    return _twins[group] or group


def _describe(group: GroupLike) -> tuple[tuple[int, ...], str, timedelta | None] | None:
    if isinstance(group, DeviceMesh):
        if group.get_coordinate() is None:
            return None
        own, members = group.get_group(0), group.mesh.flatten().tolist()
    elif isinstance(found := dist.group.WORLD if group is None else group, dist.ProcessGroup):
        own, members = found, dist.get_process_group_ranks(found)
    else:
        return None
    return tuple(sorted(members)), str(dist.get_backend(own)), timeout_of(own)


def device_types(group: dist.ProcessGroup) -> list[str]:
    """The kinds of device whose tensors `group` can carry."""
    return ["cpu"] if group is SOLO else [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]


def current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def host_data_device(group: dist.ProcessGroup) -> torch.device:
    """Where data of the host must lie to cross `group`. It cannot follow the inputs: all ranks have to agree."""
    types = device_types(group)
    return current_device("cpu" if "cpu" in types else types[0])
