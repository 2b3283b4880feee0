"""Hooks that share an encoder's images among ranks and return the features to their owners."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pymmperf.comm import Route, SizeExchange
from pymmperf.ops.checks import IntArray, as_int_array, check_tensor
from pymmperf.ops.rank_table import plan_balance


@dataclass(frozen=True)
class GridEncoder:
    """An encoder called with packed patches [Σ t·h·w, patch_width] and a grid [items, 3] of (t, h, w)."""

    patches_argument: str
    grid_argument: str
    output_field: str
    """Holds a row for every `merge`² patches."""
    patch_width: int
    merge: int
    linear_cost: int
    quadratic_cost: int
    """An item of t slices of p patches costs t * (linear_cost * p + quadratic_cost * p²)."""
    derived_keywords: tuple[str, ...] = ()
    """Optional inputs that describe the caller's own items. They are dropped, and the encoder derives them anew."""

    def costs(self, grids: IntArray) -> list[int]:
        return [t * h * w * (self.linear_cost + self.quadratic_cost * h * w) for t, h, w in grids.tolist()]


@contextmanager
def balanced(encoder: nn.Module, description: GridEncoder, exchange: SizeExchange) -> Iterator[None]:
    """Balance the calls of `encoder` inside the block. Every rank makes equally many, with empty inputs if need be.

    Each call returns only the described output field; the others would belong to other ranks' items. Its graph
    holds its plan, so any number of calls may be waiting for their backward pass.
    """
    hooks = _Hooks(description, exchange)
    # Plans are host work on changing integers, which torch.compile must not trace.
    with (
        encoder.register_forward_pre_hook(torch.compiler.disable(hooks.send_inputs), with_kwargs=True),
        encoder.register_forward_hook(torch.compiler.disable(hooks.return_features)),
    ):
        yield


class _Hooks:
    def __init__(self, description: GridEncoder, exchange: SizeExchange) -> None:
        self._description, self._exchange = description, exchange

    def send_inputs(
        self, encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        description, group = self._description, self._exchange.group
        others = {name: value for name, value in kwargs.items() if name not in description.derived_keywords}
        patches = args[0] if args else others.pop(description.patches_argument, None)
        grid = args[1] if len(args) > 1 else others.pop(description.grid_argument, None)

        reports = self._exchange.gather(lambda: self._report(patches, grid))
        if unlike := [rank for rank, report in enumerate(reports) if report[0] != reports[0][0]]:
            raise TypeError(f"the patches of ranks 0 and {unlike[0]} differ in dtype; here it is {patches.dtype}")
        if any(report[1] for report in reports) and not patches.requires_grad:
            patches = patches.detach().requires_grad_()  # Then this rank joins the backward exchange too.
        grids = np.concatenate([report[2:] for report in reports]).reshape(-1, 3)
        owners = np.repeat(np.arange(len(reports)), [len(report[2:]) // 3 for report in reports])
        sizes = grids.prod(axis=1)

        plan = plan_balance(description.costs(grids), owners, group.size(), sizes=sizes)
        self._route = Route(owners, plan.destinations, group)
        self._feature_rows = sizes // description.merge**2
        patches = self._route.send(patches.reshape(-1, description.patch_width), sizes)
        grids = grids[self._route.received]
        if len(grids) == 0:
            # Encoders refuse empty input, and DDP and FSDP2 need every rank to use every parameter.
            grids = np.array([[1, description.merge, description.merge]])
            patches = torch.cat([patches, patches.new_zeros(description.merge**2, description.patch_width)])
        grid = torch.from_numpy(grids).to(grid.device)
        if len(args) > 1:
            return (patches, grid, *args[2:]), others
        return (patches,), {**others, description.grid_argument: grid}

    def return_features(self, encoder: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        features = getattr(output, self._description.output_field)
        if len(self._route.received) == 0:
            features = features[:0].clone()
        features = self._route.send_back(features, self._feature_rows)
        return type(output)(**{self._description.output_field: features})

    def _report(self, patches: Tensor, grid: Tensor) -> list[int]:
        """Check this rank's inputs, and describe them as [dtype, needs a gradient, t, h, w, t, h, w, ...]."""
        description, name = self._description, self._description.grid_argument
        check_tensor("the patches", patches)
        check_tensor(name, grid)
        grids = as_int_array(name, grid, dims=2)
        if grids.shape[1] != 3:
            raise ValueError(f"{name} must be [items, 3], got shape {list(grids.shape)}")
        for index, (t, h, w) in enumerate(grids.tolist()):
            if min(t, h, w) < 1 or h % description.merge or w % description.merge:
                raise ValueError(
                    f"{name}[{index}] = {[t, h, w]} must be positive, with h and w multiples of {description.merge}"
                )
        expected = [sum(t * h * w for t, h, w in grids.tolist()), description.patch_width]
        if patches.numel() != expected[0] * expected[1]:
            raise ValueError(f"the patches have shape {list(patches.shape)}, but {name} describes {expected}")
        return [zlib.crc32(str(patches.dtype).encode()), patches.requires_grad, *grids.reshape(-1).tolist()]
