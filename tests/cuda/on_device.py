"""Putting the suite's models and batches on a rank's device, and comparing the results with one process's."""

from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.helpers import gradients


def moved(tree, device):
    """Copies that are leaves, and need a gradient where the originals do."""
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), tree)


def from_device(tree, device):
    """On the host, after checking that every tensor was on `device`."""
    assert {x.device for x in tree_leaves(tree) if isinstance(x, torch.Tensor)} == {device}
    return moved(tree, "cpu")


@cache
def neighbours():
    """Ranks 0 and 1, or 2 and 3. Tests share it, since every new NCCL communicator takes a while."""
    return dist.new_subgroups(2)[0]


def mesh_of_all_ranks(device):
    """FSDP2's default mesh would add NCCL to a gloo group."""
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def assert_same_gradients_and_step(model, reference, tolerance):
    found, expected = (moved(gradients(each), "cpu") for each in (model, reference))
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    floor = 0.01 * max(x.norm() for x in expected.values())
    assert floor > 0 and found.keys() == expected.keys()
    errors = {name: float((found[name] - x).norm() / (x.norm() + floor)) for name, x in expected.items()}
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"relative errors of gradients: {wrong}"
    for each in (model, reference):
        torch.optim.SGD(each.parameters(), lr=0.02, foreach=False).step()
        each.zero_grad()


def assert_follows_one_process(model, wrapped, reference, steps, replica, tolerance):
    """Each step has a batch for every replica. The models return a loss, or an output that has one."""

    def loss_of(module, batch):
        output = module(**moved(batch, next(module.parameters()).device))
        return getattr(output, "loss", output)

    for batches in steps:
        loss = loss_of(wrapped, batches[replica])
        loss.backward()
        losses = torch.stack([loss_of(reference, batch) for batch in batches])
        losses.mean().backward()
        torch.testing.assert_close(loss.cpu(), losses[replica].cpu(), rtol=tolerance, atol=0)
        assert_same_gradients_and_step(model, reference, tolerance)
