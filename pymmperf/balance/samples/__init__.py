"""`balance_samples`: move whole samples, so that the ranks' micro-batches cost alike."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pymmperf.balance.costs import Cost
from pymmperf.balance.report import Reporting
from pymmperf.balance.samples.media import STANDARD_MEDIA, Media
from pymmperf.balance.samples.options import Options
from pymmperf.balance.samples.steps import Steps
from pymmperf.distributed.groups import GroupLike, resolve_group, warn_if_too_early
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.ops.checks import as_int
from pymmperf.ops.rank_table.balance import as_tolerance


def balance_samples(
    batches: Iterable[Mapping[str, Any]],
    *,
    group: GroupLike = None,
    batches_per_step: int = 1,
    micro_batch_size: int | None = None,
    token_ids: Mapping[str, int] | None = None,
    costs: Mapping[str, Cost] | None = None,
    media: Mapping[str, Media] | None = None,
    fields: Mapping[str, str] | None = None,
    fill: Mapping[str, Any] | None = None,
    side: str | None = None,
    pad_to_multiple: int = 1,
    filler: bool = True,
    prefetch: int = 0,
    tolerance: float = 0.01,
) -> "SampleBalancer":
    """Wrap each rank's batches, and yield micro-batches whose costs are alike on all ranks at every micro-step.

    Samples are regrouped within a step only, and all ranks yield equally many micro-batches. Gradients stay the same
    if the loss is normalised over the whole step; a mean over each micro-batch depends on the grouping.

    Args:
        batches: dicts with `input_ids` [samples, tokens]. An `attention_mask` shows the padding.
        group: the data-parallel ranks, as a process group or DeviceMesh. The default is all ranks.
        batches_per_step: how many of each rank's batches are pooled; usually the gradient accumulation steps.
        micro_batch_size: the most samples in a micro-batch. The default is the size of the batches.
        token_ids: the placeholder token of "image", "video" or "audio", which shows whose the items are. Not needed
            with `mm_token_type_ids`, a field of counts, or exactly one item in every sample.
        costs: a cost function for "text" and for each kind of media. The default is the number of rows.
        media: further kinds, or other descriptions of the three standard ones.
        fields: a field's kind where its shape leaves doubt: "token", "position", "sample", "pack" or "batch".
        fill: what pads a field, and stands in where a batch lacks it. Ids and labels default to the batches' own.
        side: where the padding goes. The default follows the batches.
        pad_to_multiple: of the micro-batches' length.
        filler: if samples run short, give an idle rank a short text with no labels, rather than no samples.
        prefetch: how many batches a thread reads ahead.
        tolerance: samples move only if the step gains more than this share.
    """
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping):
        raise TypeError(f"batches must be an iterable of dicts, such as a DataLoader, got a {type(batches).__name__}")
    warn_if_too_early("balance_samples", group)
    options = Options(
        micro_batch_size=micro_batch_size,
        batches_per_step=batches_per_step,
        token_ids=dict(token_ids or {}),
        costs=dict(costs or {}),
        media={**STANDARD_MEDIA, **(media or {})},
        fields=dict(fields or {}),
        fill=dict(fill or {}),
        side=side,
        pad_to_multiple=pad_to_multiple,
        filler=filler,
        tolerance=as_tolerance(tolerance),
    )
    return SampleBalancer(batches, options, SizeExchange(resolve_group(group)), as_int("prefetch", prefetch, minimum=0))


class SampleBalancer(Reporting):
    """What `balance_samples` returns. Each `for` loop starts afresh if the wrapped batches do, as a DataLoader's do."""

    def __init__(self, batches: Iterable[Any], options: Options, exchange: SizeExchange, prefetch: int) -> None:
        self._batches, self._settings = batches, (options, exchange, prefetch)
        self._steps: Steps | None = None
        self.origins: list[tuple[int, int]] = []
        """For each sample of the latest micro-batch: its rank, and its number there. A filler has none."""
        self.ends_step = False
        """Whether the latest micro-batch is the last of its step."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._steps is not None and not isinstance(self._batches, Iterator):
            self._steps.close()
            self._steps = None
        return _Pass(self)

    def __next__(self) -> dict[str, Any]:
        if self._steps is None:
            self._steps = Steps(self._batches, *self._settings)
        if (micro_batch := self._steps.next()) is None:
            raise StopIteration
        if micro_batch.report is not None:
            self._record(micro_batch.report)
        self.origins, self.ends_step = micro_batch.origins, micro_batch.ends_step
        return micro_batch.fields


class _Pass:
    """Unlike the balancer, it is not restarted by `iter`, and unlike a generator, it survives an error."""

    def __init__(self, balancer: SampleBalancer) -> None:
        self._balancer = balancer

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> dict[str, Any]:
        return next(self._balancer)
