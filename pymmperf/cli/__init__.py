"""The `pymmperf` command."""

import argparse
import sys
from collections.abc import Sequence

from pymmperf.backend.library import NativeUnavailableError
from pymmperf.cli import balance
from pymmperf.cli.native import build, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pymmperf", description="Predict the gain from balancing; inspect and build pymmperf's native ops."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = balance.run.__doc__
    balance_parser = commands.add_parser("balance", help=summary, description=summary)
    balance.add_options(balance_parser)
    balance_parser.set_defaults(run=balance.run)
    commands.add_parser("info", help=info.__doc__).set_defaults(run=lambda _: info())
    commands.add_parser("build", help=build.__doc__).set_defaults(run=lambda _: build())
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except (NativeUnavailableError, ValueError) as error:
        print(f"pymmperf: {error}", file=sys.stderr)
        return 1
    return 0
