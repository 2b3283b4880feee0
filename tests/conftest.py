from functools import cache

import pytest
import torch

import pymmperf
from pymmperf.ops.cross_entropy import small
from tests.support.ranks import Launch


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
def launch(request, tmp_path_factory):
    """From the arguments of `on_ranks` to the launch of all selected tests that have them."""

    @cache
    def run(world_size, device):
        tests = [item for item in request.session.items if hasattr(item.function, "case")]
        tests = [item for item in tests if item.function.takes_device == device]
        cases = [item.function.case for item in tests if item.callspec.params["world_size"] == world_size]
        device_type = "cuda" if device and torch.cuda.is_available() else "cpu"
        return Launch(cases, world_size, tmp_path_factory.mktemp("ranks"), device_type)

    return run


@pytest.fixture(params=["native", "native chunk loop", "python"])
def loss_path(request, seeded_and_native, monkeypatch):
    """`backend`, and also the way that large problems take on the native one."""
    if request.param == "native chunk loop":
        monkeypatch.setattr(small, "MAX_VALUES", 0)
    with pymmperf.use_backend(request.param.split()[0]):
        yield
