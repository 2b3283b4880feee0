"""`mindspeed_mm.utils.utils`."""

from pymmperf.compat.mindspeed._context_parallel import (
    gather_forward_split_backward_with_megatron_cp,
    get_context_parallel_group,
    get_context_parallel_group_rank,
    get_context_parallel_rank,
    get_context_parallel_world_size,
    initialize_context_parallel,
    is_context_parallel_initialized,
    reorder_output,
    set_context_parallel_group,
    split_forward_gather_backward_with_megatron_cp,
)
from pymmperf.compat.mindspeed._packed import (
    build_padded_lens_from_cu_seqlens,
    get_index,
    get_packed_seq_len,
    get_packed_seq_params,
    pad_input,
    split_forward_gather_backward_with_megatron_cp_tnd,
    unpad_input,
)
from pymmperf.compat.mindspeed._row_balance import EncoderBalanceComm
from pymmperf.compat.mindspeed._small_utilities import (
    IsNotValidError,
    Registry,
    cast_tuple,
    change_tensor_layout,
    ensure_valid,
    gelu_tanh,
    get_device,
    get_dtype,
    is_npu_available,
    quick_gelu,
    save_ae_checkpoint,
    set_modules_requires_grad,
    unwrap_single,
    video_to_image,
)
from pymmperf.compat.mindspeed._token_loss import compute_token_level_loss
from pymmperf.compat.mindspeed.communications import _gather
from pymmperf.ops.checks import IntArray, Integers
from pymmperf.ops.rank_table import dist_sort as _dist_sort

__all__ = [
    "EncoderBalanceComm",
    "IsNotValidError",
    "Registry",
    "_gather",
    "build_padded_lens_from_cu_seqlens",
    "cast_tuple",
    "change_tensor_layout",
    "compute_token_level_loss",
    "dist_sort",
    "ensure_valid",
    "gather_forward_split_backward_with_megatron_cp",
    "gelu_tanh",
    "get_context_parallel_group",
    "get_context_parallel_group_rank",
    "get_context_parallel_rank",
    "get_context_parallel_world_size",
    "get_device",
    "get_dtype",
    "get_index",
    "get_packed_seq_len",
    "get_packed_seq_params",
    "initialize_context_parallel",
    "is_context_parallel_initialized",
    "is_npu_available",
    "pad_input",
    "quick_gelu",
    "reorder_output",
    "save_ae_checkpoint",
    "set_context_parallel_group",
    "set_modules_requires_grad",
    "split_forward_gather_backward_with_megatron_cp",
    "split_forward_gather_backward_with_megatron_cp_tnd",
    "unpad_input",
    "unwrap_single",
    "video_to_image",
]


def dist_sort(image_num_list: Integers) -> tuple[IntArray, list[int]]:
    """Even out row counts with the fewest moves: (rows to send as [source][destination], rows afterwards)."""
    return _dist_sort(image_num_list)
