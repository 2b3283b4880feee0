"""`pymmperf run`: a training script with MindSpeed-MM and VILA switched over."""

import argparse
import os
import runpy
import sys


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")


def check_script(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.command:
        parser.error("name a script")
    if not options.module and not os.path.exists(options.command[0]):
        parser.error(f"there is no script {options.command[0]!r}")


def run(options: argparse.Namespace) -> None:
    """Run a script unchanged, with MindSpeed-MM's and VILA's hot paths replaced."""
    from pymmperf.compat import mindspeed, vila

    def say(line: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(f"pymmperf: {line}", file=sys.stderr, flush=True)

    script = options.command[0]
    installations = [host.install(on_change=say) for host in (mindspeed, vila)]
    sys.argv = list(options.command)
    if options.module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        runpy.run_path(script, run_name="__main__")
    if not any(installation.replaced for installation in installations):
        say(f"{script} imported nothing of MindSpeed-MM or VILA that could be replaced")
