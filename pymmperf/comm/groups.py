"""Process groups for the package's own collectives."""

from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

# Each group holds sockets and threads, so asking again must not make another. By default group, then by request.
_created: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def separate_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """Another group with the ranks, back end and time-out of `group` (default: all ranks). Every rank calls this.

    DDP starts its reductions at moments that differ between ranks, so an exchange in the backward pass must not
    share their group.
    """
    own = dist.group.WORLD if group is None else group
    is_member = isinstance(own, dist.ProcessGroup)
    wish = (
        (tuple(sorted(dist.get_process_group_ranks(own))), str(dist.get_backend(own)), _timeout(own))
        if is_member
        else None
    )
    wishes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(wishes, wish)
    for rank, wish in enumerate(wishes):
        if wish is None:
            raise ValueError(f"the group given on rank {rank} is not a process group that contains that rank")
    for rank, (members, _, _) in enumerate(wishes):
        if others := [member for member in members if wishes[member][0] != members]:
            raise ValueError(
                f"rank {rank} gave the group {list(members)}, but rank {others[0]} gave {list(wishes[others[0]][0])}"
            )
    # Every rank has to create every group, in the same order.
    created = _created.setdefault(dist.group.WORLD, {})
    for members, backend, timeout in (wish for wish in dict.fromkeys(wishes) if wish not in created):
        backend_name = None if backend == "undefined" else backend
        created[members, backend, timeout] = dist.new_group(list(members), timeout=timeout, backend=backend_name)
    leader = wishes[dist.get_rank()][0][0]
    return created[wishes[leader]]


def _timeout(group: Any) -> timedelta | None:
    try:
        return group._get_backend(group._device_types[0]).options._timeout  # torch has no public getter.
    except (AttributeError, IndexError, RuntimeError):
        return None
