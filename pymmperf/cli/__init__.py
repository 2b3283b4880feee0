"""The `pymmperf` command."""

import argparse
import sys
from collections.abc import Sequence

from pymmperf.backend.library import NativeUnavailableError
from pymmperf.cli.native import build, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pymmperf", description="Inspect and build pymmperf's native ops.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (info, build):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    try:
        parser.parse_args(argv).run()
    except (NativeUnavailableError, ValueError) as error:
        print(f"pymmperf: {error}", file=sys.stderr)
        return 1
    return 0
