"""What the model's processor makes of a record: numbers of tokens, labels and patches."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from pymmperf._utils import versions
from pymmperf.cli.estimate.records import Tokenized, Turn, UnusableRecord


class Picture(NamedTuple):
    """One image, as the encoder's `items` of `height` by `width` patches."""

    tokens: int
    """What it adds to the text, with any markers around it."""
    features: int
    items: int
    height: int
    width: int


class Sample(NamedTuple):
    """One row of a batch."""

    lengths: tuple[int, ...]
    """Of its documents."""
    labels: int
    pictures: tuple[Picture, ...] = ()
    padding: int = 0
    """What the record itself holds."""

    @property
    def width(self) -> int:
        return sum(self.lengths) + self.padding


class Sizer:
    """Text goes through the chat template and the tokenizer. Images are never decoded."""

    def __init__(self, processor: Any, config: Any, labels_all: bool, max_length: int | None) -> None:
        self._processor, self._tokenizer = processor, getattr(processor, "tokenizer", processor)
        self._vision, self._labels_all, self._max_length = (
            getattr(config, "vision_config", None),
            labels_all,
            max_length,
        )
        self._image_id = getattr(config, "image_token_id", None)
        self._is_multimodal = self._tokenizer is not processor
        if self._is_multimodal and not processor.chat_template:
            processor.chat_template = self._tokenizer.chat_template
        self.has_template = bool(processor.chat_template)
        self._probed: dict[Any, Picture] = {}
        self._grid: Picture | None = None
        self._picture = cache(self._find_picture)
        self.truncated = 0

    def of_tokens(self, record: Tokenized) -> Sample:
        if self._max_length is not None and record.width > self._max_length:
            raise UnusableRecord("too long", f"it is tokenized to {record.width:,} tokens, more than --max-length")
        tokens = sum(record.lengths)
        return Sample(record.lengths, tokens if self._labels_all else record.labels, (), record.width - tokens)

    def of_chat(self, turns: Sequence[Turn], sizes: Sequence[tuple[int, int]]) -> Sample:
        if sizes and not (self._is_multimodal and self._vision is not None):
            raise UnusableRecord("refused by the processor", "it has images, and the model takes none")
        try:
            pictures, text = tuple(self._picture(*size) for size in sizes), self._count(self._render(turns))
            answers = sum(self._count(turn.text) + 1 for turn in turns if turn.role in ("assistant", "text"))
        except Exception as error:  # Templates and image processors raise errors of many types.
            raise UnusableRecord("refused by the processor", " ".join(str(error).split())[:200]) from None
        labels, of_images = text if self._labels_all else min(answers, text), sum(each.tokens for each in pictures)
        if (excess := text + of_images - (self._max_length or math.inf)) > 0:
            if excess >= text:
                raise UnusableRecord("too long", f"its images alone take {of_images:,} tokens of --max-length")
            text, labels, self.truncated = text - int(excess), max(0, labels - int(excess)), self.truncated + 1
        if not text + of_images:
            raise UnusableRecord("malformed record", "it has no tokens")
        return Sample((text + of_images,), labels, pictures)

    def _count(self, text: str) -> int:
        return len(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _render(self, turns: Sequence[Turn], images: int = 0) -> str:
        if not self.has_template or turns[0].role == "text":
            markers = str(self._processor.image_token) * images if images else ""
            return markers + "".join(turn.text + (self._tokenizer.eos_token or "\n") for turn in turns)
        messages = [
            {"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}
            if self._is_multimodal
            else {"role": role, "content": text}
            for role, text in turns
        ]
        return str(self._processor.apply_chat_template(messages, tokenize=False))

    def _find_picture(self, height: int, width: int) -> Picture:
        """The processor runs on one blank image for all sizes to which it gives equal counts."""
        if (counts := versions.image_token_counts(self._processor, height, width)) is None:
            return self._probe(height, width)[0]
        if (grid := self._grid) is not None:  # There are too many grids to try each.
            tokens, patches = counts
            merge, rows = math.isqrt(patches // tokens), _rows_of_grid(tokens, height / width)
            return Picture(tokens + grid.tokens - grid.features, tokens, 1, rows * merge, tokens // rows * merge)
        if (key := (counts, height > width)) not in self._probed:
            self._probed[key], is_grid = self._probe(height, width)
            if is_grid and counts[0] == self._probed[key].features:
                self._grid = self._probed[key]
        return self._probed[key]

    def _probe(self, height: int, width: int) -> tuple[Picture, bool]:
        from PIL import Image

        turns, image = [Turn("user", "A")], Image.new("RGB", (width, height), "gray")
        batch = self._processor(
            text=[self._render(turns, images=1)], images=[[image]], add_special_tokens=False, return_tensors="pt"
        )
        ids, shape = batch["input_ids"][0], batch["pixel_values"].shape
        counts = len(ids) - self._count(self._render(turns)), int((ids == self._image_id).sum())
        if "image_grid_thw" in batch:
            return Picture(*counts, *batch["image_grid_thw"][0].tolist()), True
        if len(shape) == 3:  # Rows of patches, padded to one length.
            return Picture(*counts, shape[0], 1, shape[1]), False
        patch = self._vision.patch_size  # type: ignore[union-attr]
        high, wide = (patch, patch) if isinstance(patch, int) else patch
        return Picture(*counts, math.prod(shape[:-3]), shape[-2] // high, shape[-1] // wide), False


def _rows_of_grid(cells: int, aspect: float) -> int:
    """Return the rows of the grid of `cells` whose height over its width is nearest to `aspect`."""
    divisors = [side for side in range(1, math.isqrt(cells) + 1) if cells % side == 0]
    return min(divisors + [cells // side for side in divisors], key=lambda n: abs(math.log(n * n / cells / aspect)))


def pack(samples: Sequence[Sample], length: int) -> list[Sample]:
    """Best-fit decreasing, into rows of at most `length` tokens."""
    rows: list[list[Sample]] = []
    free: list[tuple[int, int]] = []  # Each row's room and index, sorted.
    for sample in sorted(samples, key=lambda sample: -sum(sample.lengths)):
        place = bisect_left(free, (sum(sample.lengths), 0))
        room, index = free.pop(place) if place < len(free) else (length, len(rows))
        if index == len(rows):
            rows.append([])
        rows[index].append(sample)
        insort(free, (room - sum(sample.lengths), index))
    return [
        Sample(
            tuple(length for sample in row for length in sample.lengths),
            sum(sample.labels for sample in row),
            tuple(picture for sample in row for picture in sample.pictures),
        )
        for row in rows
    ]
