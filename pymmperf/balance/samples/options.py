"""The checked options of `balance_samples`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pymmperf.balance.costs import Cost
from pymmperf.balance.rows import Rows
from pymmperf.balance.samples.media import Media
from pymmperf.ops.checks import as_int, check_choice

IDS, MASK, LABELS = "input_ids", "attention_mask", "labels"
TEXT = "text"

TOKEN = "token"  # [samples, tokens, ...]
POSITION = "position"  # [k, samples, tokens], as M-RoPE has them
SAMPLE = "sample"  # [samples, ...], or a list
BATCH = "batch"  # Stays on its rank.
PACK = "pack"  # Describes a batch of one packed sample, as cu_seqlens does, and moves with it.
MEDIA = "media"  # Items joined along a dim.
SLOTS = "slot"  # Items as [samples, slots, ...], with zeros in the unused slots.


@dataclass(frozen=True)
class Options:
    micro_batch_size: int | None
    token_ids: Mapping[str, int]
    costs: Mapping[str, Cost]
    media: Mapping[str, Media]
    fill: Mapping[str, Any]
    fields: Mapping[str, str] = field(default_factory=dict)
    batches_per_step: int = 1
    side: str | None = None
    pad_to_multiple: int = 1
    filler: bool = True
    tolerance: float = 0.01

    def __post_init__(self) -> None:
        if self.micro_batch_size is not None:
            as_int("micro_batch_size", self.micro_batch_size, minimum=1)
        as_int("batches_per_step", self.batches_per_step, minimum=1)
        as_int("pad_to_multiple", self.pad_to_multiple, minimum=1)
        if self.side is not None:
            check_choice("side", self.side, ("left", "right"))
        for name, media in self.media.items():
            if not isinstance(media, Media):
                raise TypeError(f"media[{name!r}] must be a Media, got {media!r}")
        for name, token_id in self.token_ids.items():
            check_choice("a key of token_ids", name, list(self.media))
            as_int(f"token_ids[{name!r}]", token_id)
        for name, cost in self.costs.items():
            check_choice("a key of costs", name, [TEXT, *self.media])
            if not callable(cost):
                raise TypeError(f"costs[{name!r}] must be a CostModel or a function of the sizes, got {cost!r}")
        for name, kind in self.fields.items():
            check_choice(f"fields[{name!r}]", kind, (TOKEN, POSITION, SAMPLE, PACK, BATCH))

    def kind_of(self, name: str) -> str | None:
        """If the field's name decides it."""
        is_packing = name.rpartition(".")[2].startswith(("cu_seq", "max_seqlen", "max_length_"))
        return self.fields.get(name, PACK if is_packing else None)

    def media_fields(self, media: Media) -> dict[str, Rows]:
        """Less those that the user has given another kind."""
        return {name: rows for name, rows in media.all_fields.items() if name not in self.fields}

    def shared(self) -> str:
        """What every rank has to agree on, or their plans would differ."""
        return f"micro_batch_size={self.micro_batch_size}, tolerance={self.tolerance}, fill={dict(self.fill)}"
