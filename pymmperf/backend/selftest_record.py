"""The recorded result of checking one op's kernels. "auto" uses an accelerator's kernels only after a pass."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

from pymmperf.backend.kernels import Op
from pymmperf.backend.library import NativeUnavailableError, cache_key, cache_root, private_cache_root

FORMAT_VERSION = 2

Result = Literal["passed", "passed the quick check", "failed"]


def _path(fingerprint: dict[str, str], op: Op) -> Path:
    return cache_root() / f"selftest-{cache_key(fingerprint)}-{op}.json"


def _text(fingerprint: dict[str, str], op: Op, result: Result) -> str:
    record = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "op": op, "result": result}
    return json.dumps(record, indent=2, sort_keys=True) + "\n"


def write(fingerprint: dict[str, str], op: Op, result: Result) -> None:
    """Publish by renaming, so that many ranks can write at once and no reader sees half a record."""
    private_cache_root()
    path = _path(fingerprint, op)
    unfinished = path.with_suffix(f".{os.urandom(8).hex()}")
    unfinished.write_text(_text(fingerprint, op, result))
    unfinished.replace(path)


def read(fingerprint: dict[str, str], op: Op) -> Result | None:
    """Return None if there is no readable record."""
    with suppress(OSError, ValueError, NativeUnavailableError):
        text = _path(fingerprint, op).read_text()
        return next((result for result in get_args(Result) if text == _text(fingerprint, op, result)), None)
    return None
