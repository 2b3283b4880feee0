"""TRL 1.20's own head, which follows a call of the base model. The patch gives it `linear_log_probs` as its kernel."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils.eager import profiled
from pymmperf._utils.overrides import Override
from pymmperf._utils.versions import is_zero3_parameter
from pymmperf.loss.log_probs import linear_log_probs

MODULE, FORWARD, KEYWORD = "trl.trainer.utils", "_fused_forward", "fused_lm_head"
_KERNEL, _DROPS_ROWS = "_ChunkedLogProbFunction", "_use_triton"
_PARAMETERS = ["hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping"]
_PARAMETERS += ["logit_scale", "outputs", "support_ids", "score_ids"]


def without_head(forward: Any) -> Any:
    """Return the `forward` that TRL's calls when it is not asked for its head, or `forward` if it is not TRL's."""
    function: Any = getattr(forward, "__func__", None)
    if getattr(getattr(function, "__code__", None), "co_name", None) != FORWARD:
        return forward
    return inspect.getclosurevars(function).nonlocals.get("original_forward", forward)


@cache
def has_known_kernel() -> bool:
    found = vars(sys.modules[MODULE])
    if _KERNEL not in found or _DROPS_ROWS not in found:
        return False
    return list(inspect.signature(found[_KERNEL].forward).parameters)[1:] == _PARAMETERS


class NextKernel:
    """Takes the place of TRL's kernel for one call, and tells `report` why it has left that to TRL, or None."""

    _overrides: ExitStack

    def __init__(self, workspace_bytes: int | None, report: Callable[[str | None], None]) -> None:
        module = sys.modules[MODULE]
        if isinstance(earlier := getattr(module, _KERNEL), NextKernel):  # The call before has raised.
            earlier._overrides.close()
        self._stock, self._budget, self._report = getattr(module, _KERNEL), workspace_bytes, report
        self._overrides = ExitStack()
        self._overrides.enter_context(Override(module, _KERNEL, self))
        # TRL then hands over the labelled tokens only, as it does on a GPU.
        self._overrides.enter_context(Override(module, _DROPS_ROWS, lambda _device: True))

    def apply(self, *args: Any) -> tuple[Tensor | None, ...]:
        self._overrides.close()
        hidden, weight, bias, labels, temperature, _, softcap, scale, wanted, support_ids, score_ids = args
        reason = None
        if support_ids is not None or score_ids is not None or "log_sum_sq_probs" in wanted or scale != 1:
            reason = "it scales the logits, or needs more than the labels' scores"
        elif is_zero3_parameter(weight):
            reason = "that gathers ZeRO-3's weight again in the backward pass"
        self._report(reason)
        if reason is not None:
            return self._stock.apply(*args)
        if not torch.is_autocast_enabled(hidden.device.type):
            weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        options = {"bias": bias, "temperature": temperature, "softcap": softcap, "workspace_bytes": self._budget}
        with profiled("loss"):
            log_probs, entropy, metrics = linear_log_probs(
                hidden, weight, labels, return_entropy=True, return_metrics=True, **options
            )
        more = {"entropy": entropy, "log_sum_sq_probs": None, "mean_logits": metrics.mean_logits}
        more["is_top1"] = metrics.top_tokens == labels
        return log_probs, *(x if name in wanted else None for name, x in more.items()), None
