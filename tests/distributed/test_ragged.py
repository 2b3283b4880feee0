"""Ragged all-gather and split, against `cat`, `pad` and slicing on every rank's tensors."""

import random

import pytest
import torch
import torch.distributed as dist

from pymmperf import ragged_all_gather, ragged_split
from tests.support.helpers import assert_same_bits
from tests.support.ranks import counted_collectives, on_ranks


def padded(x, dim, length, fill, side):
    shape = list(x.shape)
    shape[dim] = length - shape[dim]
    parts = [x, torch.full(shape, fill).to(x.dtype)]
    return torch.cat(parts if side == "right" else parts[::-1], dim)


def random_cases(count, dtypes):
    """(every rank's tensor, the options, what they join to)"""
    rng = random.Random(0)
    for _ in range(count):
        dims = rng.randint(1, 3)
        dim, pad_dim = rng.randrange(-dims, dims), rng.choice([None, rng.randrange(-dims, dims)])
        common, dtype, side = (
            [rng.randint(1, 3) for _ in range(dims)],
            rng.choice(dtypes),
            rng.choice(["left", "right"]),
        )
        parts = []
        for _ in range(dist.get_world_size()):
            shape = list(common)
            for free in {dim, pad_dim} - {None}:
                shape[free] = rng.randint(0, 4)
            parts.append(
                (torch.rand(shape[::-1]) * 99)
                .to(dtype)
                .permute(*range(dims)[::-1])
                .requires_grad_(dtypes == [torch.float64])
            )
        longest = None if pad_dim is None else max(part.shape[pad_dim] for part in parts)
        joined = torch.cat([x if pad_dim is None else padded(x, pad_dim, longest, 1, side) for x in parts], dim)
        yield parts, {"dim": dim, "pad_dim": pad_dim, "side": side}, joined


@on_ranks(2, 3)
def test_gather_and_split_in_any_dtype_and_dim():
    for parts, options, expected in random_cases(80, [torch.float32, torch.bfloat16, torch.int16, torch.bool]):
        mine = parts[dist.get_rank()]
        joined, lengths, widths = ragged_all_gather(mine, fill=1, **options)
        assert_same_bits(joined, expected)
        assert_same_bits(ragged_split(joined, lengths, widths=widths, **options), mine)


@on_ranks(2, 3)
def test_gradients_are_summed_or_sliced():
    rank = dist.get_rank()
    for parts, options, expected in random_cases(40, [torch.float64]):
        upstream = [torch.randn_like(expected) for _ in parts]
        for gradient, total in (("sum", sum(upstream)), ("slice", upstream[rank])):
            joined = ragged_all_gather(parts[rank], fill=1, gradient=gradient, **options).tensor
            torch.testing.assert_close(
                torch.autograd.grad(joined, parts[rank], upstream[rank]),
                torch.autograd.grad(expected, parts[rank], total, retain_graph=True),
            )


@on_ranks(4)
def test_a_split_with_empty_pieces_and_its_gradients():
    rank, x = dist.get_rank(), torch.arange(6.0).view(2, 3).requires_grad_()
    assert ragged_split(torch.arange(5)).tolist() == [[0, 1], [2], [3], [4]][rank]
    for gradient, expected in (("zeros", [(rank + 1) * (i == rank) for i in range(3)]), ("gather", [1, 2, 3])):
        ragged_split(x, gradient=gradient)  # The first may have to make a group.
        with counted_collectives() as counts:
            piece = ragged_split(x, dim=-1, gradient=gradient)
        assert piece.tolist() == x[:, rank : rank + 1].tolist() and not counts
        assert torch.autograd.grad(piece.sum() * (rank + 1), x)[0].tolist() == [expected] * 2


@on_ranks(2)
def test_rows_are_trimmed_to_their_own_pieces_longest():
    piece = ragged_split(torch.ones(3, 6), pad_dim=1, row_widths=[1, 5, 2])
    assert piece.shape == [(2, 5), (1, 2)][dist.get_rank()]


@on_ranks(3)
def test_a_rank_with_none_and_a_group_of_some_ranks():
    rank, pair = dist.get_rank(), dist.new_group([0, 2])
    x = None if rank == 0 else torch.full((rank, 2), float(rank), requires_grad=rank == 1)
    joined, lengths, _ = ragged_all_gather(x)
    assert joined[:, 0].tolist() == [1, 2, 2] and lengths == [0, 1, 2]
    (joined.sum() * 10**rank).backward()
    assert rank != 1 or x.grad.tolist() == [[111, 111]]
    if rank != 1:
        assert ragged_all_gather(torch.tensor([rank]), group=pair).tensor.tolist() == [0, 2]


class Gathering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.after(ragged_all_gather(self.before(x) if len(x) else x, pad_dim=1).tensor).square().sum()


@on_ranks(2)
def test_the_backward_exchange_keeps_out_of_ddps_way():
    model, x = Gathering(), torch.randn(3, 2)
    expected = torch.autograd.grad(model.after(model.before(x)).square().sum(), model.before.weight)[0]
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-6)
    for _ in range(3):
        model.zero_grad()
        wrapped(torch.empty(0) if dist.get_rank() else x).backward()
        torch.testing.assert_close(model.before.weight.grad, expected)


@on_ranks(2)
def test_one_ranks_error_raises_on_both():
    good = torch.ones(3, 1)
    mistakes = [
        (torch.ones(3, 2), {}, ValueError, r"x is float32 \[\*, 1\] on cpu on rank 0 .* \[\*, 2\] on cpu on rank 1"),
        (good.half(), {}, ValueError, "float16"),
        (torch.ones(3), {"pad_dim": 1}, IndexError, "rank 1 .* dim 1 is out of range"),
        ([1], {}, TypeError, "rank 1 .* must be a tensor"),
        (good, {"gradient": "slice"}, ValueError, "gradient is sum on rank 0 .* slice on rank 1"),
        (good, {"gradient": "mean"}, ValueError, "rank 1 .* gradient must be 'sum' or 'slice'"),
        (good, {"side": "left"}, ValueError, "side is right on rank 0 .* left on rank 1"),
        (good, {"fill": 2}, ValueError, "fill is 0 on rank 0 .* 2 on rank 1"),
        (good, {"side": "lfet"}, ValueError, "rank 1 .* side must be"),
        (good.long(), {"pad_dim": 1, "fill": 0.5}, ValueError, "rank 1 .* fill=0.5 cannot be stored"),
    ]
    for x, options, kind, pattern in mistakes:
        with pytest.raises(kind, match=pattern):
            ragged_all_gather(x, **options) if dist.get_rank() else ragged_all_gather(good)
    with pytest.raises(ValueError, match="None on every rank"):
        ragged_all_gather(None)
    for options, pattern in [
        ({"lengths": [1, 1]}, "sums to 2, but x has 3 rows"),
        ({"lengths": [3]}, "the group has 2 ranks"),
        ({"pad_dim": 1}, "exactly one of"),
        ({"pad_dim": 1, "widths": [1, 2]}, "widths holds 2"),
        ({"pad_dim": 1, "row_widths": [1, 1]}, "must have 3 entries"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            ragged_split(good, **options)


@on_ranks(2)
def test_a_gather_has_a_second_derivative():
    rank, x = dist.get_rank(), torch.full((1 + dist.get_rank(), 2), 3.0, requires_grad=True)
    loss = ragged_all_gather(x).tensor.pow(3).sum() * (rank + 1)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    assert (gradient == 3 * 27).all() and (torch.autograd.grad(gradient.sum(), x)[0] == 3 * 18).all()


def test_without_torch_distributed():
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.equal(ragged_split(ragged_all_gather(x).tensor.mul_(1)), x)
    assert torch.autograd.gradgradcheck(lambda x: ragged_all_gather(x, dim=1).tensor.sin(), x)
