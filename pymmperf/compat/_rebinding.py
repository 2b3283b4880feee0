"""Replacing a host's functions by ours, before or after it is imported, and undoing that."""

import importlib
import importlib.abc
import importlib.machinery
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pymmperf.compat._signatures import mismatch


@dataclass(frozen=True)
class Unit:
    """Names of one host module that only work together, so they are replaced all or none."""

    host: str
    ours: str
    names: Sequence[str]
    """A name may be "Class.method". Those that the host lacks are skipped."""
    adopt: Callable[[ModuleType, ModuleType, ExitStack], None] | None = None
    """Takes over the host's state from (host, ours), and registers how to hand it back."""


class Installation:
    """What `install` returns. `replaced` and `left_alone` grow as the host's modules are imported."""

    def __init__(self, units: Sequence[Unit], on_change: Callable[[str], None] | None) -> None:
        self.replaced: list[str] = []
        self.left_alone: dict[str, str] = {}
        """Name -> why."""
        self._waiting, self._on_change, self._undo = list(units), on_change, ExitStack()
        self._finder = _AfterImport({unit.host for unit in units}, self._patch)
        sys.meta_path.insert(0, self._finder)
        for name in (name for name in self.waiting if name in sys.modules):
            self._patch(sys.modules[name])

    @property
    def is_active(self) -> bool:
        return self._finder in sys.meta_path

    @property
    def waiting(self) -> list[str]:
        """The host's modules that have not been imported yet."""
        return list(dict.fromkeys(unit.host for unit in self._waiting))

    def remove(self) -> None:
        """Give the host its own functions back, with the state as it is now. Calling it again does nothing."""
        if self.is_active:
            sys.meta_path.remove(self._finder)
        self._undo.close()
        self.replaced, self._waiting = [], []

    def __str__(self) -> str:
        lines = [f"replaced {name}" for name in self.replaced]
        lines += [f"left alone {name}: {why}" for name, why in self.left_alone.items()]
        return "\n".join([*lines, *(f"waiting for the import of {name}" for name in self.waiting)])

    def _patch(self, host: ModuleType) -> None:
        for unit in [unit for unit in self._waiting if unit.host == host.__name__]:
            ours = importlib.import_module(unit.ours)
            pairs = {name: (_lookup(host, name), _lookup(ours, name)) for name in unit.names}
            self._waiting.remove(unit)
            pairs = {name: pair for name, pair in pairs.items() if pair[0] is not None and pair[0] is not pair[1]}
            mismatches = {name: why for name, pair in pairs.items() if (why := mismatch(*pair))}
            if mismatches:
                for name in pairs:
                    self._note_left(
                        f"{unit.host}.{name}", mismatches.get(name, f"it works with {next(iter(mismatches))}")
                    )
                continue
            if pairs and unit.adopt is not None:
                unit.adopt(host, ours, self._undo)
            for name, (theirs, replacement) in pairs.items():
                owner, _, method = name.rpartition(".")
                if owner:
                    setattr(vars(host)[owner], method, replacement)
                    self._undo.callback(setattr, vars(host)[owner], method, theirs)
                else:
                    rebind_everywhere(theirs, replacement, self._undo)
                self.replaced.append(f"{unit.host}.{name}")
                if self._on_change is not None:
                    self._on_change(f"replaced {unit.host}.{name}")

    def _note_left(self, name: str, why: str) -> None:
        self.left_alone[name] = why
        warnings.warn(f"pymmperf left {name} alone: {why}", RuntimeWarning, stacklevel=2)


def _lookup(module: ModuleType, name: str) -> Any:
    owner, _, method = name.rpartition(".")
    return inspect.getattr_static(vars(module).get(owner), method, None) if owner else vars(module).get(name)


def _bindings(value: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Every module-level name for `value` outside this package. Reads no attribute, so lazy modules stay lazy."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name.partition(".")[0] != "pymmperf":
            namespace = object.__getattribute__(module, "__dict__")
            yield from ((namespace, key) for key, found in list(namespace.items()) if found is value)


def rebind_everywhere(theirs: Any, ours: Any, undo: ExitStack) -> None:
    """Also where a module did `from x import name`, under any alias."""
    direct_users = {(id(namespace), key) for namespace, key in _bindings(ours)}

    def swap(old: Any, new: Any) -> None:
        for namespace, key in _bindings(old):
            if (id(namespace), key) not in direct_users:
                namespace[key] = new

    swap(theirs, ours)
    undo.callback(swap, ours, theirs)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls back once a module has run, before anything can import names from it."""

    def __init__(self, names: set[str], callback: Callable[[ModuleType], None]) -> None:
        self.names, self._callback = names, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._callback)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, inner: Any, callback: Callable[[ModuleType], None]) -> None:
        self._inner, self._callback = inner, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        return self._inner.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._inner.exec_module(module)
        self._callback(module)


class Installer:
    """`install`, which returns the same `Installation` for as long as that is active."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._units = units
        self._current: Installation | None = None

    def install(self, on_change: Callable[[str], None] | None) -> Installation:
        if self._current is None or not self._current.is_active:
            self._current = Installation(self._units, on_change)
        return self._current
