"""`pymmperf run --patch-trainer`: every Trainer that a script makes gets a `PatchCallback`."""

import argparse
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import ModuleType
from typing import Any

from pymmperf.loss.modes import MODES

_MODULE = "transformers.trainer"
_OFF, _ON = {"action": "store_const", "const": False}, {"action": "store_const", "const": True}
_FLAGS: dict[str, dict[str, Any]] = {
    "--balance-tokens": {**_ON, "help": "compute no padding, and share the decoder's work among the ranks"},
    "--share-prefixes": {**_ON, "help": "compute equal images and equal beginnings of rows once"},
    "--balance-samples": {**_ON, "help": "regroup each step's samples, so that micro-batches cost alike"},
    "--pack-samples": {"action": "store_const", "const": {"pack": True}, "help": "the same, packed into rows"},
    "--no-balance-encoder": {**_OFF, "help": "each rank encodes its own images"},
    "--no-fuse-loss": {**_OFF, "help": "training calls return their logits"},
    "--always-fuse-loss": {"action": "store_const", "const": "always", "help": "even if the trainer may read logits"},
    "--loss-mode": {"choices": MODES, "help": "how each optimiser step's loss is normalised"},
    "--parallel-evaluation": {**_ON, "help": "balance evaluation too"},
    "--parallel-encoder-calls": {**_ON, "help": "balance calls of an encoder from outside the model"},
    "--workspace-bytes": {"type": int, "metavar": "N", "help": "the fused loss's memory budget"},
}


def _keyword(flag: str) -> str:
    name = flag.removeprefix("--").removeprefix("no-").removeprefix("always-").replace("-", "_")
    return "balance_samples" if name == "pack_samples" else name


def _keywords(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in map(_keyword, _FLAGS) if (value := getattr(options, name)) is not None}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("transformers' Trainer, and the stacks that build on it")
    group.add_argument("--patch-trainer", action="store_true", help="apply patch_model to every Trainer's model")
    for flag, settings in _FLAGS.items():
        group.add_argument(flag, dest=_keyword(flag), **settings)


def check_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if (given := _keywords(options)) and not options.patch_trainer:
        parser.error(f"setting {' and '.join(given)} needs --patch-trainer")
    if given.get("workspace_bytes", 1) < 1:
        parser.error("--workspace-bytes must be at least 1")


@contextmanager
def applied(options: argparse.Namespace) -> Iterator[None]:
    """transformers is left for the script to import, which may first want to set its environment variables."""
    if not options.patch_trainer:
        yield
        return
    from pymmperf.compat._rebinding import AfterImport

    callbacks: list[Any] = []

    def wrap(module: ModuleType) -> None:
        stock = module.Trainer.__init__
        module.Trainer.__init__ = _with_callback(stock, _keywords(options), callbacks)
        undo.callback(setattr, module.Trainer, "__init__", stock)

    with ExitStack() as undo:
        if _MODULE in sys.modules:
            wrap(sys.modules[_MODULE])
        else:
            sys.meta_path.insert(0, finder := AfterImport({_MODULE}, wrap))
            undo.callback(sys.meta_path.remove, finder)
        try:
            yield
        except SystemExit as stop:
            if not stop.code:
                _report(callbacks)
            raise
        _report(callbacks)


def _with_callback(stock: Any, keywords: dict[str, Any], callbacks: list[Any]) -> Any:
    @wraps(stock)
    def __init__(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from pymmperf.integrations.transformers.callback import PatchCallback

        callback = PatchCallback(**keywords)
        arguments = inspect.signature(stock).bind(trainer, *args, **kwargs)
        arguments.arguments["callbacks"] = [*(arguments.arguments.get("callbacks") or ()), callback]
        stock(*arguments.args, **arguments.kwargs)
        callbacks.append(callback)
        _say(str(callback.handle or "the model will be patched when training begins"))

    return __init__


def _report(callbacks: list[Any]) -> None:
    if not callbacks:
        _say(
            "no Trainer was made in this process, so nothing was patched; a launcher must start pymmperf, not follow it"
        )
    for handle in filter(None, (callback.handle for callback in callbacks)):
        _say("calls in which each feature ran: " + ", ".join(f"{name} {n}" for name, n in handle.calls.items()))


def _say(text: str) -> None:
    from pymmperf.cli.hot_paths import rank, say

    if rank() == 0:
        say(text)
