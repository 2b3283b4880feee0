"""The pool that runs the distributed tests must show every failure, and then recover."""

import os
import signal
import time
from contextlib import closing

import psutil
import pytest
import torch.distributed as dist

from tests.support.rank_pool import MAX_THREADS, RankPool
from tests.support.ranks import on_ranks


@pytest.fixture
def pool(rank_pools, tmp_path):
    with closing(RankPool(2, tmp_path)) as pool:
        yield pool


def greet(device):
    print("hello from", dist.get_rank(), "on", device)


def raise_on_one_rank(_):
    assert dist.get_rank() == 0, "a wrong gradient"


def die_on_one_rank(_):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def hang(_):
    time.sleep(60)


def leak_groups(_):
    for _ in range(MAX_THREADS // 2):
        dist.new_group()


def test_ranks_are_kept_and_paused_between_tests(pool, capsys):
    pool.run(greet)
    pids = [rank.pid for rank in pool.ranks]
    pool.run(greet)
    assert [rank.pid for rank in pool.ranks] == pids
    assert capsys.readouterr().out.count("hello from 1 on cpu") == 2
    deadline = time.monotonic() + 30
    while any(psutil.Process(pid).status() != psutil.STATUS_STOPPED for pid in pids):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    "job, timeout, message",
    [(raise_on_one_rank, 60, "rank 1:.*a wrong gradient"), (die_on_one_rank, 60, "exit code"), (hang, 1, "within 1 s")],
)
def test_a_failure_fails_its_own_test_only(pool, job, timeout, message):
    with pytest.raises(pytest.fail.Exception, match=f"(?s){message}"):
        pool.run(job, timeout)
    assert not pool.ranks
    pool.run(greet)


def test_ranks_with_many_groups_are_replaced(pool):
    pool.run(leak_groups)
    assert not pool.ranks


@pytest.mark.parametrize("number", range(1000, 1002))
@on_ranks(2, 3)
@pytest.mark.parametrize("scale, factor", [(lambda x: 2 * x, 2), pytest.param(lambda x: 3 * x, 3, id="triple")])
def test_parameters_reach_the_ranks(scale, factor, number, world_size, tmp_path):
    (tmp_path / str(dist.get_rank())).write_text(str(scale(number)))
    dist.barrier()
    assert [path.read_text() for path in tmp_path.iterdir()] == [str(factor * number)] * world_size


def test_a_fixture_that_would_not_reach_the_ranks_is_refused():
    @on_ranks(2)
    def test(backend): ...

    with pytest.raises(TypeError, match=r"cannot use the fixtures \['backend'\]"):
        test(None, world_size=2, backend="python")
