"""Module paths of earlier releases, which programs import from and pickles name."""

import importlib
import sys
from types import ModuleType

MOVED_MODULES = {
    "_overrides": "_utils.overrides",
    "_peak_memory": "_utils.peak_memory",
    **{f"comm.{name}": f"distributed.{name}" for name in ("collectives", "groups", "ragged")},
    **{
        f"sequence.{name}": f"context_parallel.{name}"
        for name in ("batch", "documents", "orders", "sharding", "ulysses")
    },
    "sequence.division": "distributed.division",
}


def add_old_module_paths() -> None:
    for old, new in MOVED_MODULES.items():
        parent, _, name = f"pymmperf.{old}".rpartition(".")
        if parent not in sys.modules:
            sys.modules[parent] = ModuleType(parent)
            sys.modules[parent].__path__ = []
            setattr(sys.modules["pymmperf"], old.partition(".")[0], sys.modules[parent])
        sys.modules[f"{parent}.{name}"] = module = importlib.import_module(f"pymmperf.{new}")
        setattr(sys.modules[parent], name, module)
