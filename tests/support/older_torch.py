"""Bugs of older releases of torch that show without pymmperf too, and would hide what the tests look for."""

import dataclasses

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

IS_2_7 = torch.__version__ < "2.8"


def make_gloo_average():
    """Its reduce-scatter sums when asked to average, so that FSDP2's gradients are too large by the number of ranks."""
    summing = dist.reduce_scatter_tensor

    def averaging(output, input, op=dist.ReduceOp.SUM, group=None, **options):
        if op == dist.ReduceOp.AVG:
            input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
        return summing(output, input, op, group, **options)

    dist.reduce_scatter_tensor = averaging


def show_fsdp2_the_tensors_of(output_class):
    """Its FSDP2 does not look inside a dataclass, and so never gathers the parameters for the backward pass."""
    pytree.register_pytree_node(
        output_class,
        lambda output: ([getattr(output, field.name) for field in dataclasses.fields(output)], None),
        lambda values, _: output_class(*values),
    )
