"""Stopping `balance_samples` anywhere, and going on from a saved state or in a second loop."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from pymmperf import balance_samples
from tests.support.grid import from_all_ranks
from tests.support.helpers import ROOT
from tests.support.rank_pool import RankPool
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.toy_samples import text

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

SAMPLES, EPOCHS = 22, 2
KINDS = ("sampler", "shuffle", "stream", "workers", "stateless")


def collate(numbers):
    return text([2 + n * 7 % 11 for n in numbers], number=torch.tensor(numbers))


def augment(numbers):
    """The lengths, and so the plan, differ between runs."""
    return text([random.SystemRandom().randint(2, 12) for _ in numbers], number=torch.tensor(numbers))


class Shard(IterableDataset):
    def __init__(self, numbers):
        self.numbers, self.done = numbers, 0

    def __iter__(self):
        while self.done < len(self.numbers):
            self.done += 1
            yield self.numbers[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def make_balancer(kind):
    uneven = range(SAMPLES)[[slice(15), slice(15, None)][dist.get_rank()]]
    sampled = {"dataset": range(SAMPLES), "sampler": DistributedSampler(range(SAMPLES), dist.get_world_size())}
    options = {
        "shuffle": {"dataset": uneven, "shuffle": True, "collate_fn": augment},
        "stream": {"dataset": Shard(uneven)},
        "workers": {**sampled, "num_workers": 1, "multiprocessing_context": "fork"},
    }.get(kind, sampled)
    loader = (DataLoader if kind == "stateless" else StatefulDataLoader)(
        batch_size=2, **{"collate_fn": collate} | options
    )
    return balance_samples(loader, batches_per_step=2, prefetch=0 if kind == "sampler" else 4)


def numbers_in(batch):
    return [n for n in batch["number"].tolist() if batch["input_ids"].shape[1] > 1]


def train(balancer, save=lambda seen: None):
    seen = []
    for epoch in range(balancer.epoch, EPOCHS):
        balancer.set_epoch(epoch)
        save(seen)
        for batch in balancer:
            seen.append((epoch, numbers_in(batch), balancer.origins, balancer.ends_step))
            save(seen)
        save(seen)
    return seen


def save_everywhere(folder, _device):
    for kind in KINDS:
        balancer, stops = make_balancer(kind), []
        seen = train(balancer, lambda seen: stops.append((len(seen), balancer.state_dict())))  # noqa: B023
        torch.save((seen, stops, balancer.total.items), folder / f"{kind}{dist.get_rank()}.pt")


def resume_everywhere(folder, _device):
    for kind in KINDS:
        seen, stops, items = torch.load(folder / f"{kind}{dist.get_rank()}.pt", weights_only=True)
        assert len(stops) > 15 and items == SAMPLES * EPOCHS
        for done, state in stops[:: 5 if kind == "workers" else 1]:
            balancer = make_balancer(kind)
            balancer.load_state_dict(state)
            whole = seen[:done] + train(balancer)
            trained = [(epoch, n) for own in from_all_ranks(whole) for epoch, numbers, *_ in own for n in numbers]
            assert sorted(trained) == list(itertools.product(range(EPOCHS), range(SAMPLES))), (kind, done)
            assert balancer.total.items == items and (kind == "shuffle" or whole == seen), (kind, done)


def test_new_processes_train_on_every_sample_once_from_any_micro_batch(tmp_path):
    for job in (save_everywhere, resume_everywhere):
        pool = RankPool(2, tmp_path)
        try:
            pool.run(partial(job, tmp_path))
        finally:
            pool.close()


@on_ranks(2)
def test_a_distributed_checkpoint_keeps_each_ranks_part(tmp_path):
    stopped, resumed = make_balancer("sampler"), make_balancer("sampler")
    stopped.set_epoch(3)
    next(stopped)
    dcp.save({"data": stopped}, checkpoint_id=tmp_path)
    dcp.load({"data": resumed}, checkpoint_id=tmp_path)
    rest = [numbers_in(batch) for batch in iter(partial(next, stopped, None), None)]
    assert resumed.epoch == 3 and len(rest) == 5 and list(map(numbers_in, resumed)) == rest


@on_ranks(2)
def test_a_wrong_state_on_one_rank_raises_on_all():
    balancer = make_balancer("sampler")
    early = balancer.state_dict()
    next(balancer)
    state = balancer.state_dict()
    for wrong, pattern in [
        (early, "the saved place is epoch 0, 8 samples .* on rank 0 .* 0 samples"),
        (state | {"version": 2}, "format 1, got version 2"),
        (state | {"ranks": 4}, "saved by 4 ranks, but the group has 2"),
        (from_all_ranks(state)[0], "no 'rank_1'"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            balancer.load_state_dict(wrong if dist.get_rank() else state)
    assert next(balancer) and balancer.ends_step
    with pytest.raises(ValueError, match=r"loading a state on rank 0 .* reading a step on rank 1"):
        next(balancer) if dist.get_rank() else balancer.load_state_dict(state)


def singles(numbers):
    return (collate([n]) for n in numbers)


def taken(batches, count=None):
    return [n for batch in itertools.islice(batches, count) for n in numbers_in(batch)]


@pytest.mark.parametrize("prefetch", [0, 4])
@pytest.mark.parametrize("done", [2, 6])
def test_another_epoch_after_loading_is_whole(prefetch, done):
    stopped, resumed = (
        balance_samples(StatefulDataLoader(range(6), collate_fn=collate), prefetch=prefetch) for _ in range(2)
    )
    taken(stopped, done)
    resumed.load_state_dict(stopped.state_dict())
    resumed.set_epoch(1)
    assert taken(resumed) == list(range(6))


def test_a_loader_without_a_state_must_repeat_itself():
    stopped, resumed = balance_samples(singles(range(6))), balance_samples(singles(range(5, -1, -1)))
    taken(stopped, 2)
    resumed.load_state_dict(stopped.state_dict())
    with pytest.raises(ValueError, match="has no state_dict, and its batch 2 is not the saved one"):
        next(resumed)


def test_an_error_that_was_read_ahead_is_raised_after_resuming():
    def make():
        return balance_samples(map(lambda n: collate([6 // n]), [1, 2, 0, 3]), prefetch=4)

    stopped, resumed = make(), make()
    assert taken(stopped, 1) == [6]
    stopped._steps.source._prefetcher._thread.join()
    resumed.load_state_dict(stopped.state_dict())
    assert taken(resumed, 1) == [3]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        next(resumed)
    assert taken(resumed) == [2]


def test_a_state_in_format_1_still_loads():
    balancer = balance_samples(list(singles(range(6))), batches_per_step=2)
    saved = (ROOT / "tests/support/samples_state_1.pickle").read_bytes()  # Of these batches, after one micro-batch.
    balancer.load_state_dict({"version": 1, "ranks": 1, "rank_0": saved})
    assert sorted(taken(balancer)) == [1, 2, 3, 4, 5] and balancer.epoch == 7


class Stream(IterableDataset):
    def __init__(self, numbers, restarts):
        self.numbers = numbers if restarts else iter(numbers)

    def __iter__(self):
        for n in self.numbers:  # noqa: UP028  (`yield from` would close the stream with the loop.)
            yield n


@pytest.mark.parametrize("prefetch", [0, 4])
@on_ranks(2)
def test_a_second_loop_continues_a_stream_and_repeats_anything_else(prefetch):
    numbers = range(dist.get_rank(), 20, 2)
    for batches, repeats in [
        (singles(numbers), False),
        (DataLoader(Stream(numbers, restarts=False), collate_fn=collate), False),
        (DataLoader(Stream(numbers, restarts=True), collate_fn=collate), True),
        (DataLoader(numbers, shuffle=True, collate_fn=collate), True),
    ]:
        balancer = balance_samples(batches, batches_per_step=3, prefetch=prefetch)
        first = taken(balancer, 2) + taken(balancer, 5)
        everyone = from_all_ranks(([] if repeats else first) + taken(balancer))
        assert sorted(itertools.chain(*everyone)) == list(range(20))


def test_an_iterator_that_rewinds_itself_has_a_second_epoch():
    class Rewinding:
        def __iter__(self):
            self.batches = singles(range(3))
            return self

        def __next__(self):
            return next(self.batches)

    balancer = balance_samples(Rewinding())
    assert taken(balancer) == taken(balancer) == [0, 1, 2]


@on_ranks(2)
def test_a_finished_generator_makes_no_further_collective():
    balancer = balance_samples(singles(range(2)))
    assert len(taken(balancer)) == 2
    with counted_collectives() as calls:
        assert taken(balancer) == []
    assert not calls


@pytest.mark.parametrize("prefetch", [0, 4])
@pytest.mark.parametrize("is_saved_later", [False, True], ids=["before set_epoch", "after set_epoch"])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_next_epoch_of_a_resumed_stream_is_the_uninterrupted_one(restarts, is_saved_later, prefetch):
    def make():
        return balance_samples(DataLoader(Stream(range(9), restarts), collate_fn=collate), prefetch=prefetch)

    stopped, resumed = make(), make()
    assert taken(stopped, 2) == [0, 1]
    if is_saved_later:
        stopped.set_epoch(1)
    resumed.load_state_dict(stopped.state_dict())
    for balancer in (stopped, resumed):
        balancer.set_epoch(1)
        assert taken(balancer) == list(range(0 if restarts else 2, 9))


def test_a_loader_that_runs_out_while_resuming_does_not_end_the_epoch():
    stopped, resumed = (
        balance_samples(StatefulDataLoader(Stream(range(count), restarts=True), collate_fn=collate)) for count in (6, 2)
    )
    taken(stopped, 4)
    resumed.load_state_dict(stopped.state_dict())
    with pytest.raises(ValueError, match="cannot resume: the loader ran out"):
        taken(resumed)
