"""Arranging the ranks of a launch, and watching their collectives."""

from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import pymmperf

_COLLECTIVES = ("all_gather_single", "all_gather_into_tensor", "all_to_all_single", "all_reduce")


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


@contextmanager
def recorded_collectives():
    """A list that grows by (name, the tensor that this rank gives) for each collective."""
    seen = []

    def watched(name, original):
        def call(*args, **kwargs):
            seen.append((name, args[0 if name == "all_reduce" else 1]))
            return original(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in (name for name in _COLLECTIVES if hasattr(dist, name)):
            kind = "all_gather" if name.startswith("all_gather") else name
            stack.enter_context(mock.patch.object(dist, name, watched(kind, getattr(dist, name))))
        yield seen
