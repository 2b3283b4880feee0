"""Replacing a host's functions by ours, before or after it is imported, and undoing that."""

import importlib
import importlib.abc
import importlib.machinery
import inspect
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pymmperf.compat._hot_paths import HotPath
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
    option: str | None = None
    """The host's option that makes it call these names."""
    hot_paths: Sequence[str] | None = None
    """The names in `ours` whose calls are counted. The default is those that were replaced."""
    wraps: bool = False
    """Ours are decorators, which make the replacements from the host's own functions."""
    when: Callable[[ModuleType], bool] | None = None
    """Tells apart hosts that have one name for different functions."""


class Installation:
    """What `install` returns. `replaced` and `left_alone` grow as the host's modules are imported."""

    def __init__(
        self, units: Sequence[Unit], on_change: Callable[[str], None] | None, count_calls: bool = False
    ) -> None:
        self.replaced: list[str] = []
        self.left_alone: dict[str, str] = {}
        """Name -> why."""
        self.hot_paths: list[HotPath] = []
        """With `count_calls`, the calls so far."""
        self.options: list[str] = []
        """The host's options that make it call what has been replaced."""
        self._count_calls = count_calls
        self._counted: list[Any] = []
        self._waiting, self._on_change, self._undo = list(units), on_change, ExitStack()
        self._finder = AfterImport({unit.host for unit in units}, self._patch)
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
            self._waiting.remove(unit)
            if unit.when is None or unit.when(host):
                self._replace(unit, host, importlib.import_module(unit.ours))

    def _replace(self, unit: Unit, host: ModuleType, ours: ModuleType) -> None:
        pairs = {name: (_lookup(host, name), _lookup(ours, name)) for name in unit.names}
        pairs = {name: pair for name, pair in pairs.items() if pair[0] is not None and pair[0] is not pair[1]}
        mismatches = {name: why for name, pair in pairs.items() if not unit.wraps and (why := mismatch(*pair))}
        for name in pairs if mismatches else ():
            self._note_left(f"{unit.host}.{name}", mismatches.get(name, f"it works with {next(iter(mismatches))}"))
        if mismatches or not pairs:
            return
        if unit.adopt is not None:
            unit.adopt(host, ours, self._undo)
        if unit.option is not None and unit.option not in self.options:
            self.options.append(unit.option)
        hot_paths = list(pairs if unit.hot_paths is None else unit.hot_paths) if self._count_calls else []
        for name in hot_paths:
            if not (unit.wraps and name in pairs):
                self._count(ours, name)
        for name, (theirs, _) in pairs.items():
            replacement = _lookup(ours, name)(theirs) if unit.wraps else _lookup(ours, name)
            if unit.wraps and name in hot_paths:
                replacement = self._counting(name, replacement)
            owner, _, method = name.rpartition(".")
            if owner:
                _set_method(vars(host)[owner], method, replacement, self._undo)
            else:
                rebind_everywhere(theirs, replacement, self._undo)
            self.replaced.append(f"{unit.host}.{name}")
            if self._on_change is not None:
                self._on_change(f"replaced {unit.host}.{name}")

    def _count(self, ours: ModuleType, name: str) -> None:
        """Our own modules get the counting function too, because adapters recognise each other by identity."""
        found, (owner, _, method) = _lookup(ours, name), name.rpartition(".")
        if found is None:
            raise AttributeError(f"{ours.__name__} has no hot path {name}")
        if inspect.isclass(found):
            methods = inspect.getmembers(found, lambda x: inspect.isfunction(x) and not _is_foreign(x.__module__))
            public = [each for each, _ in methods if not each.startswith("_")]
            for each in ["apply"] if hasattr(found, "apply") else public:
                self._count(ours, f"{name}.{each}")
        elif getattr(found, "__func__", found) in self._counted:
            return
        elif owner:
            counted = self._counting(name, getattr(vars(ours)[owner], method))
            _set_method(
                vars(ours)[owner], method, counted if inspect.isfunction(found) else staticmethod(counted), self._undo
            )
        else:
            counted = self._counting(name, found)
            _swap(found, counted, _is_user)
            self._undo.callback(_swap, counted, found, _is_user)

    def _counting(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        self.hot_paths.append(HotPath(name.lstrip("_")))
        self._counted.append(self.hot_paths[-1].counting(function))
        return self._counted[-1]

    def _note_left(self, name: str, why: str) -> None:
        self.left_alone[name] = why
        warnings.warn(f"pymmperf left {name} alone: {why}", RuntimeWarning, stacklevel=2)


def _lookup(module: ModuleType, name: str) -> Any:
    owner, _, method = name.rpartition(".")
    return inspect.getattr_static(vars(module).get(owner), method, None) if owner else vars(module).get(name)


def _set_method(owner: type, name: str, method: Any, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, method)


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] != "pymmperf"


def _is_user(module: str) -> bool:
    """Whether a module may hold an adapter."""
    return module.startswith("pymmperf.compat.") or _is_foreign(module)


def _bindings(value: Any, among: Callable[[str], bool]) -> Iterator[tuple[dict[str, Any], str]]:
    """Every module-level name for `value`. Reads no attribute, so lazy modules stay lazy."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and among(name):
            namespace = object.__getattribute__(module, "__dict__")
            yield from ((namespace, key) for key, found in list(namespace.items()) if found is value)


def _swap(old: Any, new: Any, among: Callable[[str], bool], kept: Container[tuple[int, str]] = ()) -> None:
    for namespace, key in _bindings(old, among):
        if (id(namespace), key) not in kept:
            namespace[key] = new


def rebind_everywhere(theirs: Any, ours: Any, undo: ExitStack) -> None:
    """Also where a module did `from x import name`, under any alias."""
    direct_users = {(id(namespace), key) for namespace, key in _bindings(ours, _is_foreign)}
    _swap(theirs, ours, _is_foreign, direct_users)
    undo.callback(_swap, ours, theirs, _is_foreign, direct_users)


class AfterImport(importlib.abc.MetaPathFinder):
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

    def install(self, on_change: Callable[[str], None] | None, count_calls: bool = False) -> Installation:
        if self._current is None or not self._current.is_active:
            self._current = Installation(self._units, on_change, count_calls)
        return self._current
