"""`balance_encoder`: share an encoder's items among ranks, and return the features to their owners."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from pymmperf._utils.overrides import Override, forward_like
from pymmperf.balance.encoder.arguments import Arguments, Parameters, innermost_module
from pymmperf.balance.encoder.runner import EncoderRunner
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.plans import Placement, assign_by_cost
from pymmperf.balance.report import BalanceReport
from pymmperf.distributed.groups import GroupLike, separate_group, warn_if_too_early
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.ops.rank_table.balance import as_tolerance

_HANDLE = "_pymmperf_balancer"


def balance_encoder(
    encoder: nn.Module | None, spec: EncoderSpec, *, group: GroupLike = None, tolerance: float = 0.01
) -> "EncoderBalancer":
    """Make every call of `encoder` share its items among the ranks of `group`, with the same results and gradients.

    Every rank of the job calls this, after `init_process_group`; a group that lacks the encoder passes None. Then the
    ranks of a group call the encoder equally often, with None or empty tensors if they have no items, and use the
    result in their loss even if it has no rows. It works inside DDP, FSDP2 and activation checkpointing, provided
    that the encoder's gradients are averaged over the whole group. Applying it again replaces the earlier balancer.

    This makes a process group and all-gathers the options. Each call of the encoder then makes one all-gather of
    sizes, and if any item moves, one all-to-all each way and one in the backward pass. If the encoder raises on one
    rank, that rank still sends NaN for the features it owes, so its peers finish the call.

    Args:
        spec: how the encoder's inputs [rows, ...] and outputs divide into items.
        group: a process group or DeviceMesh. The default is all ranks, or this process without torch.distributed.
        tolerance: nothing moves unless the busiest rank gains more than this share.

    Returns:
        A handle with the reports `last` and `total`, and with `paused()` and `remove()`.

    Raises:
        TypeError, ValueError: on all ranks, if an option is wrong on one of them or differs between them.

    Example:
        >>> encoder = torch.nn.Linear(4, 2)
        >>> balancer = pymmperf.balance_encoder(encoder, pymmperf.EncoderSpec(inputs={0: pymmperf.Rows()}))
        >>> encoder(torch.ones(3, 4)).shape, balancer.last.items
        (torch.Size([3, 2]), 3)
    """
    warn_if_too_early("balance_encoder", group)
    own_group = separate_group(group)
    name = type(innermost_module(encoder) if isinstance(encoder, nn.Module) else encoder).__name__
    return attach_balancer(encoder, name, spec, Placement.data_parallel(own_group.size()), own_group, tolerance)


def attach_balancer(
    encoder: nn.Module | None,
    name: str,
    spec: EncoderSpec,
    placement: Placement,
    group: dist.ProcessGroup,
    tolerance: float,
    context: Callable[[], AbstractContextManager[Any]] | None = None,
) -> "EncoderBalancer":
    """Check the options on all ranks of `group`, and then override the encoder's `forward`."""
    with all_gather_metadata(group) as metadata:
        if not isinstance(spec, EncoderSpec):
            raise TypeError(f"spec must be an EncoderSpec, got {spec!r}")
        if encoder is not None:
            if not isinstance(encoder, nn.Module):
                raise TypeError(f"encoder must be a torch.nn.Module or None, got {type(encoder).__name__}")
            Parameters.of(encoder, spec.argument_keys)
        metadata.same = {
            "all ranks that share an encoder's work need the encoder, but it": "None"
            if encoder is None
            else "a module",
            "tolerance": as_tolerance(tolerance),
            "spec.split_slices": spec.split_slices,
            "spec.sized_dims": list(spec.sized_dims),
        }
        for part, fields in (("inputs", spec.inputs), ("outputs", spec.output_fields)):
            metadata.same[f"spec.{part}"] = repr(
                [(rows.dim, rows.pad_dim, float(rows.fill)) for rows in fields.values()]
            )
    assign = partial(assign_by_cost, tolerance=as_tolerance(tolerance))
    return EncoderBalancer(encoder, EncoderRunner(name, spec, placement, group, assign, context))


class _Pauses:
    count = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "_Pauses":
        return self  # A copy of the encoder, such as an average of its weights, has no handle of its own.


class EncoderBalancer:
    """What `balance_encoder` returns. It is one override of the encoder's `forward`.

    Example:
        >>> encoder = torch.nn.Linear(4, 2)
        >>> balancer = pymmperf.balance_encoder(encoder, pymmperf.EncoderSpec(inputs={0: pymmperf.Rows()}))
        >>> features = encoder(torch.ones(3, 4))
        >>> balancer.remove()
        >>> balancer.total.calls
        1
    """

    def __init__(self, encoder: nn.Module | None, runner: EncoderRunner) -> None:
        self._runner, self._pauses = runner, _Pauses()
        self._overrides: list[Override] = []
        if encoder is None:
            return
        for module in encoder.modules():
            if _HANDLE in vars(module) and innermost_module(module) is innermost_module(encoder):
                vars(module)[_HANDLE].remove()
        self._encoder, self._stock_forward = encoder, encoder.forward
        self._parameters = Parameters.of(encoder, runner.spec.argument_keys)
        forward = forward_like(self._forward, self._stock_forward)
        self._overrides = [Override(encoder, "forward", forward), Override(encoder, _HANDLE, self)]

    @property
    def last(self) -> BalanceReport:
        """What the latest call gained."""
        return self._runner.last

    @property
    def total(self) -> BalanceReport:
        return self._runner.total

    def remove(self) -> None:
        """Restore the stock encoder. Calling it again does nothing."""
        while self._overrides:
            self._overrides.pop().undo()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For evaluating on one rank: calls inside the block are the stock ones, for deep copies too."""
        self._pauses.count += 1
        try:
            yield
        finally:
            self._pauses.count -= 1

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        # A wrapper added after this one may still call it once it is removed.
        if not self._overrides:
            return self._stock_forward(*args, **kwargs)
        if self._pauses.count:
            with nullcontext() if self._runner.context is None else self._runner.context():
                return self._stock_forward(*args, **kwargs)
        try:
            return self._runner.run(self._encoder, self._stock_forward, Arguments(self._parameters, args, kwargs))
        except Exception as error:
            self._runner.stop_next_encoder(error)
            raise
