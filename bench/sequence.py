"""Label resharding and the zigzag gather, on two ranks."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import pymmperf
from bench.harness import Case, on_both_backends
from bench.ranks import OnRanks
from pymmperf.backend.flag import requested_backend

_WIDTH = 1024


def _loss_case(tokens: int, width: int, vocabulary: int, labelled: float) -> Case:
    """Forward and backward on contiguous shards, with labels on the last tokens only."""
    torch.manual_seed(0)
    sharding, labels = pymmperf.SequenceSharding(tokens, dist.group.WORLD), torch.randint(vocabulary, (1, tokens))
    labels[:, : round((1 - labelled) * tokens)] = -100
    hidden = sharding.split(torch.randn(1, tokens, width)).requires_grad_()
    weight = torch.randn(vocabulary, width).mul_(width**-0.5).requires_grad_()

    def step(reshard: bool) -> tuple[Tensor, ...]:
        loss, logged = pymmperf.causal_lm_loss(hidden, weight, labels, sharding=sharding, reshard=reshard)
        return logged, *torch.autograd.grad(loss, (hidden, weight))

    even_share = round(labelled * tokens) // dist.get_world_size()
    assigned = torch.randn(even_share, width, requires_grad=True)

    def already_even() -> tuple[Tensor, ...]:
        """The floor. Where cores share a cache or execution units, it is more than half of the unresharded time."""
        return torch.autograd.grad(
            pymmperf.linear_cross_entropy(assigned, weight, labels[0, -even_share:]), (assigned, weight)
        )

    # Each rank's part of the weight's gradient does differ.
    torch.testing.assert_close(step(True)[:2], step(False)[:2])
    peers = {"not resharded": partial(step, False), "an even share, no collectives": already_even}
    return Case({**on_both_backends(partial(step, True)), **peers}, "native", rounds=9)


def _logits_case(tokens: int, vocabulary: int) -> Case:
    logits, labels = torch.randn(1, tokens, vocabulary).bfloat16(), torch.randint(vocabulary, (1, tokens))
    shifted = F.pad(labels[0, 1:], (0, 1), value=-100)
    logits.requires_grad_()

    def ours() -> tuple[Tensor, ...]:
        return torch.autograd.grad(pymmperf.causal_lm_loss(logits, None, labels)[0], logits)

    def plain() -> tuple[Tensor, ...]:
        return torch.autograd.grad(F.cross_entropy(logits.flatten(0, 1).float(), shifted), logits)

    torch.testing.assert_close(ours(), plain())
    return Case({**on_both_backends(ours), "plain torch": plain}, "native", rounds=9)


def _join_scale_reorder(shards: list[Tensor], scale: float) -> Tensor:
    blocks = 2 * len(shards)
    order = torch.tensor([*range(0, blocks, 2), *range(blocks - 1, 0, -2)])
    joined = torch.cat(shards, dim=1)
    scaled = joined if scale == 1 else joined.mul_(scale)
    return scaled.unflatten(1, (blocks, -1)).index_select(1, order).flatten(1, 2)


def _join_in_order(shards: list[Tensor], scale: float) -> Tensor:
    """The best that plain torch can do: joining the blocks in their final order saves a pass."""
    halves = [shard.chunk(2, dim=1) for shard in shards]
    joined = torch.cat([first for first, _ in halves] + [second for _, second in reversed(halves)], dim=1)
    return joined if scale == 1 else joined.mul_(scale)


def _gather_case(mebibytes: int, with_collective: bool) -> Case:
    """Of [2, tokens, width] in bf16. The local work is scaled, as it is when it gathers a split's gradient."""
    torch.manual_seed(dist.get_rank())
    ranks, tokens = dist.get_world_size(), (mebibytes << 20) // (2 * _WIDTH * torch.bfloat16.itemsize)
    sharding = pymmperf.SequenceSharding(tokens, dist.group.WORLD, order="zigzag")
    arrived = torch.randn(ranks, 2, tokens // ranks, _WIDTH).bfloat16()

    def ours() -> Tensor:
        if with_collective:
            return sharding.gather(arrived[0])
        return sharding.division.from_blocks(arrived.view(-1), (2, tokens, _WIDTH), 1, 1 / ranks, requested_backend())

    def plain(join: Callable[[list[Tensor], float], Tensor]) -> Tensor:
        if not with_collective:
            return join(list(arrived), 1 / ranks)
        shards = [torch.empty_like(shard) for shard in arrived]
        dist.all_gather(shards, arrived[0])
        return join(shards, 1)

    peers = {
        "join, reorder" if with_collective else "join, scale, reorder": partial(plain, _join_scale_reorder),
        "join in order" if with_collective else "join in order, scale": partial(plain, _join_in_order),
    }
    for peer in peers.values():
        assert torch.equal(ours(), peer())
    return Case({**on_both_backends(ours), **peers}, "native", rounds=25)


def cases() -> Iterator[tuple[str, OnRanks | partial[Case]]]:
    for name, labelled in (("the last quarter", 0.25), ("every token", 1.0)):
        tokens = round(2048 / labelled)
        yield f"sequence: resharded loss, labels on {name}", OnRanks(partial(_loss_case, tokens, 896, 32_000, labelled))
    for mebibytes in (4, 16, 64):
        yield f"sequence: zigzag gather, local work {mebibytes} MiB", OnRanks(partial(_gather_case, mebibytes, False))
    yield "sequence: zigzag gather, with its collective 64 MiB", OnRanks(partial(_gather_case, 64, True))
    yield "sequence: loss from bf16 logits 2048x32000", partial(_logits_case, 2048, 32_000)
