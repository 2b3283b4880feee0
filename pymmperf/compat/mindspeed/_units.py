"""What `install` replaces in MindSpeed-MM, and the state that it takes over."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from pymmperf.compat._rebinding import Unit, rebind_everywhere

_SORTING = ("post_global_balancing_greedy_without_pad", "post_mbs_balancing_greedy_without_pad")


def _share_states(host: Any, ours: Any, undo: ExitStack) -> None:
    """Both sides go on with one dict, since the host may keep its own `initial_modules_mpu`."""
    theirs = getattr(host, "_ParallelStatesDict", None)
    if theirs is not None and theirs is not ours._ParallelStatesDict:
        ours._ParallelStatesDict.update(theirs)
        undo.callback(theirs.update, ours._ParallelStatesDict)
        rebind_everywhere(theirs, ours._ParallelStatesDict, undo)


def _share_algorithms(host: Any, ours: Any, undo: ExitStack) -> None:
    """The user's own entries are kept."""
    if (theirs := getattr(host, "SORTING_ALGO_FUNC", None)) is None or theirs is ours.SORTING_ALGO_FUNC:
        return
    table, built_in = ours.SORTING_ALGO_FUNC, set(ours.SORTING_ALGO_FUNC)
    stock = [getattr(host, name, None) for name in _SORTING]
    table.update({name: algorithm for name, algorithm in theirs.items() if algorithm not in stock})
    undo.callback(lambda: theirs.update({name: table[name] for name in table.keys() - built_in}))
    rebind_everywhere(theirs, table, undo)


def _share_context_group(host: Any, ours: Any, undo: ExitStack) -> None:
    def copy(source: Any, target: Any) -> None:
        if source.is_context_parallel_initialized():
            size, group = source.get_context_parallel_world_size(), source.get_context_parallel_group()
            target.set_context_parallel_group(size, group)

    copy(host, ours)
    undo.callback(copy, ours, host)


def _units(host: str, ours: str, *groups: str | tuple[str, ...], **fields: Any) -> Iterator[Unit]:
    for names in groups:
        together = (names,) if isinstance(names, str) else names
        yield Unit(f"mindspeed_mm.{host}", f"pymmperf.compat.mindspeed.{ours}", together, **fields)


_HOOKS = (
    "apply_hetero_parallel_hooks",
    *(f"{kind}_encoder_forward{when}_hook" for kind in ("image", "audio") for when in ("_pre", "")),
)
_CONTEXT_GROUP = (
    *("initialize_context_parallel", "set_context_parallel_group", "is_context_parallel_initialized"),
    *(f"get_context_parallel_{what}" for what in ("group", "world_size", "rank", "group_rank")),
)
_LOSS_METHODS = ("compute_language_model_loss", "compute_language_model_loss_cp", "build_loss_ctx")
_HETERO: dict[str, Any] = {"adopt": _share_states, "option": "--hetero-parallel"}
_BALANCERS: dict[str, Any] = {"option": "--use-data-balance or --use-image-mbs-data-balance"}
_CHUNKED: dict[str, Any] = {"option": 'loss_cfg.compute_mode "chunk", in the model config of pretrain_transformers.py'}
_SPLIT: dict[str, Any] = {"option": "--context-parallel-size above 1"}

UNITS = [
    *_units(
        "utils.hetero_parallel",
        "hetero_parallel",
        _HOOKS,
        hot_paths=("_encoder_forward_pre_hook", "_encoder_forward_hook"),
        **_HETERO,
    ),
    *_units("utils.hetero_parallel", "hetero_parallel", "change_parallel_state", hot_paths=(), **_HETERO),
    *_units("utils.hetero_parallel", "hetero_parallel", "all_gather_dp_group", "split_tensor_dp_group", **_HETERO),
    *_units("utils.data_balance.balance_sorting_algo", "data_balance", _SORTING, adopt=_share_algorithms, hot_paths=()),
    *_units(
        "utils.data_balance.data_balance", "data_balance", "GBSImageDataBalance", "MBSImageDataBalance", **_BALANCERS
    ),
    *_units("utils.data_balance", "data_balance", _SORTING, adopt=_share_algorithms, hot_paths=()),
    *_units("utils.data_balance", "data_balance", "GBSImageDataBalance", "MBSImageDataBalance", **_BALANCERS),
    *_units("utils.utils", "utils", _CONTEXT_GROUP, adopt=_share_context_group, hot_paths=()),
    *_units("utils.utils", "utils", "dist_sort", "EncoderBalanceComm", option="--encoder-dp-balance"),
    *_units("utils.utils", "utils", "compute_token_level_loss", option="--calculate-per-token-loss"),
    *_units(
        "utils.utils",
        "utils",
        "reorder_output",
        *(f"split_forward_gather_backward_with_megatron_cp{ending}" for ending in ("", "_tnd")),
        "gather_forward_split_backward_with_megatron_cp",
        **_SPLIT,
    ),
    *_units(
        "models.common.chunkloss",
        "chunkloss",
        *("chunk_loss", "ChunkLoss", "calculate_lm_loss", "fixed_cross_entropy"),
        **_CHUNKED,
    ),
    *_units(
        "models.common.communications",
        "communications",
        *("split_forward_gather_backward", "gather_forward_split_backward", "all_to_all"),
        **_SPLIT,
    ),
    # The class keeps its bases and its forward, on which Megatron's training loop relies.
    *_units(
        "models.transformers_model", "transformers_model", *(f"TransformersModel.{name}" for name in _LOSS_METHODS)
    ),
]
