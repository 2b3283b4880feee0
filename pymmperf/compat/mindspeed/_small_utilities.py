"""MindSpeed-MM's helpers that have nothing to do with other ranks."""

import functools
import importlib
import os
import re
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn

_DTYPE_ALIASES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_AXES = {
    "bsh": "b s h",
    "sbh": "s b h",
    "sbnd": "s b n d",
    "bsnd": "b s n d",
    "bnsd": "b n s d",
    "tnd": "(s b) n d",
}


class Registry:
    """Classes by name. Every subclass has a table of its own."""

    _REGISTRY: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._REGISTRY = {}

    @classmethod
    def register(cls, target_class: Any) -> Any:
        if target_class.__name__ in cls._REGISTRY:
            raise ValueError(f"{cls.__name__} already has a class named {target_class.__name__!r}")
        cls._REGISTRY[target_class.__name__] = target_class
        return target_class

    @classmethod
    def get_class(cls, name: str) -> Any:
        if name not in cls._REGISTRY:
            raise ValueError(f"{cls.__name__} has no class named {name!r}; there are {list(cls._REGISTRY)}")
        return cls._REGISTRY[name]


class IsNotValidError(Exception):
    def __init__(self, error_message: str | None = None) -> None:
        self.error_message = error_message or "Expression is not valid"
        super().__init__(self.error_message)


def ensure_valid(expression: Any, error_message: str | None = None) -> None:
    if not expression:
        raise IsNotValidError(error_message)


@functools.cache
def is_npu_available() -> bool:
    try:
        return bool(importlib.import_module("torch_npu").npu.is_available())
    except (ImportError, RuntimeError):
        return False


def get_device(device: str | torch.device = "npu") -> torch.device:
    if isinstance(device, torch.device):
        return device
    if not (found := re.fullmatch(r"(cpu|npu|cuda)(:[0-9]+)?", str(device).strip().lower())):
        raise ValueError(f"device must be cpu, npu or cuda, with an optional :index, got {device!r}")
    if (found[1] == "npu" and not is_npu_available()) or (found[1] == "cuda" and not torch.cuda.is_available()):
        raise RuntimeError(f"the device {device!r} was asked for, but this machine has no {found[1].upper()}")
    return torch.device(found[0])


def get_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if not isinstance(found := vars(torch).get(_DTYPE_ALIASES.get(name, name)), torch.dtype):
        raise ValueError(f"dtype must name a torch dtype, such as float32 or bf16, got {dtype!r}")
    return found


def video_to_image(func: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Lets a method for images [b, c, h, w] take videos [b, c, t, h, w]."""

    @functools.wraps(func)
    def wrapper(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.dim() != 5:
            return func(self, x, *args, **kwargs)
        frames = func(self, rearrange(x, "b c t h w -> (b t) c h w"), *args, **kwargs)
        return rearrange(frames, "(b t) c h w -> b c t h w", t=x.shape[2])

    return wrapper


def cast_tuple(t: Any, length: int = 1) -> Any:
    return t if isinstance(t, (tuple, list)) else (t,) * length


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def gelu_tanh(inp: Tensor) -> Tensor:
    return nn.functional.gelu(inp, approximate="tanh")


def set_modules_requires_grad(modules: Iterable[nn.Module], requires_grad: bool) -> None:
    for module in modules:
        module.requires_grad_(requires_grad)


def unwrap_single(x: Any) -> Any:
    while isinstance(x, list) and len(x) == 1:
        x = x[0]
    return x


def save_ae_checkpoint(
    epoch: int,
    current_step: int,
    optimizer_state: Any,
    state_dict: Any,
    scaler_state: Any,
    sampler_state: Any,
    checkpoint_dir: Any,
    filename: str = "checkpoint.ckpt",
    ema_state_dict: Any = None,
) -> str:
    """Returns the path. A save that fails or is killed leaves the earlier file as it was."""
    state = {
        "epoch": epoch,
        "current_step": current_step,
        "optimizer_state": optimizer_state,
        "state_dict": state_dict,
        "ema_state_dict": ema_state_dict,
        "scaler_state": scaler_state,
        "sampler_state": sampler_state,
    }
    path = Path(checkpoint_dir, filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    return os.path.join(checkpoint_dir, filename)


def change_tensor_layout(
    tensor: Any, src_layout: str, dst_layout: str, batch_size: int | None = None, *, batch_major: bool = False
) -> Any:
    """Between bsh, sbh, sbnd, bsnd, bnsd and tnd, where h = n·d. A list or tuple of tensors gives a list.

    In tnd the samples' tokens are interleaved, t = s·B + b, unless `batch_major` keeps each sample together.
    """
    source, target = src_layout.lower(), dst_layout.lower()
    if source == target:
        return tensor
    if isinstance(tensor, (list, tuple)):
        return [change_tensor_layout(x, source, target, batch_size, batch_major=batch_major) for x in tensor]
    if source not in _AXES or target not in _AXES or ("h" in source and "h" not in target):
        raise ValueError(f"there is no conversion from the layout {src_layout!r} to {dst_layout!r}")
    if source == "tnd" and batch_size is None:
        raise ValueError("a tensor in the layout tnd needs batch_size")
    pattern = f"{_AXES[source]} -> {_AXES[target] if 'h' in source else _AXES[target].replace('h', '(n d)')}"
    sizes = {"b": batch_size} if source == "tnd" else {}
    return rearrange(tensor, pattern.replace("(s b)", "(b s)") if batch_major else pattern, **sizes)
