"""Arranging the ranks of a launch into groups."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import pymmperf
from tests.support.ranks import GROUP_TIMEOUT

_new_group = dist.new_group


@cache
def grid(inner_size):
    """A mesh whose "inner" groups are consecutive ranks."""
    shape = dist.get_world_size() // inner_size, inner_size
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))


@cache
def _group_of(ranks):
    return _new_group(list(ranks), GROUP_TIMEOUT)


@contextmanager
def reused_groups():
    """One group for each list of ranks: every gloo group has a thread that polls, and hundreds slow all later tests.

    Not for DDP, which needs a group to itself. Groups that name their back end stay apart, since Megatron closes them.
    """

    def new_group(ranks, backend=None, **options):
        return _group_of(tuple(ranks)) if backend is None else _new_group(ranks, backend=backend, **options)

    with (
        mock.patch.object(dist, "new_group", new_group),
        mock.patch.object(dist.distributed_c10d, "new_group", new_group),
    ):
        yield


def orders(ranks):
    hybrid = [{"order": "hybrid", "ulysses_size": 2}] if ranks == 4 else []
    return [{"order": "contiguous"}, {"order": "zigzag"}, *hybrid]


def mixed_backends(turn=0):
    return pymmperf.use_backend(("native", "python")[(dist.get_rank() + turn) % 2])


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
