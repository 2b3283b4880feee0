"""Timing a case on several ranks: of one thread each over gloo, or of one card each. The slowest sets the time."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import pymmperf
from bench.card import Card
from bench.harness import Case, measure

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


@dataclass(frozen=True)
class OnRanks:
    make_case: Callable[[], Case]
    """Called on every rank, so it must be picklable: a function of a module, or a `partial` of one."""
    world_size: int = 2

    def measure(self, title: str, rounds: int | None) -> dict[str, Any]:
        result = run_on_ranks(partial(_measure, self.make_case, title, rounds), self.world_size)[0]
        return {**result, "ranks": self.world_size}


class OnCards(NamedTuple):
    """A case for several cards, whose `make_case` takes the rank's device."""

    make_case: Callable[[torch.device], Case]


def measure_on_cards(
    cases: dict[str, OnCards], device_type: str, cards: int, rounds: int | None, is_smoke: bool
) -> list[dict[str, Any]]:
    """All in one launch, since connecting cards takes longer than most cases."""
    measure_all = partial(_measure_on_card, cases, device_type, rounds, is_smoke)
    return [{**result, "ranks": cards} for result in run_on_ranks(measure_all, cards, device_type=device_type)[0]]


def _measure_on_card(
    cases: dict[str, OnCards], device_type: str, rounds: int | None, is_smoke: bool
) -> list[dict[str, Any]]:
    if device_type == "cpu":  # Only the tests come here, to run these cases without a card.
        return [measure(name, case.make_case(torch.device("cpu")), rounds) for name, case in cases.items()]
    card = Card(torch.device(device_type, dist.get_rank()))
    return [card.measure(name, partial(case.make_case, card.device), rounds, is_smoke) for name, case in cases.items()]


def run_on_ranks(
    function: Callable[[], Any], world_size: int, start_method: str = "spawn", device_type: str = "cpu"
) -> list[Any]:
    """What `function` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = function, world_size, folder, device_type
        mp.start_processes(_run_rank, arguments, world_size, start_method=start_method)
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _measure(make_case: Callable[[], Case], title: str, rounds: int | None) -> dict[str, Any]:
    return measure(title, make_case(), rounds)


def _run_rank(rank: int, function: Callable[[], Any], world_size: int, folder: str, device_type: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    pymmperf.set_backend("native")
    torch.get_device_module(device_type).set_device(rank)
    dist.init_process_group(_BACKENDS[device_type], f"file://{folder}/store", timedelta(minutes=5), world_size, rank)
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(function()))
    dist.barrier()
    dist.destroy_process_group()
