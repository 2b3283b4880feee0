"""Standing in for Megatron's arguments and groups."""

from contextlib import contextmanager

from pymmperf.compat import configure
from pymmperf.compat.mindspeed import hetero_parallel


@contextmanager
def configured(**settings):
    configure(**settings)
    try:
        yield
    finally:
        configure()
        hetero_parallel._ParallelStatesDict.clear()
