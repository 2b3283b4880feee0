"""`patch_model` on GPUs over NCCL, else on the CPU over gloo, against the stock model on the same device."""

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers", minversion="5.27")

from pymmperf import patch_model
from tests.cuda.on_device import assert_follows_one_process, mesh_of_all_ranks, moved, neighbours
from tests.support.padded_batches import free_exchanges, uneven_steps
from tests.support.ranks import on_ranks
from tests.support.stock_models import shard_by_block, tiny
from tests.support.stock_reference import batches_of, ddp

# One replica has only text, then both have, and then each has one kind of media.
STEPS = [[{}, {"images": 3}], [{}, {}], [{"images": 2}, {"videos": 1}]]


def autocasting(model, device):
    """Only the forward pass, as accelerate does it."""
    model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)


def train(name, device, wrap, *, cp_group=None, in_bf16=False):
    model, reference = tiny(name).to(device), tiny(name).to(device)
    handle, cp_size = patch_model(model, cp_group=cp_group), 1 if cp_group is None else cp_group.size()
    steps = batches_of(name, [step[-(dist.get_world_size() // cp_size) :] for step in STEPS])
    wrapped, replica = wrap(model), dist.get_rank() // cp_size
    if in_bf16:
        autocasting(wrapped, device)
        autocasting(reference, device)
    assert_follows_one_process(model, wrapped, reference, steps, replica, 0.1 if in_bf16 else 3e-4)
    assert handle.applied == ("balance_encoder", "fuse_loss", *["context_parallel"] * (cp_size > 1))
    assert handle.total.items_moved > 0
    assert wrapped(**moved(steps[0][replica], device)).logits is None


def fsdp2(model):
    return shard_by_block(model, mesh=mesh_of_all_ranks(model.device))


@on_ranks(2, device=True)
def test_qwen2_5_vl_under_ddp(device):
    train("qwen2_5_vl", device, ddp)


@on_ranks(2, device=True)
def test_qwen3_vl_under_ddp(device):
    train("qwen3_vl", device, ddp)


@on_ranks(2, device=True)
def test_qwen2_5_vl_under_fsdp2(device):
    train("qwen2_5_vl", device, fsdp2)


@on_ranks(2, device=True)
def test_qwen3_vl_under_fsdp2(device):
    train("qwen3_vl", device, fsdp2)


@on_ranks(2, device=True)
def test_qwen2_5_vl_with_context_parallelism_under_ddp(device):
    train("qwen2_5_vl", device, ddp, cp_group=neighbours())


@on_ranks(2, 4, device=True)
def test_qwen3_vl_with_context_parallelism_under_fsdp2(device):
    train("qwen3_vl", device, fsdp2, cp_group=neighbours())


@on_ranks(2, device=True)
def test_qwen2_5_vl_under_bf16_autocast(device):
    train("qwen2_5_vl", device, ddp, in_bf16=True)


@on_ranks(2, device=True)
@pytest.mark.parametrize(
    "name, wrap, side, in_bf16",
    [("qwen3_vl", fsdp2, "right", False), ("qwen2_5_vl", ddp, "right", True), ("gemma3", ddp, "left", False)],
)
@free_exchanges()
def test_balanced_tokens(device, name, wrap, side, in_bf16):
    model, reference = tiny(name).to(device), tiny(name).to(device)
    handle = patch_model(model, balance_tokens=True)
    model.activation_checkpointing_enable({"use_reentrant": False})
    wrapped, steps = wrap(model), uneven_steps(name, 2, side)
    if in_bf16:
        autocasting(wrapped, device)
        autocasting(reference, device)
    assert_follows_one_process(model, wrapped, reference, steps, dist.get_rank(), 0.1 if in_bf16 else 3e-4)
    total = handle.tokens.total
    assert handle.calls["balance_tokens"] == 3 and total.cuts and total.padding_dropped and total.labels_moved
