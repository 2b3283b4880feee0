"""The exchanges between cards, each beside the bare collective that moves the same bytes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import pymmperf
from bench.device_shapes import run_lengths
from bench.harness import Case, on_both_backends
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.metadata import all_gather_metadata

EXCHANGE_BASELINE = "bare collective"
_ITEMS_PER_RANK = 16


def cases(shapes: Sequence[tuple[int, int]]) -> Iterator[tuple[str, Callable[[torch.device], Case]]]:
    yield "metadata all-gather", _metadata_case
    for rows, width in shapes:
        yield f"dispatch {rows}x{width} a rank", partial(_dispatch_case, rows, width)
        yield f"ragged_all_gather {rows}x{width} a rank", partial(_gather_case, rows, width)


def _rows(device: torch.device, rows: int, width: int) -> Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(dist.get_rank())).bfloat16().to(device)


def _metadata_case(device: torch.device) -> Case:
    group, sizes = dist.group.WORLD, torch.arange(4 * _ITEMS_PER_RANK)

    def ours() -> None:
        with all_gather_metadata(group) as metadata:
            metadata.sizes = sizes.numpy()

    bare = partial(all_gather_equal, sizes, group)  # From the host to the host, as a plan needs it.
    return Case({"native": ours, EXCHANGE_BASELINE: bare}, EXCHANGE_BASELINE, rounds=7)


def _dispatch_case(rows: int, width: int, device: torch.device) -> Case:
    """Every item changes rank. The plan is made in each call, as it is in training."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    lengths = np.array(run_lengths(rows * ranks, _ITEMS_PER_RANK * ranks))
    owners = np.repeat(np.arange(ranks), _ITEMS_PER_RANK)
    destinations = (owners + np.random.default_rng(0).integers(1, ranks, len(owners))) % ranks
    x = _rows(device, int(lengths[owners == rank].sum()), width)
    sent = [int(lengths[(owners == rank) & (destinations == other)].sum()) for other in range(ranks)]
    received = [int(lengths[(owners == other) & (destinations == rank)].sum()) for other in range(ranks)]

    def ours() -> Tensor:
        return ExchangePlan(owners, destinations, dist.group.WORLD).dispatch([x], [lengths])[0]

    def bare(packed: Tensor = x) -> Tensor:
        dist.all_to_all_single(result := x.new_empty(sum(received), width), packed, received, sent)
        return result

    def plain() -> Tensor:
        items = x.split(lengths[owners == rank].tolist())
        return bare(torch.cat([items[i] for i in np.argsort(destinations[owners == rank], kind="stable")]))

    return _checked(ours, plain, bare, x.nbytes)


def _gather_case(rows: int, width: int, device: torch.device) -> Case:
    ranks = dist.get_world_size()
    lengths = run_lengths(rows * ranks, ranks)
    x, even = _rows(device, lengths[dist.get_rank()], width), _rows(device, rows, width)

    def plain() -> Tensor:
        sizes = all_gather_equal(torch.tensor([len(x)], device=device), dist.group.WORLD)[:, 0].tolist()
        padded = all_gather_equal(torch.nn.functional.pad(x, (0, 0, 0, max(sizes) - len(x))), dist.group.WORLD)
        return torch.cat([part[:size] for part, size in zip(padded, sizes, strict=True)])

    bare = partial(all_gather_equal, even, dist.group.WORLD)
    return _checked(lambda: pymmperf.ragged_all_gather(x).tensor, plain, bare, even.nbytes * (ranks - 1))


def _checked(ours: Callable[[], Tensor], plain: Callable[[], Tensor], bare: Callable[[], Tensor], size: int) -> Case:
    if not torch.equal(ours(), plain()):
        raise RuntimeError("an exchange differs from plain torch")
    contenders = {**on_both_backends(ours), "plain torch": plain, EXCHANGE_BASELINE: bare}
    return Case(contenders, EXCHANGE_BASELINE, rounds=7, facts={"bytes that rank 0 sends": size})
