"""Tests that run on several ranks. Those with the same world size share a pool of processes."""

import functools
import inspect
import pkgutil
from collections import Counter
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from tests.support.rank_process import GROUP_TIMEOUT

__all__ = ["GROUP_TIMEOUT", "counted_collectives", "on_ranks"]


def on_ranks(*world_sizes, device=False):
    """Turns a function into a test that every rank runs over gloo, for each of these world sizes.

    The function may take the arguments of `pytest.mark.parametrize`, written above or below this decorator, and
    `tmp_path`, which the ranks share. Other fixtures act on pytest's process only, so they are refused.

    With `device`, its first argument is its rank's GPU, and the group is NCCL's; without a GPU, the CPU and gloo.
    PYMMPERF_TEST_GPU_BACKEND=gloo keeps the tensors on the GPU where NCCL cannot start.
    """

    def decorate(function):
        parameters = list(inspect.signature(function).parameters.values())[device:]
        names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]

        @pytest.mark.parametrize("world_size", world_sizes)
        @functools.wraps(function)
        def test(rank_pools, **arguments):
            choices = _choices(test)
            if fixtures := set(names) - {*choices, "tmp_path"}:
                raise TypeError(f"A test on ranks cannot use the fixtures {sorted(fixtures)}; parametrize it instead.")
            # A value may hold a lambda, which cannot be pickled. So each rank looks it up in its own marks.
            # Values that were made on the fly, as by a range or a generator, are not found there, and are pickled.
            indices = {
                name: index for name in names for index, x in enumerate(choices.get(name, ())) if x is arguments[name]
            }
            plain = {name: arguments[name] for name in names if name not in indices}
            job = functools.partial(_run_test, f"{test.__module__}:{test.__name__}", device, plain, indices)
            rank_pools(arguments["world_size"], device).run(job)

        requested = dict.fromkeys(["rank_pools", "world_size", *names])
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in requested]
        )
        return test

    return decorate


def _choices(test):
    """The values that the test's `parametrize` marks give to each argument."""
    choices = {}
    for mark in test.pytestmark:
        if mark.name == "parametrize":
            names, rows = mark.args[:2]
            is_single = isinstance(names, str) and "," not in names
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            rows = rows if isinstance(rows, list | tuple) else []
            rows = [
                row.values if isinstance(row, type(pytest.param())) else [row] if is_single else row for row in rows
            ]
            choices |= {name: [row[column] for row in rows] for column, name in enumerate(names)}
    return choices


def _run_test(name, takes_device, plain, indices, device):
    test = pkgutil.resolve_name(name)
    choices = _choices(test)
    test.__wrapped__(*[device] * takes_device, **plain, **{key: choices[key][i] for key, i in indices.items()})


@contextmanager
def counted_collectives():
    """Counts this rank's calls of torch.distributed's collectives, by kind."""
    counts = Counter()
    with pytest.MonkeyPatch.context() as patch:
        for name in dir(dist):
            kinds = ("all_gather", "all_to_all", "all_reduce", "reduce", "broadcast", "barrier", "send", "isend")
            if (kind := next((kind for kind in kinds if name.startswith(kind)), None)) and name != "reduce_op":

                def counted(*args, stock=getattr(dist, name), kind=kind, **kwargs):  # noqa: B008
                    counts[kind] += 1
                    return stock(*args, **kwargs)

                patch.setattr(dist, name, counted)
        yield counts
