"""The stock methods that place an encoder's features among the tokens, run on the call's host copy of the batch.

On a device they wait for it several times an image. Their own code still runs, so each release keeps its own results.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils.eager import profiled, run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf._utils.tree import map_tensors
from pymmperf._utils.upload import upload
from pymmperf.integrations.transformers.vision.indices import Places

_GRIDS = ("image_grid_thw", "video_grid_thw")
HOST_FIELDS = ("mm_token_type_ids", *_GRIDS)
"""What M-RoPE reads beside the ids and the mask."""
_NARROW = 2  # The width of the dummy embeddings. It is not 1, so that a mask shows whether it was expanded.


class HostBatch:
    def __init__(self, inputs: Mapping[str, Any], host: Mapping[str, Tensor]) -> None:
        self._inputs, self._host = inputs, host

    def enter(self, stack: ExitStack, owner: Any) -> None:
        """Override the methods that `owner` has from transformers. A user's own may need the device."""
        for name, replacement in (
            ("get_rope_index", self._rope_index),
            ("get_placeholder_mask", self._placeholder_mask),
            ("get_image_features", self._features),
            ("get_video_features", self._features),
        ):
            stock: Any = getattr(owner, name, None)
            if name not in vars(owner) and getattr(stock, "__module__", "").startswith("transformers."):
                stack.enter_context(Override(owner, name, OnHost(stock, replacement)))

    def _copy_of(self, x: Tensor, names: Iterable[str]) -> Tensor | None:
        return next((self._host[name].to(x.dtype) for name in names if self._inputs.get(name) is x), None)

    def _features(self, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The stock code reads the grids after the encoder, which would wait for all of its work."""

        def swapped(x: Any) -> Any:
            copy = self._copy_of(x, self._host.keys() & _GRIDS) if isinstance(x, Tensor) else None
            return x if copy is None else copy

        return stock(*map(swapped, args), **{name: swapped(x) for name, x in kwargs.items()})

    @run_eagerly
    def _rope_index(self, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def on_host(_: Any, x: Tensor) -> Tensor:
            return x.cpu() if (copy := self._copy_of(x, self._host)) is None else copy

        if (ids := self._inputs.get("input_ids")) is None:
            return stock(*args, **kwargs)
        with profiled("encoder.positions"):
            args, kwargs = map_tensors([args, kwargs], on_host, plain=True)
            return map_tensors(stock(*args, **kwargs), lambda _, x: upload(x, ids.device))

    def _placeholder_mask(self, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # The compiler cannot follow a mask into NumPy.
        return self._masks(stock, args, kwargs, is_plain=torch.compiler.is_compiling())

    @run_eagerly
    def _masks(self, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any], is_plain: bool) -> Any:
        """The stock checks compare only the sizes of the embeddings and the features, so narrow dummies do."""
        ids, given = self._inputs.get("input_ids"), [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        others = [x for x in given if x is not ids]
        if len(others) in (0, len(given)) or len({x.shape[-1:] for x in others}) > 1:
            return stock(*args, **kwargs)

        def on_host(_: Any, x: Tensor) -> Tensor:
            return self._host["input_ids"] if x is ids else torch.empty(*x.shape[:-1], _NARROW, device="cpu")

        def on_device(_: Any, mask: Tensor) -> Tensor:
            uploaded = upload(mask[..., :1], others[0].device)
            uploaded = uploaded if mask.shape[-1] == 1 else uploaded.expand(-1, -1, others[0].shape[-1])
            return uploaded if is_plain else Places.of(uploaded, mask[..., 0].numpy())

        args, kwargs = map_tensors([args, kwargs], on_host, plain=True)
        return map_tensors(stock(*args, **kwargs), on_device)


class OnHost:
    """A method's replacement, which keeps the `stock` one in reach."""

    def __init__(self, stock: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self.stock, self._replacement = stock, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self.stock, args, kwargs)
