import argparse
import re
from pathlib import Path

from tqdm import tqdm

import pymmperf
from bench import balance, compat, cross_entropy, image_sizes, rank_table, report, segments, sequence, step
from bench.harness import measure
from bench.ranks import OnRanks


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time each op beside its fallback and peers.")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--image-sizes", type=Path, nargs="+", default=[], metavar="CSV", help="width,height lists")
    parser.add_argument("--rounds", type=int, help="timed rounds of each case (default: its own)")
    parser.add_argument("--output", type=Path, default=Path("bench-results.json"), help="default: %(default)s")
    options = parser.parse_args()
    try:
        size_lists = {path.stem: image_sizes.read_sizes(path) for path in options.image_sizes}
        pattern = re.compile(options.only)
    except (OSError, ValueError, re.error) as error:
        parser.error(str(error))
    if len(size_lists) < len(options.image_sizes):
        parser.error("the --image-sizes files must have different names")
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")

    size_lists = size_lists or {"synthetic": image_sizes.synthetic_sizes()}
    all_cases = [
        *rank_table.cases(size_lists),
        *balance.cases(size_lists),
        *compat.cases(),
        *segments.cases(),
        *sequence.cases(),
        *step.cases(),
        *cross_entropy.cases(),
    ]
    chosen = {name: make_case for name, make_case in all_cases if pattern.search(name)}
    if not chosen:
        parser.error(f"no case matches {options.only!r}; --list shows them")
    if options.list:
        print("\n".join(chosen))
        return

    pymmperf.set_backend("native")
    pymmperf.active_backend()  # Builds, or raises: a fallback must not be timed as native.
    header, results = report.environment(), []
    print(header["device"], header["versions"], "", sep="\n")
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.open("a").close()
    except OSError as error:
        parser.error(f"--output cannot be written: {error}")
    for name, make_case in tqdm(chosen.items(), desc="cases"):
        if isinstance(make_case, OnRanks):
            results.append(make_case.measure(name, options.rounds))
        else:
            results.append(measure(name, make_case(), options.rounds))
        tqdm.write(report.table(results[-1]))
        report.write(options.output, header, results)  # After each case, so that an interrupted run keeps its results.
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
