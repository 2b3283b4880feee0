"""`mindspeed_mm.utils.hetero_parallel`: encoders in parallel layouts of their own."""

import sys
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf._utils.eager import run_eagerly
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._crossing import crossing_of, prepare
from pymmperf.compat.mindspeed._states import (
    _HeteroParallelModules,
    _ParallelStatesDict,
    change_parallel_state,
    hetero_align_config,
    initial_megatron_hetero_parallel_wrapper,
    initial_modules_mpu,
    parallel_config_extract,
)
from pymmperf.distributed.ragged import join_ragged, ragged_all_gather, ragged_split
from pymmperf.layouts.config import DECODER
from pymmperf.ops.checks import as_int_array, check_tensor, wrap_dim

__all__ = [
    "_HeteroParallelModules",
    "_ParallelStatesDict",
    "all_gather_dp_group",
    "apply_hetero_parallel_hooks",
    "audio_encoder_forward_hook",
    "audio_encoder_forward_pre_hook",
    "change_parallel_state",
    "hetero_align_config",
    "image_encoder_forward_hook",
    "image_encoder_forward_pre_hook",
    "initial_megatron_hetero_parallel_wrapper",
    "initial_modules_mpu",
    "parallel_config_extract",
    "split_tensor_dp_group",
]

_ENCODERS = ("image_encoder", "audio_encoder")


def apply_hetero_parallel_hooks(model: Any) -> None:
    """Hook `model.image_encoder` and `model.audio_encoder`, where they exist. Every rank calls this."""
    for name in _ENCODERS:
        if name in _ParallelStatesDict and DECODER in _ParallelStatesDict:
            prepare(name)  # Now, since ranks without the encoder have a part in making its group.
        encoder = getattr(model, name, None)
        if isinstance(encoder, nn.Module) and not any(map(_is_ours, versions.forward_pre_hooks(encoder))):
            encoder.register_forward_pre_hook(partial(_encoder_forward_pre_hook, name), with_kwargs=True)
            encoder.register_forward_hook(partial(_encoder_forward_hook, name), always_call=True)


def _is_ours(hook: Any) -> bool:
    return getattr(hook, "func", hook) in (
        _encoder_forward_pre_hook,
        image_encoder_forward_pre_hook,
        audio_encoder_forward_pre_hook,
    )


@run_eagerly
def _encoder_forward_pre_hook(
    name: str, module: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    arguments = crossing_of(name).enter(module, tuple(args), kwargs)
    return tuple(arguments.args), arguments.kwargs


@run_eagerly
def _encoder_forward_hook(name: str, module: Any, _args: Any, output: Any) -> Any:
    return crossing_of(name).leave(module, output)


def image_encoder_forward_pre_hook(module: Any, input: Any) -> tuple[Any, ...]:
    """From this replica's `(pixel_values, image_grid_thw[, text_img_num])` to the images that this rank encodes."""
    return _encoder_forward_pre_hook("image_encoder", module, input, {})[0]


def image_encoder_forward_hook(module: Any, input: Any, output: Any) -> Any:
    """The features of this replica's own images, in order. Averaged gradients equal one process's."""
    return _encoder_forward_hook("image_encoder", module, input, output)


def audio_encoder_forward_pre_hook(module: Any, input: Any) -> tuple[Any, ...]:
    """The same for `(input_features, feature_attention_mask)`, with the clips first and time last."""
    return _encoder_forward_pre_hook("audio_encoder", module, input, {})[0]


def audio_encoder_forward_hook(module: Any, input: Any, output: Any) -> Any:
    return _encoder_forward_hook("audio_encoder", module, input, output)


def all_gather_dp_group(
    tensor: Tensor | None,
    pad_token_id: float | None = None,
    cat_dim: int = 0,
    pad_dim: int = 1,
    remove_padding: bool = False,
    parallel_state: dict[str, Any] | None = None,
    *,
    sum_gradient: bool = False,
) -> tuple[Tensor | None, list[int] | None]:
    """Join the data-parallel ranks' tensors on `cat_dim`: (result, each rank's length if `remove_padding`).

    The gradient is this rank's slice, which is right if all ranks use the result alike. Otherwise set `sum_gradient`.
    """
    pads = pad_token_id is not None or remove_padding
    dims = max(1, getattr(tensor, "ndim", 0))
    is_joined_dim = -dims <= pad_dim < dims and pad_dim % dims == cat_dim % dims
    padded = pad_dim if pads and not (remove_padding and is_joined_dim) else None
    options = cat_dim, padded, pad_token_id or 0, "right", "sum" if sum_gradient else "slice"
    if (
        joined := join_ragged(tensor, _host.group("dp", parallel_state), *options, remove_padding=bool(remove_padding))
    ) is None:
        return None, None
    if remove_padding and joined.widths is not None and len(set(joined.widths)) > 1:
        raise ValueError(
            f"remove_padding needs pad_dim = cat_dim, since the ranks have {joined.widths} along pad_dim {pad_dim}"
        )
    return joined.tensor, (joined.widths or joined.lengths) if remove_padding else None


def split_tensor_dp_group(
    tensor: Tensor | None,
    split_dim: int = 0,
    pad_dim: int = 1,
    chunk_seq_lens: Any = None,
    all_lens: Any = None,
    parallel_state: dict[str, Any] | None = None,
) -> Tensor | None:
    """This rank's piece, of `chunk_seq_lens` or as `torch.chunk` splits; then `all_lens` trims `pad_dim`."""
    if tensor is None:
        return None
    check_tensor("tensor", tensor)
    group = _host.group("dp", parallel_state)
    if chunk_seq_lens is not None and len(chunk_seq_lens):
        return ragged_split(tensor, chunk_seq_lens, group=group, dim=split_dim)
    rows, ranks = tensor.shape[wrap_dim(split_dim, tensor.dim())], group.size()
    lengths = np.diff(np.minimum(np.arange(ranks + 1) * -(-rows // ranks), rows))
    trim: dict[str, Any] = {}
    if all_lens is not None:
        lens = as_int_array("all_lens", all_lens)
        if len(lens) == rows and pad_dim % tensor.dim() != split_dim % tensor.dim():
            trim = {"pad_dim": pad_dim, "row_widths": lens}
        elif len(lens) % ranks == 0:
            trim = {"pad_dim": pad_dim, "widths": lens.reshape(ranks, -1).max(axis=1, initial=0)}
        else:
            raise ValueError(f"all_lens has {len(lens)} entries, which fits neither {rows} rows nor {ranks} ranks")
    return ragged_split(tensor, lengths, group=group, dim=split_dim, **trim)


class _AllGatherDp:
    @staticmethod
    def apply(_input: Tensor, cat_dim: int = 0) -> Tensor:
        return ragged_all_gather(_input, group=_host.group("dp"), dim=cat_dim, gradient="slice").tensor


def _wrap_the_hosts_initialisation() -> None:
    """As importing the host's own module does, unless that has been imported too."""
    training: Any = sys.modules.get("mindspeed_mm.training")
    is_wanted = _host.argument("hetero_parallel", "--hetero-parallel" in sys.argv)
    if (
        is_wanted
        and hasattr(training, "initialize_megatron")
        and "mindspeed_mm.utils.hetero_parallel" not in sys.modules
    ):
        training.initialize_megatron = initial_megatron_hetero_parallel_wrapper(training.initialize_megatron)


_wrap_the_hosts_initialisation()
