"""The record of a passed selftest, without which "auto" does not use an accelerator's kernels."""

import json
import os
from pathlib import Path

from pymmperf.backend.library import NativeUnavailableError, cache_key, cache_root, private_cache_root

FORMAT_VERSION = 1


def _path(fingerprint: dict[str, str]) -> Path:
    return cache_root() / f"selftest-{cache_key(fingerprint)}.json"


def _record(fingerprint: dict[str, str]) -> dict[str, object]:
    return {"format_version": FORMAT_VERSION, "passed": fingerprint}


def grant(fingerprint: dict[str, str]) -> Path:
    private_cache_root()
    path = _path(fingerprint)
    unfinished = path.with_suffix(f".{os.urandom(8).hex()}")
    unfinished.write_text(json.dumps(_record(fingerprint), indent=2) + "\n")
    return unfinished.replace(path)


def revoke(fingerprint: dict[str, str]) -> None:
    _path(fingerprint).unlink(missing_ok=True)


def is_granted(fingerprint: dict[str, str]) -> bool:
    try:
        return bool(json.loads(_path(fingerprint).read_text()) == _record(fingerprint))
    except (OSError, ValueError):
        return False


def require(device_type: str, fingerprint: dict[str, str]) -> None:
    if not is_granted(fingerprint):
        raise NativeUnavailableError(
            f"The {device_type} kernels have not passed their selftest with this chip, toolchain and build. "
            f"Run `pymmperf selftest --device {device_type}` once, and they will be used."
        )
