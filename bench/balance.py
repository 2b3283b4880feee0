"""The balancers: a real encoder's step on two ranks, and one rank's planning in a large job."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from bench import image_sizes
from bench.harness import Case
from bench.rank_table import heapq_greedy
from bench.ranks import OnRanks
from pymmperf.balance.encoder import EncoderBalancer
from pymmperf.balance.encoder.call import EncoderCall
from pymmperf.balance.encoder.inputs import CallInfo, InputMetas, read_items
from pymmperf.balance.encoder.runner import EncoderRunner
from pymmperf.balance.plans import Assignment, Items, Placement, assign_by_cost
from pymmperf.balance.samples.schedule import as_given, plan_schedule
from pymmperf.cli.patches import PatchGrid
from pymmperf.distributed.groups import separate_group
from pymmperf.integrations.transformers.models.qwen import describe_vision_encoder, patch_width

_STEPS, _IMAGES_PER_RANK = 8, 4
_JOB_SIZES, _ITEMS_PER_RANK = (1024, 4096, 16384), 16


def cases(size_lists: dict[str, np.ndarray]) -> Iterator[tuple[str, Callable[[], Case] | OnRanks]]:
    for name, pixel_sizes in size_lists.items():
        patches = np.array([image_sizes.patches(*size) for size in pixel_sizes.tolist()])
        yield f"encoder step 2x{_IMAGES_PER_RANK} {name}", OnRanks(partial(_step_case, pixel_sizes))
        yield f"encoder planning by job size {name}", partial(_scaling_case, _encoder_planning, patches)
        yield f"sample planning by job size {name}", partial(_scaling_case, _sample_planning, patches)


def _assign_greedily(placement: Placement, items: Items) -> Assignment:
    """The usual longest-first greedy, which ignores owners. It gets the same exchange as the planner."""
    return Assignment(
        items.owners, np.array(heapq_greedy(items.costs.tolist(), placement.encoder_count), dtype=np.int64)
    )


class _NoWork(nn.Module):
    """Features of the right shape for nothing, which leaves the time of planning and exchange."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.row = nn.Parameter(torch.zeros(width))

    def forward(self, hidden_states: Tensor, grid_thw: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"pooler_output": self.row.expand(len(hidden_states) // 4, -1)}


def _step_case(pixel_sizes: np.ndarray) -> Case:
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    config = qwen.Qwen2_5_VLVisionConfig(
        depth=4, hidden_size=128, intermediate_size=384, num_heads=2, out_hidden_size=256, fullatt_block_indexes=[3]
    )
    torch.manual_seed(0)
    stock = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config)
    ours, greedy, no_work = copy.deepcopy(stock), copy.deepcopy(stock), _NoWork(config.out_hidden_size)
    spec, placement = describe_vision_encoder(config), Placement.data_parallel(dist.get_world_size())
    balancers = {
        "balance_encoder": pymmperf.balance_encoder(ours, spec),
        "greedy": EncoderBalancer(
            greedy, EncoderRunner("greedy", spec, placement, separate_group(None), _assign_greedily)
        ),
    }
    pymmperf.balance_encoder(no_work, spec)

    drawn = np.random.default_rng(0).choice(pixel_sizes, (_STEPS, dist.get_world_size(), _IMAGES_PER_RANK))
    grids = [torch.tensor([(1, *2 * PatchGrid().cells(size)) for size in step]) for step in drawn[:, dist.get_rank()]]
    batches = [(torch.randn(int(grid.prod(1).sum()), patch_width(config)), grid) for grid in grids]

    def train(encoder: nn.Module) -> None:
        for pixels, grid in batches:
            encoder(pixels, grid_thw=grid)["pooler_output"].square().mean().backward()

    contenders = {
        "balance_encoder": partial(train, DistributedDataParallel(ours)),
        "no balancing": partial(train, DistributedDataParallel(stock)),
        "greedy": partial(train, DistributedDataParallel(greedy)),
        "planning and exchange alone": partial(train, no_work),
    }
    for name in balancers:
        contenders[name]()
    facts = {"steps": _STEPS, **{name: str(balancer.total) for name, balancer in balancers.items()}}
    return Case(contenders, "balance_encoder", rounds=7, facts=facts)


class _ImaginaryGroup(SimpleNamespace):
    """Planning only asks a group for its size and this rank."""

    __hash__ = object.__hash__


def _encoder_planning(patches: np.ndarray, ranks: int) -> Callable[[], object]:
    """All that a rank does on the host between the metadata all-gather and the exchange, out and back."""
    group: Any = _ImaginaryGroup(size=lambda: ranks, rank=lambda: 0)
    spec, placement = pymmperf.EncoderSpec(inputs={0: pymmperf.Rows()}, sizes=1), Placement.data_parallel(ranks)
    info = CallInfo(InputMetas((None,), (), None), (False,), {}, None, False)
    costs = image_sizes.cost(patches).astype(np.float64).view(np.int64)
    tables = np.stack([patches, costs, patches, patches // 4], axis=1).reshape(ranks, -1)
    gathered = list(np.pad(tables, [(0, 0), (1, 0)]))

    def plan() -> object:
        items = read_items(spec, (), gathered)
        call = EncoderCall(spec, placement, group, info, items, assign_by_cost(placement, items))
        directions = call.exchange._dispatch, call.exchange._combine
        return [(each.forward._local, each.forward.moved) for each in directions], call.report()

    return plan


def _sample_planning(patches: np.ndarray, ranks: int) -> Callable[[], object]:
    """Four micro-batches of four samples."""
    costs, owners = image_sizes.cost(patches).astype(np.float64), np.repeat(np.arange(ranks), _ITEMS_PER_RANK)
    return partial(plan_schedule, costs, patches, owners, ranks, 4, 0.01)


def _scaling_case(prepare: Callable[[np.ndarray, int], Callable[[], object]], patches: np.ndarray) -> Case:
    random, items = np.random.default_rng(0), [ranks * _ITEMS_PER_RANK for ranks in _JOB_SIZES]
    contenders = {
        f"{ranks} ranks": prepare(random.choice(patches, count), ranks)
        for ranks, count in zip(_JOB_SIZES, items, strict=True)
    }
    facts: dict[str, Any] = {"n log n": [round(n * math.log(n) / (items[0] * math.log(items[0])), 1) for n in items]}
    if prepare is _sample_planning:
        facts["busiest over mean, 64 ranks"] = {
            f"micro-batch {size}": _sample_quality(patches, size) for size in (1, 4)
        }
    return Case(contenders, next(iter(contenders)), rounds=15, facts=facts)


def _sample_quality(patches: np.ndarray, micro_batch_size: int) -> dict[str, float]:
    ranks, total = 64, pymmperf.BalanceReport()
    owners = np.repeat(np.arange(ranks), _ITEMS_PER_RANK)
    for seed in range(20):
        sizes = np.random.default_rng(seed).choice(patches, len(owners))
        costs = image_sizes.cost(sizes).astype(np.float64)
        schedule = plan_schedule(costs, sizes, owners, ranks, micro_batch_size, 0.01)
        loads = (each.loads(costs, ranks) for each in (as_given(owners, micro_batch_size), schedule))
        total += pymmperf.BalanceReport.of_loads(*loads, len(owners), int((schedule.ranks != owners).sum()), 0)
    found = {"before": total.imbalance_before, "after": total.imbalance_after, "moved": total.items_moved / total.items}
    return {name: round(value, 3) for name, value in found.items()}
