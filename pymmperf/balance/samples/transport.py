"""Sending whole samples as bytes: tensors as they lie in memory, anything else pickled."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.samples.batch import Sample, name_of
from pymmperf.distributed import Route, SizeExchange
from pymmperf.distributed.collectives import as_bytes
from pymmperf.distributed.groups import current_device
from pymmperf.ops.checks import IntArray

_ALIGNMENT = 16  # Enough for a view of any dtype.


def move_samples(
    leaving: list[Sample], owners: IntArray, destinations: IntArray, exchange: SizeExchange
) -> tuple[list[Sample], int]:
    """The samples that arrive, in order, and the bytes that all ranks sent. `owners` is sorted."""
    parts: list[Tensor] = []

    def describe() -> list[int]:
        packed = [_pack(sample) for sample in leaving]
        parts.extend(part for sample in packed for part in sample)
        return [sum(map(len, sample)) for sample in packed]

    lengths = np.concatenate(exchange.gather(describe))
    route = Route(owners, destinations, exchange.group)
    arrived = route.send(torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *parts]), lengths)
    return [_unpack(raw) for raw in arrived.split(lengths[route.received].tolist())], int(lengths.sum())


class _Pickler(pickle.Pickler):
    """For tensors inside objects. torch would send all of a view's storage, and load it on the sender's device."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.is_meta:
            return NotImplemented
        rebuild, arguments = value.to("cpu", copy=True).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return _rebuild_here, (rebuild, arguments, value.device.type, vars(value))


def _rebuild_here(
    rebuild: Callable[..., Tensor], arguments: tuple[Any, ...], device_type: str, attributes: dict[str, Any]
) -> Tensor:
    tensor = rebuild(*arguments).to(current_device(device_type))
    vars(tensor).update(attributes)
    return tensor


def _pack(sample: Sample) -> list[Tensor]:
    tensors = {path: value for path, value in sample.items() if isinstance(value, Tensor)}
    objects = {}
    for path in (path for path in sample if path not in tensors):
        try:
            _Pickler(buffer := io.BytesIO()).dump(sample[path])
            objects[path] = buffer.getvalue()
        except Exception as error:
            raise TypeError(f"{name_of(path)} cannot be sent to another rank: {error}") from error
    header = pickle.dumps(({path: (x.dtype, x.shape) for path, x in tensors.items()}, objects))
    prefixed = bytearray(len(header).to_bytes(_ALIGNMENT, "little") + header)
    parts = [torch.frombuffer(prefixed, dtype=torch.uint8), *(as_bytes(x).cpu() for x in tensors.values())]
    return [piece for part in parts for piece in (part, part.new_zeros(-len(part) % _ALIGNMENT))]


def _unpack(raw: Tensor) -> Sample:
    at = _ALIGNMENT + int.from_bytes(raw[:_ALIGNMENT].numpy().tobytes(), "little")
    tensors, objects = pickle.loads(raw[_ALIGNMENT:at].numpy().tobytes())
    sample = {path: pickle.loads(pickled) for path, pickled in objects.items()}
    for path, (dtype, shape) in tensors.items():
        start = at + -at % _ALIGNMENT
        at = start + shape.numel() * dtype.itemsize
        sample[path] = raw[start:at].view(dtype).view(shape)
    return sample
