"""`balance_samples`: move whole samples, so that the ranks' micro-batches cost alike."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import wraps
from typing import Any, Literal, NoReturn, ParamSpec, Protocol

import torch.distributed as dist

from pymmperf.balance.costs import Cost
from pymmperf.balance.report import BalanceReport, Reporting
from pymmperf.balance.samples.media import STANDARD_MEDIA, Media
from pymmperf.balance.samples.options import CALL, Options
from pymmperf.balance.samples.serialization import dumps
from pymmperf.balance.samples.source import Source
from pymmperf.balance.samples.steps import Steps
from pymmperf.distributed.groups import GroupLike, resolve_group, warn_if_too_early
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.ops.checks import as_int
from pymmperf.ops.rank_table.balance import as_tolerance

STATE_VERSION = 1

_Arguments = ParamSpec("_Arguments")


class KnowsModel(Protocol):
    """A `PatchHandle`, which lies in a layer above this one."""

    def sample_options(self, pack: bool = False) -> dict[str, Any]: ...


class _InvalidCall:
    """Takes the place of the batches, so that the error travels with every exchange."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __iter__(self) -> "_InvalidCall":
        return self

    def __next__(self) -> NoReturn:
        raise self._error


def _deferring_errors(make: Callable[_Arguments, "SampleBalancer"]) -> Callable[_Arguments, "SampleBalancer"]:
    """The call has no collective to carry an error. Wrapping it also catches a misspelt keyword."""

    @wraps(make)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> "SampleBalancer":
        given: Any = kwargs.get("group")
        warn_if_too_early("balance_samples", given)
        try:
            return make(*args, **kwargs)
        except Exception as error:
            if (group := resolve_group(given)).size() == 1:
                raise
            return SampleBalancer(_InvalidCall(error), Options(None, {}, {}, {}, {}), group, 0)

    return wrapper


@_deferring_errors
def balance_samples(
    batches: Iterable[Mapping[str, Any]],
    *,
    group: GroupLike = None,
    batches_per_step: int = 1,
    micro_batch_size: int | None = None,
    token_ids: Mapping[str, int] | None = None,
    costs: Mapping[str, Cost] | None = None,
    media: Mapping[str, Media] | None = None,
    fields: Mapping[str, Literal["token", "position", "sample", "pack", "batch"]] | None = None,
    fill: Mapping[str, Any] | None = None,
    side: Literal["left", "right"] | None = None,
    pad_to_multiple: int = 1,
    filler: bool = True,
    prefetch: int = 0,
    tolerance: float = 0.01,
    patch: KnowsModel | None = None,
    pack: bool = False,
    keep_count: bool = False,
) -> "SampleBalancer":
    """Wrap each rank's batches, and yield micro-batches whose costs are alike on all ranks at every micro-step.

    Samples are regrouped within a step only, and all ranks yield equally many micro-batches. Gradients stay the same
    if the loss is normalised over the whole step; a mean over each micro-batch depends on the grouping.

    This call makes no collective. Each step takes one all-gather, and if samples move, another and an all-to-all.

    Args:
        batches: dicts with `input_ids` [samples, tokens]. An `attention_mask` shows the padding.
        group: the data-parallel ranks, as a process group or DeviceMesh. The default is all ranks.
        batches_per_step: how many of each rank's batches are pooled; usually the gradient accumulation steps.
        micro_batch_size: the most samples in a micro-batch. The default is the size of the batches.
        token_ids: the placeholder token of "image", "video" or "audio", which matches items to samples. It is not
            needed with `mm_token_type_ids`, a field of counts, or batches of one sample.
        costs: a cost function for "text" and for each kind of media. The default is the number of rows.
        media: further kinds, or other descriptions of the three standard ones.
        fields: a field's kind where its shape leaves doubt: "token", "position", "sample", "pack" or "batch".
        fill: what pads a field, and replaces it where a batch lacks it. Ids and labels default to the batches' own.
        side: where the padding goes. The default follows the batches.
        pad_to_multiple: of the micro-batches' length.
        filler: if samples run short, give an idle rank a dummy sample of one token, rather than no samples.
        prefetch: how many batches a thread reads ahead.
        tolerance: samples move only if the step gains more than this share.
        patch: the handle of `patch_model`, whose model gives the defaults of `token_ids` and `costs`.
        pack: lay each micro-batch's samples end to end in one row, as many as make the rows cost alike. The row has
            `position_ids` and `use_cache=False` in place of a mask. A model with M-RoPE needs `patch` for those.
        keep_count: yield as many micro-batches in a step as were read, for a trainer that counts them.

    Returns:
        An iterable of dicts with the batches' fields, padded anew. It can be saved and resumed.

    Raises:
        TypeError, ValueError: for an invalid option. One process raises at once. Several ranks all raise at the first
            micro-batch, as they do if their options differ. A bad batch or a loader's error also raises on all.

    Example:
        >>> mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
        >>> batches = pymmperf.balance_samples([{"input_ids": 5 * mask, "attention_mask": mask}], micro_batch_size=1)
        >>> [batch["input_ids"].tolist() for batch in batches]
        [[[5, 5, 5]], [[5]]]
    """
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping):
        raise TypeError(f"batches must be an iterable of dicts, such as a DataLoader, got a {type(batches).__name__}")
    if patch is not None and not hasattr(patch, "sample_options"):
        raise TypeError(f"patch must be what patch_model returns, got a {type(patch).__name__}")
    known = {} if patch is None else patch.sample_options(bool(pack))
    options = Options(
        micro_batch_size=micro_batch_size,
        batches_per_step=batches_per_step,
        token_ids={**known.get("token_ids", {}), **(token_ids or {})},
        costs={**known.get("costs", {}), **(costs or {})},
        media={**STANDARD_MEDIA, **(media or {})},
        fields=dict(fields or {}),
        fill=dict(fill or {}),
        side=side,
        pad_to_multiple=pad_to_multiple,
        filler=bool(filler),
        tolerance=as_tolerance(tolerance),
        keep_count=bool(keep_count),
        pack=bool(pack),
        positions=known.get("positions"),
        keeps_first_labels=known.get("keeps_first_labels", False),
    )
    return SampleBalancer(batches, options, resolve_group(group), as_int("prefetch", prefetch, minimum=0))


class SampleBalancer(Reporting):
    """What `balance_samples` returns. A `for` loop starts afresh if the wrapped batches do, and continues a stream.

    Example:
        >>> batches = [{"input_ids": torch.tensor([[n, n]])} for n in range(3)]
        >>> stopped, resumed = (pymmperf.balance_samples(batches, prefetch=2) for _ in range(2))
        >>> next(stopped)["input_ids"].tolist()
        [[0, 0]]
        >>> resumed.load_state_dict(stopped.state_dict())
        >>> [batch["input_ids"].tolist() for batch in resumed]
        [[[1, 1]], [[2, 2]]]
    """

    def __init__(self, batches: Iterable[Any], options: Options, group: dist.ProcessGroup, prefetch: int) -> None:
        self._batches, self._options, self._group, self._prefetch = batches, options, group, prefetch
        self._steps = self._make_steps()
        self._epoch: int | None = None
        self._was_loaded = self._resumes = False
        self.origins: list[tuple[int, int]] = []
        """For each sample of the latest micro-batch: its rank, and its number there. A dummy sample has none."""
        self.ends_step = False
        """Whether the latest micro-batch is the last of its step."""

    def _make_steps(self) -> Steps:
        return Steps(Source(self._batches, self._options, self._prefetch), self._options, self._group)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self._resumes:
            self._steps.begin_loop()
        return _Pass(self)

    def __next__(self) -> dict[str, Any]:
        self._was_loaded = self._resumes = False
        if (micro_batch := self._steps.next()) is None:
            raise StopIteration
        if micro_batch.report is not None:
            self._record(micro_batch.report)
        self.origins, self.ends_step = micro_batch.origins, micro_batch.ends_step
        return micro_batch.fields

    @property
    def epoch(self) -> int:
        """The latest that was set or loaded, or else 0."""
        return self._epoch or 0

    def set_epoch(self, epoch: int) -> None:
        """Pass `epoch` to the loader, or else to its samplers and dataset. All ranks call it; it makes no collective.

        After `load_state_dict`, the saved epoch goes on where it stopped, and any other starts afresh.

        Raises:
            TypeError, ValueError: if `epoch` is not an integer of at least 0.
        """
        is_new = (epoch := as_int("epoch", epoch, minimum=0)) != self.epoch
        self._steps.source.stop()
        self._epoch, self._resumes = epoch, self._was_loaded and not is_new
        was_taken = _pass_on_epoch(self._batches, epoch)
        if is_new:
            self._was_loaded = False
            self._steps.begin_loop(has_new_order=was_taken)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's place after the latest micro-batch. It makes no collective.

        Returns:
            The format's version, the number of ranks, and under "rank_<n>" pickled bytes: the loader's state, and
            the batches that were read but not yet yielded. The ranks' dicts can be merged into one.
        """
        state = {"epoch": self._epoch, "steps": self._steps.state_dict(), "origins": self.origins}
        state |= {"ends_step": self.ends_step, "last": asdict(self.last), "total": asdict(self.total)}
        return {"version": STATE_VERSION, "ranks": self._group.size(), f"rank_{self._group.rank()}": dumps(state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from `state`, which also restores the loader. It makes one all-gather.

        The state is unpickled, so load only one that you trust.

        Raises:
            ValueError: on all ranks, for another format, number of ranks or rank's state, or if the ranks' states
                were saved at different micro-batches. The balancer then stays as it was.
        """
        with all_gather_metadata(self._group) as metadata:
            if isinstance(self._batches, _InvalidCall):
                next(self._batches)
            own, steps = self._own_part(state), self._make_steps()
            steps.load_state_dict(own["steps"])
            metadata.same[CALL] = "loading a state"
            metadata.same["the saved place"] = f"epoch {own['epoch'] or 0}, {steps.position}"
        self._steps.source.stop()
        self._steps, self._epoch, self.origins, self.ends_step = steps, own["epoch"], own["origins"], own["ends_step"]
        self.last, self.total = BalanceReport(**own["last"]), BalanceReport(**own["total"])
        self._was_loaded, self._resumes = True, not steps.is_over
        if self._epoch is not None:
            _pass_on_epoch(self._batches, self._epoch)

    def _own_part(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if (version := state.get("version") if isinstance(state, Mapping) else None) != STATE_VERSION:
            raise ValueError(f"expected a state of balance_samples in format {STATE_VERSION}, got version {version!r}")
        if state["ranks"] != self._group.size():
            raise ValueError(f"the state was saved by {state['ranks']} ranks, but the group has {self._group.size()}")
        if (key := f"rank_{self._group.rank()}") not in state:
            raise ValueError(f"the state has no {key!r}, only {list(state)}; every rank must save its own")
        return pickle.loads(state[key])


def _pass_on_epoch(batches: Any, epoch: int) -> bool:
    """Return whether anything took it. A plain DataLoader has no `set_epoch` of its own."""
    parts = [batches]
    if not hasattr(batches, "set_epoch"):
        parts = [getattr(batches, name, None) for name in ("sampler", "batch_sampler", "dataset")]
        parts.append(getattr(parts[1], "sampler", None))
    takers = {id(part): part for part in parts if hasattr(part, "set_epoch")}
    for part in takers.values():
        part.set_epoch(epoch)
    return bool(takers)


class _Pass:
    """Unlike the balancer, it is not restarted by `iter`, and unlike a generator, it survives an error."""

    def __init__(self, balancer: SampleBalancer) -> None:
        self._balancer = balancer

    @property
    def ends_step(self) -> bool:
        return self._balancer.ends_step

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> dict[str, Any]:
        return next(self._balancer)
