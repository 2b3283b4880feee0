from contextlib import ExitStack, closing
from functools import cache

import pytest
import torch

import pymmperf
from pymmperf.ops.cross_entropy import small
from tests.support.rank_pool import RankPool, import_once


@pytest.fixture(autouse=True)
def seeded_and_native():
    """Nothing runs on "auto", where a failed build would pass on the fallback."""
    torch.manual_seed(0)
    with pymmperf.use_backend("native"):
        yield


@pytest.fixture(params=["native", "python"])
def backend(request, seeded_and_native):
    with pymmperf.use_backend(request.param):
        assert pymmperf.active_backend() == request.param
        yield request.param


@pytest.fixture(scope="session")
def rank_pools(request, tmp_path_factory):
    """From the arguments of `on_ranks` to the pool that runs such tests."""
    on_ranks = [item for item in request.session.items if "rank_pools" in item.fixturenames]
    import_once(dict.fromkeys(item.module.__name__ for item in on_ranks))
    with ExitStack() as stack:

        @cache
        def pool(world_size, device):
            device_type = "cuda" if device and torch.cuda.is_available() else "cpu"
            return stack.enter_context(closing(RankPool(world_size, tmp_path_factory.mktemp("ranks"), device_type)))

        yield pool


@pytest.fixture(params=["native", "native chunk loop", "python"])
def loss_path(request, seeded_and_native, monkeypatch):
    """`backend`, and also the way that large problems take on the native one."""
    if request.param == "native chunk loop":
        monkeypatch.setattr(small, "MAX_VALUES", 0)
    with pymmperf.use_backend(request.param.split()[0]):
        yield
