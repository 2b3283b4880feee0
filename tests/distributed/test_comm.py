"""`Route`, the size exchange and separate groups, on three gloo ranks."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

import pymmperf
from pymmperf.distributed import Route, SizeExchange, collectives
from pymmperf.distributed.groups import separate_group, timeout_of
from pymmperf.distributed.tensor_meta import main_device
from tests.support.helpers import assert_same_bits
from tests.support.ranks import GROUP_TIMEOUT, on_ranks

WORLD_SIZE = 3


def random_routes(count):
    """(route, the items this rank owns, the items it should receive, a random generator that all ranks share)"""
    rng, rank = random.Random(0), dist.get_rank()
    for _ in range(count):
        items = rng.randint(0, 7)
        owners, destinations = ([rng.randrange(WORLD_SIZE) for _ in range(items)] for _ in range(2))
        if rng.random() < 0.1:
            destinations = owners
        owned = [item for item in range(items) if owners[item] == rank]
        received = sorted((item for item in range(items) if destinations[item] == rank), key=owners.__getitem__)
        yield Route(owners, destinations, dist.group.WORLD), items, owned, received, rng


def joined(parts, chosen, empty, dim=0):
    return torch.cat([empty, *(parts[item] for item in chosen)], dim)


@on_ranks(WORLD_SIZE)
def test_items_arrive_and_return_in_any_dtype_and_dim():
    for route, items, owned, received, rng in random_routes(60):
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.float8_e5m2, torch.cdouble])
        dim, width = rng.choice([0, 1, -1]), rng.choice([0, 1, 3])
        lengths = [rng.randint(0, 4) for _ in range(items)]
        *parts, empty = [(torch.rand(n, width) * 99).to(dtype).movedim(0, dim) for n in [*lengths, 0]]
        mine = joined(parts, owned, empty, dim)
        with pymmperf.use_backend("python" if dist.get_rank() == 1 else "native"):
            arrived = route.send(mine, lengths, dim=dim)
            assert route.received.tolist() == received
            assert_same_bits(arrived, joined(parts, received, empty, dim))
            assert_same_bits(route.send_back_all([arrived], [lengths], dim=dim)[0], mine)


@on_ranks(WORLD_SIZE)
def test_gradients_travel_both_ways():
    for route, items, owned, received, rng in random_routes(30):
        pooled_lengths = [rng.randint(0, 3) for _ in range(items)]
        parts, upstream = ([torch.randn(rows * n, 2) for n in pooled_lengths] for rows in (2, 1))
        empty = torch.empty(0, 2)

        def encode(x, scale):
            return (x * scale).sin().view(-1, 2, 2).sum(1)

        mine, scale = joined(parts, owned, empty).requires_grad_(), torch.tensor(1.5, requires_grad=True)
        encoded = encode(route.send(mine, [2 * n for n in pooled_lengths]), scale)
        (result,) = route.send_back_all([encoded], [pooled_lengths])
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
    monkeypatch.setattr(collectives, "device_types", lambda _: ["meta"])
    monkeypatch.setattr(collectives, "host_data_device", lambda _: torch.device("meta"))
    with FakeTensorMode():
        x = torch.zeros(3)
        results = collectives.all_gather_equal(x, group), collectives.all_to_all_flat(x, [1, 2], [1, 4], group)
    assert [(result.shape, result.is_cpu) for result in results] == [((2, 3), True), ((5,), True)]
    assert [given.device.type for call in fake_dist.method_calls for given in call.args[:2]] == ["meta"] * 4


def test_mixed_tensors_meet_on_the_accelerator():
    on_host, on_device = torch.zeros(1), torch.zeros(1, device="meta")
    assert (main_device([on_host, on_device]), main_device([on_host])) == (on_device.device, on_host.device)


@on_ranks(WORLD_SIZE)
def test_bad_routes_are_refused():
    with pytest.raises(ValueError, match=r"destinations\[0\] = 3"):
        Route([0], [3], dist.group.WORLD)
    route = Route([0, 1, 2], [1, 2, 0], dist.group.WORLD)
    with pytest.raises(ValueError, match=r"x has 2 rows .* have 1"):
        route.send(torch.zeros(2), [1, 1, 1])
    with pytest.raises(ValueError, match="lengths has 1 entries"):
        route.send_back_all([torch.zeros(1)], [[1]])


@on_ranks(WORLD_SIZE)
def test_the_size_exchange_grows():
    exchange = SizeExchange(dist.group.WORLD, capacity=2)
    for lists in ([[1], [], [2, 3]], [[], list(range(50)), [-(2**63)]], [[], [], []]):
        assert [found.tolist() for found in exchange.gather(lambda lists=lists: lists[dist.get_rank()])] == lists


@on_ranks(WORLD_SIZE)
def test_one_ranks_fault_is_raised_on_all():
    exchange = SizeExchange(dist.group.WORLD, capacity=2)

    def describe():
        if dist.get_rank() > 0:
            raise IndexError(f"größe {dist.get_rank()}")
        return [1]

    with pytest.raises(IndexError, match=r"on rank 1 of the group: größe 1$"):
        exchange.gather(describe)
    assert len(exchange.gather(list)) == WORLD_SIZE


@on_ranks(WORLD_SIZE)
def test_forms_that_never_repeat_are_forgotten():
    exchange = SizeExchange(dist.group.WORLD, 8)
    for step in [*range(100), 0]:
        forms = exchange.gather_with_form(lambda step=step: ((step, dist.get_rank()), [])).forms
        assert forms == [(step, rank) for rank in range(WORLD_SIZE)]
    assert len(exchange._memory.forms) <= 256 + WORLD_SIZE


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
