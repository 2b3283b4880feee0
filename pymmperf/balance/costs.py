"""What an item costs to encode."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pymmperf.balance.rows import without_listed_tensors
from pymmperf.ops.checks import IntArray, as_float, as_int, as_int_array, first_true

PATCHES_AT_EQUAL_COST = 7680
"""The length at which full attention costs as much as the linear layers, in Qwen2.5-VL's encoder."""

FloatArray: TypeAlias = npt.NDArray[np.float64]
Cost: TypeAlias = Callable[[Tensor], Any]
"""From the items' sizes, an int64 CPU tensor [items] or [items, k], to a non-negative number for each."""


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """A sequence of n rows costs `constant + linear * n + quadratic * n² + windowed * n * min(n, window)`.

    Call it with lengths [items], or with sizes [items, k] whose product is the length. With `per_slice`, a grid
    (t, h, w) is t sequences of h·w rows, as in encoders whose attention stays inside a temporal slice.

    Example:
        >>> pymmperf.CostModel(linear=2, quadratic=1)([1, 10]).tolist()
        [3.0, 120.0]
    """

    linear: float = 1.0
    quadratic: float = 0.0
    windowed: float = 0.0
    window: int = 0
    constant: float = 0.0
    per_slice: bool = True

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if as_float(name, getattr(self, name)) < 0:
                raise ValueError(f"{name} must not be negative, got {getattr(self, name)}")
        if self.windowed and not self.window:
            raise ValueError(f"windowed={self.windowed} needs a window")

    def __call__(self, sizes: Any) -> Tensor:
        """[items], in float64."""
        sizes = without_listed_tensors(sizes)
        table = as_int_array("sizes", sizes, dims=2 if np.ndim(sizes) == 2 else 1).astype(np.float64)
        table = table[:, None] if table.ndim == 1 else table
        slices, table = (table[:, 0], table[:, 1:]) if self.per_slice and table.shape[1] == 3 else (1.0, table)
        rows = table.prod(axis=1)
        per_row = self.linear + self.quadratic * rows + self.windowed * np.minimum(rows, self.window)
        return torch.from_numpy(slices * (self.constant + rows * per_row))

    @classmethod
    def of_transformer(
        cls,
        *,
        width: int,
        depth: int,
        mlp_width: int | None = None,
        gated: bool = False,
        window: int | None = None,
        full_attention_blocks: int = 0,
        extra_per_row: float = 0.0,
    ) -> "CostModel":
        """The multiply-adds of a forward pass through `depth` blocks.

        `mlp_width` defaults to 4·`width`; a `gated` MLP has three matrices. With a `window`, in rows, all blocks but
        `full_attention_blocks` attend inside it. `extra_per_row` is for an embedding or a projector.
        """
        width, depth = as_int("width", width, minimum=1), as_int("depth", depth, minimum=1)
        mlp_width = 4 * width if mlp_width is None else as_int("mlp_width", mlp_width, minimum=0)
        full = depth if window is None else as_int("full_attention_blocks", full_attention_blocks, minimum=0)
        if full > depth:
            raise ValueError(f"full_attention_blocks={full} exceeds depth={depth}")
        return cls(
            linear=depth * width * (4 * width + (3 if gated else 2) * mlp_width) + extra_per_row,
            quadratic=full * 2 * width,
            windowed=(depth - full) * 2 * width,
            window=0 if window is None else as_int("window", window, minimum=1),
        )

    @classmethod
    def from_config(cls, config: Any, *, extra_per_row: float = 0.0) -> "CostModel":
        """`of_transformer` for one tower's transformers config, such as `model.config.vision_config`, or a dict."""

        def find(*names: str) -> Any:
            found = (config.get(name) if isinstance(config, dict) else getattr(config, name, None) for name in names)
            return next((value for value in found if value is not None), None)

        # Qwen2-VL's hidden_size is the decoder's, so embed_dim comes first.
        width, depth = find("embed_dim", "d_model", "hidden_size"), find("depth", "encoder_layers", "num_hidden_layers")
        if width is None or depth is None:
            raise ValueError(
                f"the {type(config).__name__} names no width and depth; pass one tower's config, such as "
                "config.vision_config, or use CostModel.of_transformer"
            )
        window, full = None, 0
        if find("fullatt_block_indexes") is not None:
            window = (find("window_size") // find("patch_size")) ** 2
            full = len(set(find("fullatt_block_indexes")) & set(range(depth)))
        elif find("n_window") is not None:
            window = find("n_window")
        elif find("sliding_window") is not None:
            window, full = find("sliding_window"), list(find("layer_types") or ()).count("full_attention")
        return cls.of_transformer(
            width=width,
            depth=depth,
            mlp_width=find("intermediate_size", "encoder_ffn_dim") or int(width * (find("mlp_ratio") or 4)),
            gated=find("hidden_act") in ("silu", "swish", "swiglu") or find("hidden_activation") is not None,
            window=window,
            full_attention_blocks=full,
            extra_per_row=extra_per_row,
        )


def costs_of(cost: Cost, sizes: IntArray) -> FloatArray:
    """Call a cost function, which may be the user's, and check its answer."""
    if len(sizes) == 0:
        return np.zeros(0)
    found = cost(torch.tensor(sizes, device="cpu"))
    costs = np.array(found.double().numpy(force=True) if isinstance(found, Tensor) else found, dtype=np.float64)
    if costs.shape != (len(sizes),):
        raise ValueError(f"cost must give one number for each of {len(sizes)} items, got shape {list(costs.shape)}")
    if (index := first_true(~(np.isfinite(costs) & (costs >= 0)))) is not None:
        raise ValueError(f"cost gave {costs[index]} for the size {sizes[index].tolist()}; it must be finite and >= 0")
    return costs


def as_integer_costs(costs: FloatArray) -> IntArray:
    """For the planner: scaled by a power of two, which is exact on every machine, so that the sum fits int64."""
    _, exponent = np.frexp(costs.max(initial=0.0))
    return np.rint(np.ldexp(costs, 60 - int(exponent) - len(costs).bit_length())).astype(np.int64)
