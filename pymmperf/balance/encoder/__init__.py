"""`balance_encoder`: share an encoder's items among ranks, and return the features to their owners."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from pymmperf._utils.overrides import Override, forward_like
from pymmperf.balance.encoder.arguments import Parameters, innermost_module
from pymmperf.balance.encoder.placement import Placement
from pymmperf.balance.encoder.runner import Runner
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.report import BalanceReport
from pymmperf.distributed.groups import GroupLike, separate_group, warn_if_too_early

_HANDLE = "_pymmperf_balancer"


def balance_encoder(
    encoder: nn.Module | None, spec: EncoderSpec, *, group: GroupLike = None, tolerance: float = 0.01
) -> "EncoderBalancer":
    """Make every call of `encoder` share its items among the ranks of `group`, with the same results and gradients.

    Every rank of the job calls this, after `init_process_group`; a group that lacks the encoder passes None. Then the
    ranks of a group call the encoder equally often, with None or empty tensors if they have no items, and use the
    result in their loss even if it has no rows. It works inside DDP, FSDP2 and activation checkpointing, provided
    that the encoder's gradients are averaged over the whole group. Applying it again replaces the earlier balancer.

    Args:
        group: a process group or DeviceMesh. The default is all ranks, or this process without torch.distributed.
        tolerance: nothing moves unless the busiest rank gains more than this share.
    """
    warn_if_too_early("balance_encoder", group)
    placement = Placement.data_parallel(separate_group(group))
    name = type(innermost_module(encoder) if isinstance(encoder, nn.Module) else encoder).__name__
    return EncoderBalancer(encoder, Runner(name, spec, placement, tolerance))


class _Pauses:
    count = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "_Pauses":
        return self  # A copy of the encoder, such as an average of its weights, has no handle of its own.


class EncoderBalancer:
    """What `balance_encoder` returns. It is one override of the encoder's `forward`."""

    def __init__(self, encoder: nn.Module | None, runner: Runner) -> None:
        self._runner, self._pauses = runner, _Pauses()
        self._overrides: list[Override] = []

        def describe() -> tuple[str, list[int]]:
            if encoder is None:
                return "None", []
            if not isinstance(encoder, nn.Module):
                raise TypeError(f"encoder must be a torch.nn.Module or None, got {type(encoder).__name__}")
            self._parameters = Parameters.of(encoder, runner.spec.argument_keys)
            return "a module", []

        gathered = runner.placement.exchange.gather_with_form(describe)
        gathered.agreed(str, "all ranks that share an encoder's work need the encoder, but it")
        if encoder is None:
            return
        for module in encoder.modules():
            if _HANDLE in vars(module) and innermost_module(module) is innermost_module(encoder):
                vars(module)[_HANDLE].remove()
        self._encoder, self._stock_forward = encoder, encoder.forward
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
        return self._runner.run(self._encoder, self._stock_forward, self._parameters, *args, **kwargs)
