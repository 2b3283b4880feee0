"""The examples in the docstrings of the public names."""

import doctest
import inspect

import pytest
import torch
import torch.distributed as dist

import pymmperf


def public_docstrings():
    """From each name in `__all__`, and each public method or property that the package gives it, to its docstring."""
    found = {}
    for name in pymmperf.__all__:
        found[name] = inspect.getdoc(value := getattr(pymmperf, name)) or ""
        for base in reversed(value.__mro__) if inspect.isclass(value) else ():
            for attribute, member in vars(base).items() if base.__module__.startswith("pymmperf") else ():
                if not attribute.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                    found[f"{name}.{attribute}"] = inspect.getdoc(getattr(value, attribute)) or ""
    return found


DOCSTRINGS = public_docstrings()


def test_every_public_name_has_an_example():
    """A class's example stands for its methods too."""
    assert [name for name in pymmperf.__all__ if ">>>" not in DOCSTRINGS[name]] == []


@pytest.mark.parametrize("name", [name for name, docstring in DOCSTRINGS.items() if ">>>" in docstring])
def test_the_example_runs(name, monkeypatch, tmp_path):
    monkeypatch.setattr("pymmperf.integrations.transformers.registry._registered", {})  # An example adds a family.
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "pymmperf": pymmperf}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], names, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    try:
        failed, attempted = runner.run(example)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    assert attempted and not failed
