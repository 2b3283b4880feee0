"""The usual way to survive running out of memory: catch it, all-reduce a flag, and skip the step."""

from contextlib import nullcontext

import torch
import torch.distributed as dist


def running_out_of_memory(module, on_this_rank):
    def hook(*_):
        raise torch.OutOfMemoryError("Tried to allocate too much")

    return module.register_forward_pre_hook(hook) if on_this_rank else nullcontext()


def skips_step(forward):
    """Asserts that some rank has run out of memory. Returns whether this one has raised, or else its result."""
    try:
        has_raised, result = False, forward()
    except torch.OutOfMemoryError:
        has_raised, result = True, None
    flag = torch.tensor(int(has_raised))
    dist.all_reduce(flag)
    assert flag > 0
    return has_raised, result
