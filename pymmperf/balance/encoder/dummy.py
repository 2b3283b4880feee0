"""Joining a balanced call from code that cannot do without an item, such as a model's own feature extraction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.inputs import read_own_sizes
from pymmperf.balance.encoder.outputs import find_leaves, with_tensors
from pymmperf.balance.encoder.runner import Announcement, EncoderRunner


def run_dummy(
    runner: EncoderRunner,
    encoder: nn.Module,
    forward: Callable[..., Any],
    arguments: Arguments,
    announcement: Announcement | None,
) -> Any:
    """Like `runner.run`, except that the given items take no part in the plan. Their features are zeros."""
    spec = runner.spec
    sizes = read_own_sizes(spec, arguments)
    for key, rows in spec.inputs.items():
        if (x := arguments.get(key)) is not None:
            arguments.set(key, x.narrow(rows.dim, 0, 0))
    if spec.sizes_key is not None:
        arguments.set(spec.sizes_key, arguments.get(spec.sizes_key)[:0])

    output = runner.run(encoder, forward, arguments, announcement)
    leaves, fields, features = find_leaves(spec, output), list(spec.output_fields.values()), []
    for leaf in leaves:
        rows, shape = fields[leaf.field], list(leaf.tensor.shape)
        shape[rows.dim] = int(rows.counts("the output", sizes).sum())
        features.append(torch.cat([leaf.tensor, leaf.tensor.new_zeros(shape)], rows.dim))
    return with_tensors(output, leaves, features)
