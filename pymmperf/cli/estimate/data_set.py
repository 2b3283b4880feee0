"""From data files to a draw of their samples, and an account of the records that could not be used."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from pymmperf.cli.estimate.files import DataFile, Record, draw
from pymmperf.cli.estimate.images import read_size
from pymmperf.cli.estimate.records import Tokenized, UnusableRecord, parse
from pymmperf.cli.estimate.samples import Sample, Sizer

T = TypeVar("T")


class DataSet(NamedTuple):
    records: int
    read: int
    samples: list[Sample]
    problems: dict[str, list[str]]
    """For each kind, the place and the cause of every record that was left out."""


def read_data_set(
    files: Sequence[DataFile], sizer: Sizer, image_root: Path | None, size: int, seed: int, in_order: bool
) -> DataSet:
    counts = [sum(with_progress(file.count(), "Counting records")) for file in files]
    names = files[0].path if len(files) == 1 else f"the {len(files)} files"
    if not sum(counts):
        raise ValueError(f"there are no records in {names}")
    drawn = draw(counts, size, seed, in_order)
    records = (record for file, indices in zip(files, drawn, strict=True) for record in file.read(indices))
    data = DataSet(sum(counts), sum(map(len, drawn)), [], {})
    for record in with_progress(records, "Reading records", data.read):
        try:
            data.samples.append(_sample(record, sizer, image_root or record.file.parent))
        except UnusableRecord as error:
            name = record.value.get("id") if isinstance(record.value, dict) else None
            place = f"{record.file.name}, {record.place}" + ("" if name is None else f" (id {str(name)[:60]})")
            data.problems.setdefault(error.kind, []).append(f"{place}: {error}")
    if 2 * len(data.samples) < data.read:  # The rest would not stand for the data set.
        kind, found = max(data.problems.items(), key=lambda item: len(item[1]))
        advice = "; --image-root names the folder that paths start from" if kind == "missing image" else ""
        raise ValueError(
            f"only {len(data.samples):,} of the {data.read:,} records read from {names} can be used. "
            f"{kind.capitalize()}: {len(found):,}, such as {found[0]}{advice}"
        )
    return data


def _sample(record: Record, sizer: Sizer, root: Path) -> Sample:
    if isinstance(parsed := parse(record.value), Tokenized):
        return sizer.of_tokens(parsed)
    return sizer.of_chat(parsed.turns, [read_size(image, root) for image in parsed.images])


def with_progress(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """The bar is on standard error. In a log it appears only after a while, and is seldom renewed."""
    from tqdm import tqdm

    pause = 0.2 if sys.stderr.isatty() else 10
    yield from tqdm(items, title, total, leave=False, mininterval=pause, delay=pause, unit="")
