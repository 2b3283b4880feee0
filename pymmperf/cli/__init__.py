"""The `pymmperf` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from pymmperf._utils.text import printable
from pymmperf.backend.library import NativeUnavailableError
from pymmperf.cli import balance, estimate, run, selftest
from pymmperf.cli.native import build, info


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="pymmperf",
        description="Predict what a job gains, switch a script over, or inspect, build and test the native ops.",
    )
    commands = parser.add_subparsers(dest="action", required=True)

    def add_command(name: str, summary: str | None, action: Callable[..., None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=action)
        return command

    estimate.add_options(add_command("estimate", estimate.run.__doc__, estimate.run))
    balance.add_options(add_command("balance", balance.run.__doc__, balance.run))
    add_command("info", info.__doc__, lambda _: info())
    add_command("build", build.__doc__, lambda _: build())
    selftest.add_options(add_command("selftest", selftest.run.__doc__, selftest.run))
    run.add_options(run_parser := add_command("run", run.run.__doc__, run.run))
    options = parser.parse_args(argv)
    if options.action == "run":
        run.check_script(run_parser, options)
        options.run(options)  # Outside the handler below: the script's errors keep their tracebacks.
        return 0
    try:
        options.run(options)
    except (NativeUnavailableError, selftest.SelftestError, ValueError) as error:
        # A ValueError is one line, so a line break in it comes from a file's name.
        lines = [str(error)] if isinstance(error, ValueError) else str(error).split("\n")
        print("pymmperf:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 1
    return 0
