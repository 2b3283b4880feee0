"""Finding items that are equal in content, and encoding each of them once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf._utils.eager import profiled, run_eagerly
from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.inputs import read_own_sizes
from pymmperf.balance.encoder.outputs import find_leaves, with_tensors
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.segments import take_segments

_SAMPLES = 4096


def first_copies(items: Sequence[Sequence[Tensor]], sizes: Sequence[Hashable]) -> IntArray:
    """For each item, return the index of the first that equals it in its size and in all its tensors.

    A fingerprint only picks the pairs to compare. There is no host sync if all sizes differ, and otherwise one for
    the fingerprints and one for each round of comparisons.
    """
    firsts, alike = np.arange(len(items)), dict[Any, list[int]]()
    for index, (tensors, size) in enumerate(zip(items, sizes, strict=True)):
        alike.setdefault((size, *(x.shape for x in tensors)), []).append(index)
    candidates = [(group[0], index) for group in alike.values() if len(group) > 1 for index in group]
    if not candidates:
        return firsts
    prints, buckets = torch.stack([_fingerprint(items[index][0]) for _, index in candidates]), dict[Any, list[int]]()
    for (kind, index), value in zip(candidates, prints.tolist(), strict=True):
        buckets.setdefault((kind, value), []).append(index)
    pending = list(buckets.values())
    while pairs := [(group[0], index) for group in pending for index in group[1:]]:
        verdicts = [_are_equal(items[first], items[index]) for first, index in pairs]
        for (first, index), is_equal in zip(pairs, torch.stack(verdicts).tolist(), strict=True):
            firsts[index] = first if is_equal else index
        pending = [[index for index in group[1:] if firsts[index] == index] for group in pending]
    return firsts


def _fingerprint(x: Tensor) -> Tensor:
    """The sum of some values' bits. Unlike one of floats, it does not depend on the order of the additions."""
    flat = x.detach().flatten()
    return flat[:: len(flat) // _SAMPLES | 1].float().contiguous().view(torch.int32).sum()


def _are_equal(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Tensor:
    device = ours[0].device
    if device.type == "cpu":
        return torch.tensor(all(map(torch.equal, ours, theirs)), device=device)
    return torch.stack([(x == y).all().to(device) for x, y in zip(ours, theirs, strict=True)]).all()


class Copies:
    """The equal items of one call of an encoder. Making this leaves only the first of each kind in `arguments`."""

    @run_eagerly
    def __init__(self, spec: EncoderSpec, arguments: Arguments) -> None:
        self._spec, self._sizes = spec, read_own_sizes(spec, arguments)
        inputs = {key: x for key in spec.inputs if (x := arguments.get(key)) is not None}
        rows = {key: spec.inputs[key].counts(arguments.label(key), self._sizes) for key in inputs}
        firsts = np.arange(len(self._sizes))
        if len(firsts) > 1:
            parts = [x.split(rows[key].tolist(), spec.inputs[key].dim) for key, x in inputs.items()]
            firsts = first_copies(list(zip(*parts, strict=True)), [size.tobytes() for size in self._sizes])
        self._kept, self._sources = np.unique(firsts, return_inverse=True)
        self.dropped = len(firsts) - len(self._kept)
        if not self.dropped:
            return
        given = None if spec.sizes_key is None else arguments.get(spec.sizes_key)
        sizes = torch.from_numpy(self._sizes[self._kept]).to(next(iter(inputs.values())).device, non_blocking=True)
        for key, x in inputs.items():
            starts, lengths = starts_of(rows[key])[self._kept], rows[key][self._kept]
            arguments.set(key, take_segments(x, starts, lengths, dim=spec.inputs[key].dim))
        if spec.sizes_key is not None and isinstance(given, Tensor):
            arguments.set(spec.sizes_key, sizes := torch.from_numpy(self._sizes[self._kept]).to(given))
        elif spec.sizes_key is not None:
            arguments.set(spec.sizes_key, self._sizes[self._kept].tolist())
        for key, make in spec.derived.items():
            if make is None:
                arguments.drop(key)
            else:
                arguments.set(key, make(sizes))

    @run_eagerly
    def expand(self, output: Any) -> Any:
        """Return the output with features for every item. The gradients of the copies add up."""
        if not self.dropped:
            return output
        leaves, fields, features = find_leaves(self._spec, output), list(self._spec.output_fields.values()), []
        for leaf in leaves:
            rows = fields[leaf.field]
            counts = rows.counts("the output", self._sizes[self._kept])
            starts, lengths = starts_of(counts)[self._sources], counts[self._sources]
            features.append(take_segments(leaf.tensor, starts, lengths, dim=rows.dim))
        return with_tensors(output, leaves, features)


def encode_once(spec: EncoderSpec, forward: Callable[..., Any], arguments: Arguments) -> tuple[Any, int]:
    """Return the encoder's output for all the items, and the number of them that it has not had to encode."""
    with profiled("encoder.duplicates"):
        copies = Copies(spec, arguments)
    return copies.expand(forward(*arguments.args, **arguments.kwargs)), copies.dropped
