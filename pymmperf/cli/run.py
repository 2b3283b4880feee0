"""`pymmperf run`: a training script with MindSpeed-MM and VILA switched over, or with its Trainer patched."""

import argparse
import os
import runpy
import sys
from contextlib import ExitStack

from pymmperf.cli import patch_trainer


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every name as it is replaced")
    parser.add_argument(
        "--balance-images",
        action="store_true",
        help="share each step's images and videos evenly among the ranks of MindSpeed-MM's FSDP2 trainer",
    )
    parser.add_argument(
        "--check-sizes",
        action=argparse.BooleanOptionalAction,
        help="whether every gather and all-to-all first exchanges the sizes that it is not given, at the cost of a "
        "host sync",
    )
    patch_trainer.add_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")


def check_script(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.command:
        parser.error("name a script")
    if not options.module and not os.path.exists(options.command[0]):
        parser.error(f"there is no script {options.command[0]!r}")
    patch_trainer.check_options(parser, options)


def run(options: argparse.Namespace) -> None:
    """Run a script unchanged, with MindSpeed-MM's and VILA's hot paths replaced, or its Trainer's model patched."""
    from pymmperf.cli.hot_paths import CallReport, rank, say
    from pymmperf.compat import _host, mindspeed, vila

    script = options.command[0]
    _host.defaults.check_sizes = options.check_sizes
    on_change = say if options.verbose and rank() == 0 else None
    installations = [host.install(on_change=on_change, count_calls=True) for host in (mindspeed, vila)]
    sys.argv = list(options.command)
    with ExitStack() as stack:
        if options.balance_images:
            from pymmperf.compat.mindspeed._fsdp_images import balancing_images

            installations.append(stack.enter_context(balancing_images(on_change)))
        stack.enter_context(CallReport(installations, script, expects_host=not options.patch_trainer).printing())
        stack.enter_context(patch_trainer.applied(options))
        if options.module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
            runpy.run_path(script, run_name="__main__")
