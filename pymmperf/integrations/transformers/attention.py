"""An entry of transformers' attention interface that lets a call's plan wrap the model's own implementation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf._utils.overrides import Override
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.context_parallel.ulysses import ulysses_attention

KEYWORD = "pymmperf_sharding"
"""Carries a plan with an `attend` method through the layers, so that a checkpointed one finds it again."""
_IMPLEMENTATION = "pymmperf_ulysses"

Stock = Callable[..., Tensor]
"""The model's own attention, from query, key, value, mask and options to [batch, tokens, heads, dim]."""


class AttentionSharding:
    """Ulysses attention."""

    def __init__(self, sharding: SequenceSharding) -> None:
        self.sharding, self.was_used = sharding, False

    def attend(self, stock: Stock, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        def on_own_heads(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return stock(query, key, value, mask, **options).transpose(1, 2)

        self.was_used = True
        return ulysses_attention(on_own_heads, query, key, value, self.sharding).transpose(1, 2).contiguous()


class _View:
    """An object with some attributes replaced."""

    def __init__(self, viewed: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _viewed=viewed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_viewed":  # copy and pickle must see the view itself.
            raise AttributeError(name)
        return getattr(self._viewed, name)


def attention_modules(decoder: nn.Module) -> list[Any]:
    return [each for each in decoder.modules() if {"config", "num_key_value_groups"} <= vars(each).keys()]


def route_attention(decoder: nn.Module) -> list[Override]:
    """Only the attention modules see the new name: masks are made, and configs saved, for the stock one."""
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    if not (modules := attention_modules(decoder)):
        raise ValueError(f"the family's decoder, a {type(decoder).__name__}, has no attention of transformers' kind")
    return [
        Override(each, "config", _View(each.config, **{versions.ATTENTION_NAME: _IMPLEMENTATION})) for each in modules
    ]


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Any]:
    config, shared = module.config._viewed, options.pop(KEYWORD, None)
    stock = versions.attention_function(module, config)
    if shared is None:
        return stock(_View(module, config=config), query, key, value, mask, **options)

    def attend(query: Tensor, key: Tensor, /, *args: Any, **options: Any) -> Tensor:
        view = _View(module, config=config, num_key_value_groups=query.shape[1] // key.shape[1])
        return stock(view, query, key, *args, **options)[0]

    return shared.attend(attend, query, key, value, mask, **options), None
