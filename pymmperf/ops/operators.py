"""Registration of the opaque `torch.ops.pymmperf` operators, which hide host work from torch.compile."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("pymmperf", "FRAGMENT")


def define_operator(
    schema: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Like `torch.library.custom_op`, whose first eager call imports the whole compiler and takes seconds."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.pymmperf, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    return operator
