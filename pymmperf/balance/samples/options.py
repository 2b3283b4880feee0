"""The checked options of `balance_samples`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from pymmperf.balance.costs import Cost, CostModel
from pymmperf.balance.rows import Rows
from pymmperf.balance.samples.media import Media
from pymmperf.distributed.metadata import Metadata
from pymmperf.ops.checks import as_int, check_choice, check_token_count

IDS, MASK, LABELS = "input_ids", "attention_mask", "labels"
TEXT = "text"
CALL = "what balance_samples is doing"  # Its metadata calls differ in kind, and must not be mistaken for each other.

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
    keep_count: bool = False
    pack: bool = False
    positions: Callable[[Mapping[str, Any]], Any] | None = None
    keeps_first_labels: bool = False

    def __post_init__(self) -> None:
        if self.micro_batch_size is not None:
            as_int("micro_batch_size", self.micro_batch_size, minimum=1)
        as_int("batches_per_step", self.batches_per_step, minimum=1)
        check_token_count("pad_to_multiple", as_int("pad_to_multiple", self.pad_to_multiple, minimum=1))
        if self.side is not None:
            check_choice("side", self.side, ("left", "right"))
        if self.pack and (self.side == "left" or self.pad_to_multiple > 1 or self.micro_batch_size is not None):
            raise ValueError("pack=True does not combine with side, pad_to_multiple or micro_batch_size")
        if self.keep_count and self.micro_batch_size is not None:
            raise ValueError("keep_count and micro_batch_size both decide the number of micro-batches; give only one")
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
        """Return the field's kind, if its name decides it."""
        is_packing = name.rpartition(".")[2].startswith(("cu_seq", "max_seqlen", "max_length_"))
        return self.fields.get(name, PACK if is_packing else None)

    def media_fields(self, media: Media) -> dict[str, Rows]:
        """Return the fields of `media`, less those that the user has given another kind."""
        return {name: rows for name, rows in media.all_fields.items() if name not in self.fields}

    def describe(self) -> dict[str, str]:
        """Return every option as text that is equal on ranks that mean the same."""
        return {name: _describe(value) for name, value in vars(self).items()}


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key!r}: {_describe(each)}" for key, each in value.items())) + "}"
    if isinstance(value, (CostModel, Media, Rows)):
        return f"{type(value).__name__}({_describe(vars(value))})"
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Real) and not isinstance(value, bool):
        return repr(value).removesuffix(".0")
    if value is None or isinstance(value, (bool, str, list, tuple)):
        return repr(value)
    return "a function" if callable(value) else f"a {type(value).__name__}"  # A repr may hold an address.


def assert_same_options(metadata: Metadata, options_of: Callable[[Any], dict[str, str]]) -> None:
    """Raise on all ranks, naming every option that differs."""
    first, *others = map(options_of, metadata.infos)
    if names := [name for name in first if any(other[name] != first[name] for other in others)]:
        metadata.assert_same(
            "balance_samples' choice of options", lambda info: ", ".join(f"{n}={options_of(info)[n]}" for n in names)
        )
