"""Run tables from users' arguments, in eager and in traced code.

A table is an int64 [runs, 3] CPU tensor of (source row, target row, length), in target order. Each builder also
returns a size of the result, which depends on the values in `lengths`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pymmperf.backend.flag import native_module
from pymmperf.ops.checks import as_int_array
from pymmperf.ops.segments import fallback, short_tables


def _as_host_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.cpu()
    if torch.compiler.is_compiling():
        return torch.tensor(values, device="cpu")  # Unlike as_tensor, this keeps symbolic integers symbolic.
    return torch.tensor(as_int_array(name, values), device="cpu")


def _table_builder(name: str, array_names: tuple[str, ...], scalars: str) -> Callable[..., tuple[Tensor, int]]:
    """A function (traced, backend, *arrays, *scalars) over the planner `name` of either back end."""
    array_count = len(array_names)

    def build(backend: str, *arguments: Any) -> tuple[Tensor, int]:
        native = native_module(backend)
        if (result := getattr(native or short_tables, name)(*arguments)) is not None:
            return result
        arrays, rest = map(as_int_array, array_names, arguments), arguments[array_count:]
        if native is not None:
            return getattr(native, name)(*[array.tolist() for array in arrays], *rest)
        table, size = getattr(fallback, name)(*arrays, *rest)
        return torch.from_numpy(table), size

    # The size travels as the shape of an empty tensor, which is how a graph carries a data-dependent size.
    def implementation(*arguments: Any) -> tuple[Tensor, Tensor]:
        table, size = build(arguments[-1], *arguments[:-1])
        return table, table.new_empty(size, 0)

    def fake(first_array: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        table = torch.empty(first_array.numel(), 3, dtype=torch.int64, device="cpu")
        return table, table.new_empty(torch.library.get_ctx().new_dynamic_size(), 0)

    tensors = ", ".join(f"Tensor {array}" for array in array_names)
    schema = f"({tensors}, {scalars}, str backend) -> (Tensor, Tensor)"
    operator = torch.library.custom_op(f"pymmperf::{name}", implementation, mutates_args=(), schema=schema)
    operator.register_fake(fake)

    def builder(traced: bool, backend: str, *arguments: Any) -> tuple[Tensor, int]:
        if not traced:
            return build(backend, *arguments)
        arrays = list(map(_as_host_tensor, array_names, arguments[:array_count]))
        table, sized = operator(*arrays, *arguments[array_count:], backend)
        return table, sized.shape[0]

    return builder


take = _table_builder("take_table", ("starts", "lengths"), "SymInt rows")
pad = _table_builder("pad_table", ("lengths",), "SymInt rows, SymInt? length, bool left")
unpad = _table_builder("unpad_table", ("lengths",), "SymInt items, SymInt length, bool left")
