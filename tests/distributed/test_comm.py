"""`ExchangePlan`, `all_gather_metadata` and separate groups, on three gloo ranks."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

import pymmperf
from pymmperf._utils.versions import timeout_of
from pymmperf.distributed import collectives
from pymmperf.distributed import metadata as metadata_module
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.groups import SOLO, separate_group
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.distributed.tensor_meta import main_device
from pymmperf.distributed.transfers import Transfers
from tests.support.helpers import assert_same_bits
from tests.support.ranks import GROUP_TIMEOUT, counted_collectives, on_ranks

WORLD_SIZE = 3


def random_plans(count):
    """(plan, the items this rank owns, the items it should receive, a random generator that all ranks share)"""
    rng, rank = random.Random(0), dist.get_rank()
    for _ in range(count):
        items = rng.randint(0, 7)
        owners, destinations = ([rng.randrange(WORLD_SIZE) for _ in range(items)] for _ in range(2))
        if rng.random() < 0.1:
            destinations = owners
        owned = [item for item in range(items) if owners[item] == rank]
        received = sorted((item for item in range(items) if destinations[item] == rank), key=owners.__getitem__)
        yield ExchangePlan(owners, destinations, dist.group.WORLD), items, owned, received, rng


def joined(parts, chosen, empty, dim=0):
    return torch.cat([empty, *(parts[item] for item in chosen)], dim)


@on_ranks(WORLD_SIZE)
def test_items_arrive_and_return_in_any_dtype_and_dim():
    for plan, items, owned, received, rng in random_plans(60):
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.float8_e5m2, torch.cdouble])
        dim, width = rng.choice([0, 1, -1]), rng.choice([0, 1, 3])
        lengths = [rng.randint(0, 4) for _ in range(items)]
        *parts, empty = [(torch.rand(n, width) * 99).to(dtype).movedim(0, dim) for n in [*lengths, 0]]
        mine = joined(parts, owned, empty, dim)
        with pymmperf.use_backend("python" if dist.get_rank() == 1 else "native"):
            (arrived,) = plan.dispatch([mine], [lengths], dim=dim)
            assert plan.received.tolist() == received
            assert_same_bits(arrived, joined(parts, received, empty, dim))
            assert_same_bits(plan.combine([arrived], [lengths], dim=dim)[0], mine)


@on_ranks(WORLD_SIZE)
def test_gradients_travel_both_ways():
    for plan, items, owned, received, rng in random_plans(30):
        pooled_lengths = [rng.randint(0, 3) for _ in range(items)]
        parts, upstream = ([torch.randn(rows * n, 2) for n in pooled_lengths] for rows in (2, 1))
        empty = torch.empty(0, 2)

        def encode(x, scale):
            return (x * scale).sin().view(-1, 2, 2).sum(1)

        mine, scale = joined(parts, owned, empty).requires_grad_(), torch.tensor(1.5, requires_grad=True)
        encoded = encode(plan.dispatch([mine], [[2 * n for n in pooled_lengths]])[0], scale)
        (result,) = plan.combine([encoded], [pooled_lengths])
        gradients = torch.autograd.grad(result, (mine, scale), joined(upstream, owned, empty))

        at_home, encoded_here = encode(mine, scale), encode(joined(parts, received, empty), scale)
        torch.testing.assert_close(result, at_home)
        torch.testing.assert_close(gradients[0], torch.autograd.grad(at_home, mine, joined(upstream, owned, empty))[0])
        torch.testing.assert_close(
            gradients[1], torch.autograd.grad(encoded_here, scale, joined(upstream, received, empty))[0]
        )


def test_cpu_tensors_cross_a_group_that_carries_only_an_accelerators(monkeypatch):
    group, fake_dist = mock.Mock(size=lambda: 2), mock.Mock()
    monkeypatch.setattr(collectives, "dist", fake_dist)
    monkeypatch.setattr("pymmperf._utils.versions.dist", fake_dist)
    monkeypatch.setattr(collectives, "device_types", lambda _: ["meta"])
    monkeypatch.setattr(collectives, "host_data_device", lambda _: torch.device("meta"))
    with FakeTensorMode():
        x = torch.zeros(3)
        results = collectives.all_gather_equal(x, group), collectives.all_to_all_flat(x, [1, 2], [1, 4], group)
    assert [(result.shape, result.is_cpu) for result in results] == [((2, 3), True), ((5,), True)]
    assert [given.device.type for call in fake_dist.method_calls for given in call.args[:2]] == ["meta"] * 4


def test_a_sum_is_staged_through_the_device_that_the_group_carries(monkeypatch):
    staged, x = torch.tensor([1.0, 2.0]), mock.Mock(device=torch.device("meta"))
    x.detach().to.return_value = staged
    monkeypatch.setattr(collectives.dist, "all_reduce", lambda carried, group: carried.mul_(2))
    collectives.all_reduce_sum(x, SOLO)
    x.detach().to.assert_called_once_with(torch.device("cpu"))
    assert x.copy_.call_args.args[0].tolist() == [2, 4]


def test_mixed_tensors_meet_on_the_accelerator():
    on_host, on_device = torch.zeros(1), torch.zeros(1, device="meta")
    assert (main_device([on_host, on_device]), main_device([on_host])) == (on_device.device, on_host.device)


@on_ranks(WORLD_SIZE)
def test_bad_plans_are_refused():
    with pytest.raises(ValueError, match=r"destinations\[0\] = 3"):
        ExchangePlan([0], [3], dist.group.WORLD)
    plan = ExchangePlan([0, 1, 2], [1, 2, 0], dist.group.WORLD)
    with pytest.raises(ValueError, match=r"x has 2 rows .* have 1"):
        plan.dispatch([torch.zeros(2)], [[1, 1, 1]])
    with pytest.raises(ValueError, match="lengths has 1 entries"):
        plan.combine([torch.zeros(1)], [[1]])


@on_ranks(WORLD_SIZE)
def test_tensors_of_any_kinds_share_one_collective_that_can_be_awaited_later():
    kinds = [(torch.bool, 0), (torch.float64, 1), (torch.bfloat16, 0), (torch.cdouble, 0)]
    for plan, items, owned, received, rng in random_plans(30):
        lengths = [[rng.randint(0, 3) for _ in range(items)] for _ in kinds]
        parts = [
            [(torch.rand(n, 3) * 2).floor().to(dtype).movedim(0, dim) for n in [*rows, 0]]
            for (dtype, dim), rows in zip(kinds, lengths, strict=True)
        ]
        dims = [dim for _, dim in kinds]
        mine = [joined(each, owned, each[-1], dim) for each, dim in zip(parts, dims, strict=True)]
        with counted_collectives() as counts:
            arrived = plan.dispatch(mine, lengths, dim=dims, async_op=True).wait()
        assert counts == ({} if plan.is_identity else {"all_to_all": 1})
        for found, each, dim in zip(arrived, parts, dims, strict=True):
            assert_same_bits(found, joined(each, received, each[-1], dim))


@on_ranks(WORLD_SIZE)
def test_an_item_may_go_to_several_ranks_or_none_and_its_gradients_add_up():
    rng, rank, empty = np.random.default_rng(0), dist.get_rank(), torch.empty(0, 2)
    for _ in range(40):
        owners, lengths = rng.integers(WORLD_SIZE, size=6), rng.integers(4, size=6)
        goes_to = rng.random((6, WORLD_SIZE)) < 0.5
        items, targets = np.nonzero(goes_to)
        held, wanted = np.flatnonzero(owners == rank), rng.permutation(6)
        wanted = wanted[goes_to[wanted, rank]]
        plan = ExchangePlan.from_transfers(6, Transfers(items, owners[items], targets, held, wanted, dist.group.WORLD))
        parts = [torch.randn(n, 2) for n in lengths]
        mine = joined(parts, held, empty).requires_grad_()
        (arrived,) = plan.dispatch([mine], [lengths], async_op=True).wait()
        assert torch.equal(arrived, joined(parts, wanted, empty))
        (gradient,) = torch.autograd.grad(arrived.square().sum() * (rank + 1), mine, create_graph=True)
        weights = (goes_to * np.arange(1, WORLD_SIZE + 1)).sum(1).tolist()
        expected = joined(
            [2 * weight * torch.ones_like(x) for weight, x in zip(weights, parts, strict=True)], held, empty
        )
        torch.testing.assert_close(gradient, expected * mine)
        torch.testing.assert_close(torch.autograd.grad(gradient.sum(), mine)[0], expected)


def gather(sizes=(), info=None):
    with all_gather_metadata(dist.group.WORLD) as metadata:
        metadata.sizes, metadata.info = sizes, info
    return metadata


@on_ranks(WORLD_SIZE)
def test_the_metadata_buffer_grows_and_shrinks_again():
    for lists in ([[1], [], [2, 3]], [[], list(range(10_000)), [-(2**63)]], [[], [], []]):
        assert [found.tolist() for found in gather(lists[dist.get_rank()]).all_sizes] == lists
    with mock.patch.object(metadata_module, "all_gather_equal", wraps=collectives.all_gather_equal) as spy:
        for _ in range(20):
            gather([1])
    assert spy.call_count == 20 and spy.call_args.args[0].nbytes == 1024


@on_ranks(WORLD_SIZE)
def test_one_ranks_error_is_raised_on_all():
    with pytest.raises(IndexError, match=r"on rank 1 of the group: größe 1$"), all_gather_metadata(dist.group.WORLD):
        if dist.get_rank() > 0:
            raise IndexError(f"größe {dist.get_rank()}")
    with pytest.raises(RuntimeError, match="StopIteration"), all_gather_metadata(dist.group.WORLD):
        next(iter(range(dist.get_rank())))
    with pytest.raises(Exception, match="pickle"):
        gather(info=(lambda: None) if dist.get_rank() == 1 else None)
    assert len(gather().all_sizes) == WORLD_SIZE


class BadImage(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")
        self.path = path


@on_ranks(WORLD_SIZE)
def test_an_exception_keeps_its_class():
    class Local(Exception):
        pass

    world, is_failing = dist.group.WORLD, dist.get_rank() == 1
    errors = BadImage("a.png", "cut short"), FileNotFoundError(2, "gone", "a.png"), torch.OutOfMemoryError("a.png")
    for error in (*errors, Local("a.png")):
        kind = type(error) if is_failing or error in errors else RuntimeError
        with pytest.raises(kind, match=r"a\.png") as caught, all_gather_metadata(world), all_gather_metadata(world):
            if is_failing:
                raise error
        assert caught.value is error if is_failing else "on rank 1" in str(caught.value)
        assert is_failing or isinstance(caught.value, (RuntimeError, OSError))


@on_ranks(WORLD_SIZE)
def test_unequal_options_and_data_are_named():
    is_odd = dist.get_rank() == 2
    with (
        pytest.raises(ValueError, match="within dp_group, mode is a on rank 0 of the group, but b on rank 2"),
        all_gather_metadata(dist.group.WORLD, "dp_group") as metadata,
    ):
        metadata.same.update(size=1, mode="b" if is_odd else "a")
    with (
        pytest.raises(ValueError, match="the ranks of dp_group need the same labels, but ranks 0 and 2 differ; hint"),
        all_gather_metadata(dist.group.WORLD, "dp_group", "; hint") as metadata,
    ):
        metadata.same_data.update(ids=[1], labels=[1, int(is_odd)])


@on_ranks(WORLD_SIZE)
def test_objects_that_never_repeat_are_forgotten():
    for step in [*range(100), 0]:
        assert gather(info=(step, dist.get_rank())).infos == [(step, rank) for rank in range(WORLD_SIZE)]
    assert len(metadata_module._histories[dist.group.WORLD].objects) <= 256 + WORLD_SIZE


@on_ranks(WORLD_SIZE)
def test_separate_groups_keep_members_and_time_out():
    everyone = separate_group(None)
    assert everyone is not dist.group.WORLD and everyone.size() == WORLD_SIZE and timeout_of(everyone) == GROUP_TIMEOUT
    assert separate_group(dist.group.WORLD) is everyone
    outer, middle = dist.new_group([0, 2]), dist.new_group([1])
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=separate_group(middle if dist.get_rank() == 1 else outer))
    assert total == [2, 1, 2][dist.get_rank()]
    with pytest.raises(ValueError, match="rank 1 is not a process group"):
        separate_group(outer)
    with pytest.raises(ValueError, match=r"rank 1 gave the group \[0, 1, 2\], but rank 0 gave \[0, 2\]"):
        separate_group(None if dist.get_rank() == 1 else outer)
