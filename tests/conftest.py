import pytest
import torch

import pymmperf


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
