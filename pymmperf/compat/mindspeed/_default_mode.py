"""Fusing the loss of the host's `TransformersModel` in its `default` compute mode, whose logits feed only the loss."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from torch import Tensor

from pymmperf._utils import versions
from pymmperf._utils.overrides import Override
from pymmperf.integrations.transformers.lm_head import FusedHead, warn_unfused, why_not_plain_head
from pymmperf.integrations.transformers.probe import returns_heads_logits

_KEEPS_LOGITS = "pymmperf_keeps_logits"


def _softcap(model: Any) -> float | None:
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def why_not_fused(owner: Any, model: Any, inputs: Mapping[str, Any]) -> str | None:
    """Why a stock model's loss cannot be computed in its head. The one trial call's result is kept on `owner`."""
    if (reason := why_not_plain_head(model.get_output_embeddings())) is not None:
        return reason
    if _KEEPS_LOGITS not in vars(owner):
        vars(owner)[_KEEPS_LOGITS] = returns_heads_logits(model, inputs, _softcap(model))
    return None if vars(owner)[_KEEPS_LOGITS] else "the model changes its head's logits"


def run_fused(model: Any, inputs: Mapping[str, Any], loss_ctx: Callable[..., Tensor]) -> tuple[Any, Tensor | None]:
    """Return a stock model's outputs, and its loss, which is computed inside its head's call."""

    def loss_as_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return loss_ctx(hidden, weight, bias, softcap=_softcap(model)).reshape(1, 1, 1).clone()

    with ExitStack() as call:
        head = FusedHead(call, model, loss_as_logits)
        return model(**inputs), head.loss


def _takes_loss_ctx(module: Any) -> bool:
    return module is not None and "loss_ctx" in inspect.signature(module.forward).parameters


def _with_loss(owner: Any, model: Any, *, loss_ctx: Any, **inputs: Any) -> Any:
    """Call the model, and return outputs whose `loss` is that of `loss_ctx`, fused if that is possible."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft wraps the model.
    head = base.get_output_embeddings()
    hooks = [hook for module in (model, base, head) if module is not None for hook in versions.output_hooks(module)]
    if not all(map(versions.is_fsdp_hook, hooks)):
        reason: str | None = "the model or its head has hooks that may expect logits"
    elif _takes_loss_ctx(base) and _takes_loss_ctx(head):
        outputs = model(**inputs, loss_ctx=loss_ctx)
        outputs.loss = outputs.loss.clone()  # The host adds the routers' loss in place.
        return outputs
    else:
        reason = why_not_fused(owner, model, inputs)
    if reason is None:
        outputs, loss = run_fused(model, inputs, loss_ctx)
    else:
        warn_unfused(reason)
        loss = loss_ctx((outputs := model(**inputs)).logits, None)
    outputs.loss = loss
    return outputs


class TransformersModel:
    @staticmethod
    def forward(original: Callable[..., Any]) -> Callable[..., Any]:
        """Return the host's `forward`, which in the `default` mode takes its own path for the `chunk` mode."""

        @wraps(original)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(self, "loss_compute_mode", None) != "default":
                return original(self, *args, **kwargs)
            # An instance attribute hides the submodule from the host's code, and leaves it registered.
            vars(self)["model"] = partial(_with_loss, self, self.model)
            try:
                with Override(self, "loss_compute_mode", "chunk"):
                    return original(self, *args, **kwargs)
            finally:
                del vars(self)["model"]

        return forward
