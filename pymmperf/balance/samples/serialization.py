"""Pickling objects that hold tensors, for another rank or a later run."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pymmperf.distributed.groups import current_device

_PROTOCOL = 4


def dumps(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), _PROTOCOL).dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    """torch would store all of a view's storage, and load it on the device that it came from."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.is_meta:
            return NotImplemented
        rebuild, arguments = value.to("cpu", copy=True).__reduce_ex__(_PROTOCOL)
        return rebuild_tensor, (rebuild, arguments, value.device.type, vars(value))


def rebuild_tensor(
    rebuild: Callable[..., Tensor], arguments: tuple[Any, ...], device_type: str, attributes: dict[str, Any]
) -> Tensor:
    """Saved states refer to this function, so its module, name and arguments must stay."""
    tensor = rebuild(*arguments).to(current_device(device_type))
    vars(tensor).update(attributes)
    return tensor
