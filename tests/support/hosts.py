"""Standing in for Megatron's arguments and groups."""

import sys
from contextlib import contextmanager
from types import ModuleType

import pytest

from pymmperf.compat import _rebinding, configure, mindspeed
from pymmperf.compat.mindspeed import hetero_parallel

_search = _rebinding._bindings


def _is_near(module):
    return module.startswith(("mindspeed_mm", "pymmperf"))


@contextmanager
def configured(**settings):
    configure(**settings)
    try:
        yield
    finally:
        configure()
        hetero_parallel._ParallelStatesDict.clear()


@contextmanager
def switched(modules):
    """`install`, on stand-ins for the host's modules: {name below mindspeed_mm: {attribute: value}}."""
    with pytest.MonkeyPatch.context() as patch:
        made = [ModuleType(f"mindspeed_mm.{name}") for name in modules]
        for module, names in zip(made, modules.values(), strict=True):
            vars(module).update(names)
            patch.setitem(sys.modules, module.__name__, module)
        # Searching every imported library for each name takes most of a second.
        patch.setattr(_rebinding, "_bindings", lambda value, among: _search(value, lambda x: _is_near(x) and among(x)))
        installation = mindspeed.install(count_calls=True)
        try:
            assert not installation.left_alone
            yield installation, *made
        finally:
            installation.remove()


def stubs(*signatures):
    """Functions with the host's signatures, which fail unless they are replaced."""
    names = {}
    exec("\n".join(f"def {signature}: raise NotImplementedError" for signature in signatures), {}, names)
    return names


def calls(installation):
    return {path.name: path.calls for path in installation.hot_paths if path.calls}
