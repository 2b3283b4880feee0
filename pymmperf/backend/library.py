"""Finding a native library that is safe to load in this process, and building one when there is none."""

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pymmperf.backend import recipe

_log = logging.getLogger("pymmperf")

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]


class NativeUnavailableError(RuntimeError):
    """The native back end cannot be used; the message says why."""


def cache_root() -> Path:
    root = os.environ.get("PYMMPERF_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pymmperf")
    if os.path.expanduser(root).startswith("~"):  # No home, as in a container that runs under an arbitrary user.
        raise NativeUnavailableError("there is no home directory for the cache; set PYMMPERF_CACHE_DIR.")
    return Path(os.path.expanduser(root)).absolute()


def private_cache_root() -> Path:
    """`cache_root`, created if need be."""
    root = cache_root()
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    return root


def cache_key(facts: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def cache_folder() -> Path:
    """Where the library for this torch, Python and source tree is cached."""
    return cache_root() / cache_key(recipe.required_stamp())


def compiler() -> str:
    return os.environ.get("CXX") or "c++"


def defect(folder: Path) -> str | None:
    """Why the library in `folder` must not be loaded, or None if it may be.

    Loading a mismatched or truncated library can abort the process, so this never opens it as code.
    """
    try:
        stamp = dict(json.loads((folder / recipe.STAMP_NAME).read_text()))
        for key, required in recipe.required_stamp().items():
            if stamp.get(key) != required:
                return f"it was built for {key} {stamp.get(key)}, but this is {key} {required}"
        if stamp.get("checksum") != recipe.checksum(folder / recipe.LIBRARY_NAME):
            return "it is damaged: its checksum differs from its stamp"
    except (OSError, ValueError, TypeError) as error:
        return f"it cannot be read: {error}"
    return None


def _folders() -> list[Path]:
    try:
        return [PACKAGE_FOLDER, cache_folder()]
    except NativeUnavailableError:
        return [PACKAGE_FOLDER]


def find() -> Path | None:
    """A usable library, from the wheel or from the cache."""
    for folder in _folders():
        if defect(folder) is None:
            return folder / recipe.LIBRARY_NAME
    return None


def rejections() -> list[str]:
    """A sentence for each library that is present but unusable."""
    present = [folder for folder in _folders() if (folder / recipe.STAMP_NAME).exists()]
    return [f"The library in {folder} is unusable: {why}." for folder in present if (why := defect(folder))]


def find_or_build() -> Path:
    """A usable library. Of several processes that need one at once, one builds and the others wait."""
    try:
        if library := find():
            return library
        import fcntl

        folder = cache_folder()
        private_cache_root()
        with open(folder.with_suffix(".lock"), "w") as lock:
            # The kernel drops this lock with its holder, so a killed build blocks nobody.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if defect(folder) is not None:
                _build_and_publish(folder)
        return folder / recipe.LIBRARY_NAME
    except (OSError, ImportError, NativeUnavailableError) as error:
        raise NativeUnavailableError(" ".join([*rejections(), f"The native build failed: {error}"])) from error


def _build_and_publish(folder: Path) -> None:
    if shutil.which(compiler().split()[0]) is None:
        raise NativeUnavailableError(f"no C++ compiler: {compiler()!r} was not found. Install g++ or set CXX.")
    notice = f"Compiling the native ops into {folder}; this happens once and takes about a minute."
    _log.warning("pymmperf: %s", " ".join([*rejections(), notice]))
    prefix = f"{folder.name}.building-"
    for abandoned in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
        _compile(Path(scratch))
        built = Path(scratch, "pymmperf")
        if why := defect(built):
            raise NativeUnavailableError(f"the new library is unusable: {why}")
        shutil.rmtree(folder, ignore_errors=True)
        built.rename(folder)


def _compile(scratch: Path) -> None:
    # A child process, because setuptools changes the environment and exits on failure.
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['build_here']()"
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    result = subprocess.run(
        [sys.executable, "-c", script, os.path.abspath(recipe.__file__)],
        cwd=scratch,
        env={**os.environ, "PYTHONPATH": search_path, "TMPDIR": str(scratch)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        lines = result.stdout.splitlines()
        causes = [line[:300] for line in lines if "error:" in line.lower()][:5] or lines[-10:]
        raise NativeUnavailableError("\n".join([f"{compiler()} did not produce a library.", *causes]))
