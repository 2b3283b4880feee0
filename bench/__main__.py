import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import pymmperf
from bench import (
    balance,
    compat,
    cross_entropy,
    device_cases,
    device_exchanges,
    device_shapes,
    device_step,
    encoders,
    image_sizes,
    log_probs,
    prefixes,
    rank_table,
    report,
    scale,
    segments,
    sequence,
    small_calls,
    step,
    summary,
    token_plan,
    token_step,
)
from bench.card import Card
from bench.harness import measure
from bench.ranks import OnCards, OnRanks, measure_on_cards
from pymmperf.backend.library import NativeUnavailableError
from pymmperf.cli.devices import chosen_device

_NOT_RESULTS = "timings of a smoke run or of a simulated device are not results"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time each op beside its fallback and peers.",
        epilog="`python -m bench report FILE...` turns accelerators' result files into tables and a plot.",
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, npu, npu:1 and so on")
    parser.add_argument("--smoke", action="store_true", help="on an accelerator: tiny shapes, and nothing is saved")
    parser.add_argument("--cards", type=int, help="for the exchanges and the step on several (default: all)")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--image-sizes", type=Path, nargs="+", default=[], metavar="CSV", help="width,height lists")
    parser.add_argument("--rounds", type=int, help="timed rounds of each case (default: its own)")
    parser.add_argument("--output", type=Path, help="default: bench-results.json, or a file named after the card")
    return parser


def _size_lists(options: argparse.Namespace) -> dict[str, np.ndarray]:
    size_lists = {path.stem: image_sizes.read_sizes(path) for path in options.image_sizes}
    if len(size_lists) < len(options.image_sizes):
        raise ValueError("the --image-sizes files must have different names")
    return size_lists or {"synthetic": image_sizes.synthetic_sizes()}


def _cpu_cases(options: argparse.Namespace) -> list[tuple[str, Any]]:
    if options.smoke or options.cards is not None:
        raise ValueError(f"{'--smoke' if options.smoke else '--cards'} needs --device cuda or --device npu")
    size_lists = _size_lists(options)
    return [
        *rank_table.cases(size_lists),
        *token_plan.cases(size_lists),
        *balance.cases(size_lists),
        *compat.cases(),
        *segments.cases(),
        *small_calls.cases(),
        *scale.cases(),
        *sequence.cases(),
        *step.cases(),
        *token_step.cases(size_lists),
        *prefixes.cases(),
        *encoders.cases(size_lists),
        *cross_entropy.cases(),
        *log_probs.cases(),
    ]


def _card_cases(options: argparse.Namespace, card: Card) -> list[tuple[str, Any]]:
    if options.cards is None:
        options.cards = 1 if card.is_simulated else card.count()
    if not 1 <= options.cards <= card.count():
        raise ValueError(f"--cards must be from 1 to the {card.count()} that are visible, got {options.cards}")
    shapes = device_shapes.SMOKE if options.smoke else device_shapes.FULL
    cases: list[tuple[str, Any]] = list(device_cases.cases(card.device, shapes))
    steps = list(device_step.cases(shapes.step, _size_lists(options))) if find_spec("transformers") else []
    cases += [(f"{name}, one card", partial(make_case, card.device)) for name, make_case in steps]
    if options.cards > 1:
        on_several = [*device_exchanges.cases(shapes.exchanges), *steps]
        cases += [(f"{name}, {options.cards} cards", OnCards(make_case)) for name, make_case in on_several]
    return cases


def _left_out(options: argparse.Namespace) -> list[str]:
    reasons = [] if find_spec("transformers") else ["the step needs transformers"]
    return reasons + (["the exchanges need two cards"] if options.cards == 1 else [])


def _output(options: argparse.Namespace, card: Card | None) -> Path | None:
    if options.smoke:
        if options.output:
            raise ValueError(f"--output is refused: {_NOT_RESULTS}")
        return None
    path = options.output or (card.result_file() if card else Path("bench-results.json"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise ValueError(f"--output cannot be written: {error}") from None
    return path


def _measure_all(cases: dict[str, Any], options: argparse.Namespace, card: Card | None) -> Iterator[dict[str, Any]]:
    on_cards = {name: case for name, case in cases.items() if isinstance(case, OnCards)}
    for name in tqdm([name for name in cases if name not in on_cards], desc="cases"):
        if isinstance(cases[name], OnRanks):
            yield cases[name].measure(name, options.rounds)
        elif card is None:
            yield measure(name, cases[name](), options.rounds)
        else:
            yield device_cases.with_rates(card.measure(name, cases[name], options.rounds, options.smoke))
    if card and on_cards:
        card.release_memory()
        results = measure_on_cards(on_cards, card.device.type, options.cards, options.rounds, options.smoke)
        yield from map(device_cases.with_rates, results)


def main(argv: Sequence[str]) -> None:
    if list(argv[:1]) == ["report"]:
        summary.main(argv[1:])
        return
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        if options.rounds is not None and options.rounds < 1:
            raise ValueError(f"--rounds must be at least 1, got {options.rounds}")
        pattern, device = re.compile(options.only), chosen_device(options.device)
        card = None if device.type == "cpu" else Card(device)
        options.smoke |= card is not None and card.is_simulated
        all_cases = _card_cases(options, card) if card else _cpu_cases(options)
        chosen = {name: make_case for name, make_case in all_cases if pattern.search(name)}
        if not chosen:
            raise ValueError(f"no case matches {options.only!r}; --list shows them")
        if options.list:
            print("\n".join(chosen))
            return
        pymmperf.set_backend("native")
        pymmperf.active_backend()  # Builds, or raises: a fallback must not be timed as native.
        pymmperf.active_backend(card.device if card else device)
        output = _output(options, card)
    except (OSError, ValueError, re.error, NativeUnavailableError) as error:
        parser.error(str(error))

    header, results = report.environment(card.description() if card else None), []
    print(header["device"], header["versions"], "", sep="\n")
    if card:
        # Each case checks its own results, so a failed selftest is recorded and does not end the run.
        header["selftest"] = "not run" if options.only or options.smoke else card.selftest()
        header["left_out"] = _left_out(options)
        print(f"Selftest: {header['selftest']}", *(f"Left out: {why}" for why in header["left_out"]), "", sep="\n")
    for result in _measure_all(chosen, options, card):
        results.append(result)
        tqdm.write(report.table(result))
        if output:  # After each case, so that an interrupted run keeps its results.
            report.write(output, header, results)
    print(f"Wrote {output}" if output else f"Nothing was saved: {_NOT_RESULTS}.")
    if header.get("selftest") == "failed":
        sys.exit("The selftest failed; its output is above.")


if __name__ == "__main__":
    main(sys.argv[1:])
