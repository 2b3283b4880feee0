"""Finding a native library that is safe to load in this process, and building one when there is none."""

import errno
import hashlib
import json
import logging
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pymmperf._utils.text import printable
from pymmperf.backend import recipe

_log = logging.getLogger("pymmperf")

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


class NativeUnavailableError(RuntimeError):
    """The native back end cannot be used; the message says why."""


class Target(NamedTuple):
    """One thing that can be built."""

    title: str
    files: tuple[str, ...]
    """The library to load, then any that it needs."""
    stamp_name: str
    required_stamp: Callable[[], dict[str, str]]
    compile: Callable[[Path], None]
    """Given an empty folder, writes the files and their stamp into `pymmperf/` below it."""


def _compile_host(scratch: Path) -> None:
    # A child process, because setuptools changes the environment and exits on failure.
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['build_here']()"
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    command = [sys.executable, "-c", script, os.path.abspath(recipe.__file__)]
    run_build_step(compiler(), command, scratch, PYTHONPATH=search_path)


HOST = Target("native ops", (recipe.LIBRARY_NAME,), recipe.STAMP_NAME, recipe.required_stamp, _compile_host)


def cache_root() -> Path:
    root = os.environ.get("PYMMPERF_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pymmperf")
    if os.path.expanduser(root).startswith("~"):  # No home, as in a container that runs under an arbitrary user.
        raise NativeUnavailableError("there is no home directory for the cache; set PYMMPERF_CACHE_DIR.")
    return Path(os.path.expanduser(root)).absolute()


def private_cache_root() -> Path:
    """`cache_root`, created if need be."""
    root = cache_root()
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    if why := _exposure(root, root.stat(), may_be_sticky=True):
        raise PermissionError(why)
    return root


def cache_key(facts: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def cache_folder(target: Target = HOST) -> Path:
    """Where the library for this torch, Python and source tree is cached."""
    return cache_root() / cache_key(target.required_stamp())


def compiler() -> str:
    return os.environ.get("CXX") or "c++"


def _exposure(path: Path, status: os.stat_result, may_be_sticky: bool = False) -> str | None:
    """A cached library is code that this process will run, so no other user may be able to change it."""
    advice = "set PYMMPERF_CACHE_DIR to a private folder"
    if status.st_uid not in (0, os.geteuid()):
        return f"{path} belongs to another user; {advice}"
    if status.st_mode & _WRITABLE_BY_OTHERS and not (may_be_sticky and status.st_mode & stat.S_ISVTX):
        return f"other users can write to {path}; `chmod go-w` it, or {advice}"
    return None


def _cache_exposure(folder: Path, target: Target) -> str | None:
    found = [_exposure(folder.parent, folder.parent.stat(), may_be_sticky=True)]
    found += [_exposure(path, path.lstat()) for path in (folder, *[folder / name for name in target.files])]
    return next(filter(None, found), None)


def _is_swappable(folder: Path) -> bool:
    """Whether another user could put something else at this real path, by renaming a folder on the way to it.

    A link that has just appeared on the way counts too, since its own mode is 0777.
    """
    owners = (0, os.geteuid(), os.stat("/").st_uid)  # In a user namespace, root's folders have another owner.
    return any(
        status.st_uid not in owners or (status.st_mode & _WRITABLE_BY_OTHERS and not status.st_mode & stat.S_ISVTX)
        for status in map(os.lstat, [*reversed(folder.parents), folder])
    )


def _pinned(root: Path) -> Path:
    """Return a path that leads to the same folder for the life of this process, whatever others rename.

    Refusing a cache below a world-writable folder would lock out container volumes. So such a cache is reached through
    a descriptor, which stays open because the dynamic loader knows a library by its path.
    """
    pinned = root.resolve()
    if _is_swappable(pinned):
        pinned = Path(f"/proc/self/fd/{os.open(pinned, os.O_RDONLY | os.O_DIRECTORY)}")
    if why := _exposure(root, pinned.stat(), may_be_sticky=True):
        raise PermissionError(why)
    return pinned


def why_not_loadable(folder: Path, target: Target = HOST) -> str | None:
    """Why the library in `folder` must not be loaded, or None if it may be.

    Loading a mismatched or truncated library can abort the process, so this never opens it as code.
    """
    try:
        if folder != PACKAGE_FOLDER and (why := _cache_exposure(folder, target)):
            return why
        stamp = dict(json.loads((folder / target.stamp_name).read_text()))
        for key, required in target.required_stamp().items():
            if stamp.get(key) != required:
                return f"it was built for {key} {stamp.get(key)}, but this is {key} {required}"
        if stamp.get("checksum") != recipe.checksum([folder / name for name in target.files]):
            return "it is damaged: its checksum differs from its stamp"
    except (OSError, ValueError, TypeError) as error:
        return f"it cannot be read: {error}"
    return None


def _folders(target: Target) -> list[Path]:
    try:
        return [PACKAGE_FOLDER, cache_folder(target)]
    except NativeUnavailableError:
        return [PACKAGE_FOLDER]


def find(target: Target = HOST) -> Path | None:
    """A usable library, from the wheel or from the cache."""
    for folder in _folders(target):
        if why_not_loadable(folder, target) is None:
            return folder / target.files[0]
    return None


def rejections(target: Target = HOST) -> list[str]:
    """A sentence for each library that is present but unusable."""
    present = [folder for folder in _folders(target) if os.path.exists(folder / target.stamp_name)]
    return [
        f"The library in {folder} is unusable: {why}."
        for folder in present
        if (why := why_not_loadable(folder, target))
    ]


def find_or_build(target: Target = HOST) -> Path:
    """A usable library. Of several processes that need one at once, one builds and the others wait."""
    try:
        if library := find(target):
            return library
        import fcntl

        folder = _pinned(private_cache_root()) / cache_folder(target).name
        if os.path.lexists(folder) and os.geteuid() not in (0, folder.lstat().st_uid):
            raise PermissionError(errno.EACCES, "Another user's library is in the way", str(cache_folder(target)))
        with open(os.open(folder.with_suffix(".lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as lock:
            # The kernel drops this lock with its holder, so a killed build blocks nobody.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if why_not_loadable(folder, target) is not None:
                _build_and_publish(folder, target)
        return cache_folder(target) / target.files[0]
    except (OSError, ImportError, NativeUnavailableError) as error:
        causes = [*rejections(target), f"Building the {target.title} failed: {error}"]
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
            causes.append("(set PYMMPERF_CACHE_DIR to a folder that you can write to)")
        raise NativeUnavailableError(" ".join(causes)) from error


def path_to_load(target: Target = HOST) -> Path:
    """Like `find_or_build`, but nobody else can swap the library at this path after its check. Do not resolve it."""
    if (path := find_or_build(target)).parent == PACKAGE_FOLDER:
        return path
    try:
        folder = _pinned(path.parents[1]) / path.parent.name
        if (why := why_not_loadable(folder, target)) is None:
            return folder / path.name
    except OSError as error:
        why = str(error)
    raise NativeUnavailableError(f"The library in {path.parent} is unusable: {why}.")


def _build_folder(root: Path) -> Path:
    """Compilers work with real paths, so they need a folder whose real path nobody else can change."""
    for candidate in (root, tempfile.gettempdir(), "/var/tmp", "/dev/shm"):
        if os.access(folder := Path(candidate).resolve(), os.W_OK) and not _is_swappable(folder):
            return folder
    raise NativeUnavailableError("other users could change every folder to build in; set TMPDIR to a private one.")


def _build_and_publish(folder: Path, target: Target) -> None:
    if shutil.which(compiler().split()[0]) is None:
        raise NativeUnavailableError(f"no C++ compiler: {compiler()!r} was not found. Install g++ or set CXX.")
    notice = f"Compiling the {target.title} into {cache_folder(target)}; this happens once and takes about a minute."
    _log.warning("pymmperf: %s", printable(" ".join([*rejections(target), notice])))
    prefix = f"{folder.name}.building-"
    for abandoned in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=_build_folder(folder.parent)) as scratch:
        target.compile(Path(scratch))
        built = Path(scratch, "pymmperf")
        for path in (built, *built.iterdir()):  # Whatever the umask.
            path.chmod(path.stat().st_mode & ~_WRITABLE_BY_OTHERS)
        staged = Path(tempfile.mkdtemp(prefix=prefix, dir=folder.parent))  # Private while the copy fills it.
        shutil.copytree(built, staged, dirs_exist_ok=True)
    if why := why_not_loadable(staged, target):
        raise NativeUnavailableError(f"the new library is unusable: {why}")
    shutil.rmtree(folder, ignore_errors=True)
    staged.rename(folder)


def run_build_step(tool: str, command: Sequence[str], scratch: Path, **environment: str) -> None:
    """Quietly. If it fails, raises with the lines that say why."""
    result = subprocess.run(
        command,
        cwd=scratch,
        env={**os.environ, **environment, "TMPDIR": str(scratch)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        lines = result.stdout.splitlines()
        causes = [line[:300] for line in lines if "error:" in line.lower()][:5] or lines[-15:]
        raise NativeUnavailableError("\n".join([f"{tool} did not produce a library.", *causes]))
