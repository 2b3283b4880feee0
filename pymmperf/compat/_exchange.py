"""Agreeing on tensors before they take a route."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.balance.rows import Rows
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.distributed.tensor_meta import needing_gradient, without_rows
from pymmperf.ops.checks import IntArray


def agree_on_tensors(
    group: dist.ProcessGroup, describe: Callable[[], tuple[dict[str, Any], npt.ArrayLike]]
) -> tuple[dict[str, Tensor], list[IntArray]]:
    """`describe` gives this rank's tensors by name, joined along dim 0, and some integers. One exchange of sizes.

    Returns the tensors, where a rank without rows gets empty ones like the others', and every rank's integers.
    """
    given: dict[str, Any] = {}

    def form_and_values() -> tuple[Any, Sequence[int]]:
        tensors, integers = describe()
        given.update({name: x for name, x in tensors.items() if x is not None})
        forms = {name: Rows().form(name, x, None) for name, x in given.items()}
        needed = [name for name, x in given.items() if x.requires_grad and torch.is_grad_enabled()]
        return (forms, needed), [any(len(x) for x in given.values()), *np.ravel(integers)]

    gathered = SizeExchange(group).gather_with_form(form_and_values)
    deciding = np.array([bool(values[0]) for values in gathered.values])
    if not deciding.any():
        fullest = max(range(len(gathered.forms)), key=lambda index: len(gathered.forms[index][0]))
        deciding = gathered.form_of == fullest
    names = gathered.agreed(lambda form: list(form[0]), "the list of tensors", deciding)
    tensors = {}
    for name in names:
        form = gathered.agreed(lambda form: form[0][name], name, deciding)  # noqa: B023
        x = given[name] if gathered.values[group.rank()][0] else without_rows(given.get(name), form)
        tensors[name] = needing_gradient(x, any(name in needed for _, needed in gathered.forms))
    return tensors, [values[1:] for values in gathered.values]
