"""Drawing records from JSON, JSONL and Parquet files, of which no more than a few are in memory at a time."""

import gzip
import io
import json
import re
import zlib
from codecs import EncodedFile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np

from pymmperf.ops.checks import IntArray

_PARQUET_BATCH = 64  # Rows may hold whole images.
_WHOLE_JSON = re.compile(r"\[(?!.*\]\s*\n\s*[\[{])|\{\s*[\r\n]")
"""The start of an array, unless that is only the first line of a JSONL file, or of an indented object."""


class Record(NamedTuple):
    file: Path
    place: str
    """Such as "line 7"."""
    value: Any
    """A ValueError for a line that is not JSON."""


class DataFile:
    """It is read twice: to count the records, and for those that were drawn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._named_errors():
            if path.is_dir():
                raise ValueError("it is a folder; name its files, as in --data folder/*.parquet")
            if path.exists() and not path.is_file():
                raise ValueError("it has to be read twice, so it must be a regular file")
            with path.open("rb") as file:
                self._magic = file.read(4)

    def count(self) -> Iterator[int]:
        """Yield numbers that add up to that of the records."""
        with self._named_errors():
            if self._magic == b"PAR1":
                yield self._parquet().metadata.num_rows
            else:
                yield from (1 for _ in self._json_entries())

    def read(self, indices: IntArray) -> Iterator[Record]:
        """`indices` are sorted."""
        with self._named_errors():
            if len(indices):
                yield from self._read_parquet(indices) if self._magic == b"PAR1" else self._read_json(indices)

    def _read_json(self, indices: IntArray) -> Iterator[Record]:
        wanted = set(indices.tolist())
        for index, (line, value) in zip(range(indices[-1] + 1), self._json_entries(), strict=False):
            if index in wanted and line is None:
                yield Record(self.path, f"record {index + 1}", value)
            elif index in wanted:
                yield Record(self.path, f"line {line}", _parsed_line(value))

    def _json_entries(self) -> Iterator[tuple[int | None, Any]]:
        """Yield the numbers and texts of a JSONL file's lines, or None and each value of any other JSON."""
        opener: Any = gzip.open if self._magic.startswith(b"\x1f\x8b") else open
        with opener(self.path, "rb") as file:
            encoding, text = _start_of(file)
            if _WHOLE_JSON.match(text):
                # ijson takes only UTF-8, and would go round the recoder if it saw more of the file than `read`.
                stream = (
                    file if encoding == "utf-8" else SimpleNamespace(read=EncodedFile(file, "utf-8", encoding).read)
                )
                yield from ((None, value) for value in _json_values(stream, is_array=text[0] == "["))
            else:
                # Files that were joined repeat their byte-order mark.
                lines = (line.lstrip("\ufeff") for line in io.TextIOWrapper(file, encoding, "surrogateescape"))
                yield from ((number, line) for number, line in enumerate(lines, 1) if line and not line.isspace())

    def _parquet(self) -> Any:
        from pyarrow.parquet import ParquetFile

        return ParquetFile(self.path, buffer_size=1 << 20)

    def _read_parquet(self, indices: IntArray) -> Iterator[Record]:
        file = self._parquet()
        starts = np.cumsum([0, *(file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))])
        for group in np.unique(np.searchsorted(starts, indices, side="right") - 1).tolist():
            start = starts[group]
            for batch in file.iter_batches(_PARQUET_BATCH, row_groups=[group]):
                first, last = np.searchsorted(indices, [start, start + len(batch)])
                for index in indices[first:last].tolist():
                    yield Record(self.path, f"row {index + 1}", batch.slice(index - start, 1).to_pylist()[0])
                start += len(batch)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise ValueError(f"cannot read {self.path}: expected Parquet, or JSON or JSONL in UTF-8") from None
        except (OSError, EOFError, ValueError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise ValueError(f"cannot read {self.path}: {reason}") from None


def _parsed_line(line: str) -> Any:
    try:
        return json.loads(line.encode())
    except UnicodeError:
        return ValueError("its text is not in UTF-8")
    except (ValueError, RecursionError) as error:
        return ValueError(str(error).replace("line 1 ", ""))


def _json_values(stream: Any, is_array: bool) -> Iterator[Any]:
    import ijson

    count = 0
    try:
        # Nothing may follow an array, since ijson would pass over the records there.
        for value in ijson.items(stream, "item" if is_array else "", multiple_values=not is_array):
            count += 1
            yield value
    except ijson.JSONError as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise ValueError(
            f"it is not valid JSON after {count:,} records: {reason.replace('(right here) ------^', '')}"
        ) from None


def _start_of(file: IO[bytes]) -> tuple[str, str]:
    head = file.read(4096)
    file.seek(0)
    if (encoding := json.detect_encoding(head)) == "utf-8" and b"\0" in head:
        raise UnicodeError("it is binary")
    return encoding, head.decode(encoding, errors="ignore").lstrip()


def draw(counts: Sequence[int], size: int, seed: int, in_order: bool) -> list[IntArray]:
    """Return the sorted indices to read from each file: `size` in all, at random or from the beginning."""
    starts = np.cumsum([0, *counts])
    size = min(size, starts[-1])
    drawn = np.arange(size) if in_order else np.sort(np.random.default_rng(seed).choice(starts[-1], size, False))
    parts = np.split(drawn, np.searchsorted(drawn, starts[1:-1]))
    return [part - start for part, start in zip(parts, starts[:-1], strict=True)]
