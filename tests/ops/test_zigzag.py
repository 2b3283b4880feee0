import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from pymmperf import zigzag_restore, zigzag_shard
from tests.support.helpers import assert_same_bits, assert_same_error, golden


@pytest.mark.parametrize("case", golden("zigzag"))
def test_shards_equal_the_recorded_ones(backend, case):
    positions, world_size = torch.arange(case["seq_len"]), case["cp_size"]
    shards = [zigzag_shard(positions, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert [shard.tolist() for shard in shards] == case["indices"]
    assert torch.equal(zigzag_restore(torch.cat(shards), world_size=world_size), positions)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat], ids=str)
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("world_size", [1, 3])
def test_the_fused_scale_equals_a_multiplication(backend, dtype, dim, world_size):
    x = torch.randn(12, 42, 6, dtype=dtype).transpose(1, 2)
    blocks = x.chunk(2 * world_size, dim)
    shards = [torch.cat([blocks[rank], blocks[-1 - rank]], dim) for rank in range(world_size)]
    for rank, shard in enumerate(shards):
        assert_same_bits(zigzag_shard(x, rank=rank, world_size=world_size, dim=dim, scale=1 / 3), shard * (1 / 3))
    assert_same_bits(zigzag_restore(torch.cat(shards, dim), world_size=world_size, dim=dim, scale=-3), x * -3)


def test_more_ranks_than_int8_can_count(backend):
    x = torch.arange(260 * 2)
    shards = [zigzag_shard(x, rank=rank, world_size=130) for rank in range(130)]
    assert torch.equal(zigzag_restore(torch.cat(shards), world_size=130), x)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_tensors(backend, shape):
    x = torch.zeros(shape, requires_grad=True)
    shard = zigzag_shard(x, rank=1, world_size=2)
    assert shard.shape == (shape[0] // 2, shape[1]) and zigzag_restore(x, world_size=2).shape == shape
    assert torch.autograd.grad(shard.sum(), x)[0].shape == shape


def test_a_call_under_a_tracing_mode_does_not_spoil_later_calls(backend):
    x = torch.arange(20.0)
    with contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True):
        zigzag_shard(x, rank=1, world_size=5)
    assert zigzag_shard(x, rank=1, world_size=5).tolist() == [2, 3, 16, 17]


def test_gradients(backend):
    x = torch.randn(2, 12, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: zigzag_shard(x, rank=1, world_size=3, dim=-1, scale=0.5), x)
    assert torch.autograd.gradcheck(lambda x: zigzag_restore(x, world_size=3, dim=-1, scale=3), x)


X = torch.zeros(8)


@pytest.mark.parametrize(
    "call, kind, pattern",
    [
        (lambda: zigzag_shard(torch.zeros(10), rank=0, world_size=2), ValueError, "length 10 .* = 4"),
        (lambda: zigzag_restore(torch.zeros(14), world_size=2), ValueError, "length 14 .* = 4"),
        (lambda: zigzag_shard(X, rank=2, world_size=2), ValueError, "rank .* 2"),
        (lambda: zigzag_shard(X, rank=-1, world_size=2), ValueError, "rank .* -1"),
        (lambda: zigzag_restore(X, world_size=0), ValueError, "world_size .* 0"),
        (lambda: zigzag_restore(X, world_size=2**40), ValueError, "world_size must be at most"),
        (lambda: zigzag_restore(X, world_size=2.0), TypeError, "world_size .* 2.0"),
        (lambda: zigzag_restore(X, world_size=2, dim=1), IndexError, "dim 1"),
        (lambda: zigzag_restore(X.long(), world_size=2, scale=0.5), TypeError, "scale=0.5 .*int64"),
        (lambda: zigzag_restore(X, world_size=2, scale=float("nan")), ValueError, "scale .* nan"),
    ],
)
def test_bad_input(call, kind, pattern):
    assert_same_error(call, kind, pattern)
