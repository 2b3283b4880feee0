"""The `pymmperf` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from pymmperf.backend.library import NativeUnavailableError
from pymmperf.cli import balance, run, selftest
from pymmperf.cli.native import build, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pymmperf",
        description="Predict the gain from balancing, switch a script over, or inspect, build and test the native ops.",
    )
    commands = parser.add_subparsers(dest="action", required=True)
    summary = balance.run.__doc__
    balance_parser = commands.add_parser("balance", help=summary, description=summary)
    balance.add_options(balance_parser)
    balance_parser.set_defaults(run=balance.run)
    commands.add_parser("info", help=info.__doc__).set_defaults(run=lambda _: info())
    commands.add_parser("build", help=build.__doc__).set_defaults(run=lambda _: build())
    selftest_parser = commands.add_parser("selftest", help=selftest.run.__doc__, description=selftest.run.__doc__)
    selftest.add_options(selftest_parser)
    selftest_parser.set_defaults(run=selftest.run)
    run_parser = commands.add_parser("run", help=run.run.__doc__, description=run.run.__doc__)
    run.add_options(run_parser)
    options = parser.parse_args(argv)
    if options.action == "run":
        if not options.command or not (options.module or os.path.exists(options.command[0])):
            run_parser.error(f"there is no script {options.command[0]!r}" if options.command else "name a script")
        run.run(options)  # Outside the handler below: the script's errors keep their tracebacks.
        return 0
    try:
        options.run(options)
    except (NativeUnavailableError, selftest.SelftestError, ValueError) as error:
        print(f"pymmperf: {error}", file=sys.stderr)
        return 1
    return 0
