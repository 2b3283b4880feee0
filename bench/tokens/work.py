"""Multiply-adds of a forward and backward pass: counted by torch's profiler, and in closed form for the stock model."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function

from bench.tokens.job import Sample

_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
# name: the position of the left factor among the arguments
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}


class Work(NamedTuple):
    encoder: float
    decoder: float
    head: float


def mark_parts(model: Any) -> Any:
    """Give the encoder's and the decoder's modules the profiler ranges by which `executed_work` tells them apart."""
    visual, layers = model.model.visual, model.model.language_model.layers
    parts = {
        "encoder": [visual.patch_embed, *visual.blocks, visual.merger],
        "decoder": [module for layer in layers for module in (layer.self_attn, layer.mlp)],
    }
    for part, modules in parts.items():
        for module in modules:
            module.forward = record_function(f"work of the {part}")(module.forward)
    return model


def _pairs(queries: int, keys: int, is_causal: bool) -> float:
    """A causal kernel skips what lies above the diagonal. Under a mask, every pair is computed."""
    square = min(queries, keys)
    return square * (square + 1) / 2 + (queries - square) * keys if is_causal else queries * keys


def _multiply_adds(name: str, event: Any) -> float:
    if (first := _PRODUCTS.get(name.removeprefix("aten::"))) is not None:
        left, right = event.shapes()[first : first + 2]
        return math.prod(left) * right[-1]
    if name.startswith(_ATTENTION):
        # The backward pass makes the scores again, and then four products.
        first, flag, products = (1, 7, 5) if name.endswith("backward") else (0, 4, 2)
        (batch, heads, queries, width), (_, _, keys, _) = event.shapes()[first : first + 2]
        return products * batch * heads * width * _pairs(queries, keys, event.concrete_inputs()[flag])
    if name in ("aten::convolution", "aten::convolution_backward"):  # Pixels need no gradient.
        patches, weight = event.shapes()[name.endswith("backward") :][:2]
        return patches[0] * math.prod(weight)
    return 0


def executed_work(run: Callable[[], object]) -> Work:
    """What this process computes in `run`, native ops included. Work outside the marked parts is the head's."""
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        run()
    events = profile.kineto_results.events()
    names, starts = [event.name() for event in events], np.array([event.start_ns() for event in events])
    numbers = np.array([event.sequence_nr() for event in events])
    amounts = np.array(list(map(_multiply_adds, names, events)), dtype=np.float64)
    is_node = np.array([name.startswith("autograd::engine::evaluate_function") for name in names])

    def within(is_range: np.ndarray) -> np.ndarray:
        ends = np.sort([events[index].end_ns() for index in np.flatnonzero(is_range)])
        return np.searchsorted(np.sort(starts[is_range]), starts, "right") > np.searchsorted(ends, starts, "left")

    def of_part(label: str) -> float:
        forward = within(np.array([name == label for name in names]))
        # A node of the backward pass has the sequence number of the op that made it.
        return float(amounts[forward | within(is_node & np.isin(numbers, numbers[forward & (numbers >= 0)]))].sum())

    encoder, decoder = of_part("work of the encoder"), of_part("work of the decoder")
    return Work(encoder, decoder, float(amounts.sum()) - encoder - decoder)


@contextmanager
def products_skipped() -> Iterator[None]:
    """The large products return zeros. The profiler sees the same calls with the same shapes, in far less time."""

    def attention(query: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(query), query.new_zeros(query.shape[:-1])

    kernels = {
        "mm": lambda left, right: left.new_zeros(len(left), right.shape[1]),
        "addmm": lambda _, left, right, **__: left.new_zeros(len(left), right.shape[1]),
        _ATTENTION: attention,
        f"{_ATTENTION}_backward": lambda _, *inputs, **__: tuple(map(torch.zeros_like, inputs[:3])),
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns of the replaced kernels.
            for name, kernel in kernels.items():
                library.impl(name, kernel, "CPU")
        yield


class StockWork:
    """What `executed_work` finds for the stock model, from the samples' sizes. It is cheap enough for an epoch."""

    def __init__(self, model: Any) -> None:
        def weights(module: nn.Module) -> int:
            return sum(parameter.numel() for parameter in module.parameters() if parameter.dim() > 1)

        visual, self._text, self._vision = model.model.visual, model.config.text_config, model.config.vision_config
        self.per_token = Work(
            encoder=4 * (2 * weights(visual.patch_embed) + 3 * weights(visual.blocks)) + 3 * weights(visual.merger),
            decoder=3 * weights(model.model.language_model.layers),
            head=3 * weights(model.lm_head),
        )

    def useful(self, samples: Sequence[Sample]) -> Work:
        return self.packed(samples)._replace(head=self.per_token.head * sum(sample.answer for sample in samples))

    def packed(self, samples: Sequence[Sample]) -> Work:
        """One row without padding, whose attention runs by document, as FlashAttention's does."""
        lengths = [sample.length for sample in samples]
        return self._work(samples, sum(lengths), sum(_pairs(length, length, True) for length in lengths))

    def padded(self, samples: Sequence[Sample]) -> Work:
        lengths = [sample.length for sample in samples]
        pairs = _pairs(max(lengths), max(lengths), is_causal=min(lengths) == max(lengths))
        return self._work(samples, len(lengths) * max(lengths), len(lengths) * pairs)

    def _work(self, samples: Sequence[Sample], tokens: int, pairs: float) -> Work:
        encoder = sum(self._of_image(*image) for sample in samples for image in sample.images)
        attention = 7 * pairs * self._text.hidden_size * self._text.num_hidden_layers
        return Work(encoder, tokens * self.per_token.decoder + attention, tokens * self.per_token.head)

    def _of_image(self, height: int, width: int) -> float:
        vision = self._vision
        window, full_blocks = vision.window_size // vision.patch_size // 2, len(vision.fullatt_block_indexes)
        in_windows = math.prod(side // window * window**2 + (side % window) ** 2 for side in (height, width))
        pairs = 16 * (full_blocks * (height * width) ** 2 + (vision.depth - full_blocks) * in_windows)
        return height * width * self.per_token.encoder + 7 * pairs * vision.hidden_size
