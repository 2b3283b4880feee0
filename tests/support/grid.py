"""Arranging the ranks of a test into groups."""

from functools import cache

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import pymmperf


@cache
def grid(inner_size):
    """A mesh whose "inner" groups are consecutive ranks."""
    shape = dist.get_world_size() // inner_size, inner_size
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))


def orders(ranks):
    hybrid = [{"order": "hybrid", "ulysses_size": 2}] if ranks == 4 else []
    return [{"order": "contiguous"}, {"order": "zigzag"}, *hybrid]


def mixed_backends(turn=0):
    return pymmperf.use_backend(("native", "python")[(dist.get_rank() + turn) % 2])


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
