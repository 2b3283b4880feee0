"""Routing an encoder's attention modules to the plan of their call. Without a plan they run as they did."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf._utils.eager import run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf.balance.encoder.attention import ImageAttention
from pymmperf.balance.encoder.piece_call import Pieces
from pymmperf.integrations.transformers.attention import _View
from pymmperf.integrations.transformers.tokens import kernel_of
from pymmperf.integrations.transformers.vision.adapter import names_in_forward, takes_keywords

KEYWORD = "pymmperf_images"
"""Carries an `AttentionPlan` through the blocks, so that a checkpointed one finds it again."""
# Since 5.0, "flash" in the name makes the stock code hand over all patches at once, and not split them first.
_IMPLEMENTATION = "pymmperf_flash_images"
_STOCK_LAYOUT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids")


class AttentionPlan:
    def __init__(self, pieces: Pieces, config: Any) -> None:
        if (kernel := kernel_of(config)) is None:
            raise ValueError(
                f"the encoder's attention has become {versions.attention_name(config)}; call patch_model again"
            )
        self.attention = ImageAttention(pieces.share, pieces.keys, kernel)
        self.bounds = torch.tensor([0, pieces.share.patches], dtype=torch.int32, device="cpu")
        """One segment, on the host, so that the stock code neither loops nor waits for the device."""
        self.was_used = False


def is_routable(module: nn.Module) -> bool:
    return takes_keywords(module) and "ALL_ATTENTION_FUNCTIONS" in names_in_forward(module)


def route(attentions: Iterable[tuple[nn.Module, bool]]) -> list[Override]:
    return [
        Override(module, "forward", partial(_forward, module, vars(module).get("forward"), is_full))
        for module, is_full in attentions
    ]


def _forward(module: Any, earlier: Callable[..., Any] | None, is_full: bool, /, *args: Any, **kwargs: Any) -> Any:
    stock = earlier or partial(type(module).forward, module)
    if (plan := kwargs.pop(KEYWORD, None)) is None:
        return stock(*args, **kwargs)
    if "cu_seqlens" in kwargs:
        kwargs["cu_seqlens"] = plan.bounds
    config, call = module.config, _Call(plan, is_full)
    module.config = _routed(config)
    try:
        output = stock(*args, **kwargs, **{KEYWORD: call})
    finally:
        module.config = config
    if not call.has_attended:  # It would have attended across images.
        raise RuntimeError(f"the forward of {type(module).__name__} has been replaced; call patch_model again")
    return output


class _Call:
    def __init__(self, plan: AttentionPlan, is_full: bool) -> None:
        self.plan, self.is_full, self.has_attended = plan, is_full, False


@run_eagerly
def _routed(config: Any) -> Any:
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend)  # Here, since an unpickled model has not been patched.
    return _View(config, **{versions.ATTENTION_NAME: _IMPLEMENTATION})


@run_eagerly
def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    call, config = options.pop(KEYWORD), module.config._viewed
    stock, view = versions.attention_function(module, config), _View(module, config=config)
    options = {name: x for name, x in options.items() if name not in _STOCK_LAYOUT} | {"is_causal": False}

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, /, **bounds: Any) -> Tensor:
        return stock(view, query, key, value, mask, **options, **bounds)[0]

    call.has_attended = call.plan.was_used = True
    return call.plan.attention(attend, query, key, value, call.is_full), None
