"""What `install` replaces in MindSpeed-MM, and the state that it takes over."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from pymmperf.compat._rebinding import Unit, rebind_everywhere
from pymmperf.compat.mindspeed._known_sizes import follow_the_host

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


def _wrapper(host: str, ours: str, owner: str, loss_method: str) -> Iterator[Unit]:
    """The host's `forward` is wrapped only if it takes labels, and the method that makes its loss is ours by then."""

    def has_our_loss(module: Any) -> bool:
        forward, method = (getattr(getattr(module, owner, None), name, None) for name in ("forward", loss_method))
        is_ours = getattr(method, "__module__", "").startswith("pymmperf.")
        return is_ours and forward is not None and "labels" in inspect.signature(forward).parameters

    return _units(host, ours, f"{owner}.forward", wraps=True, hot_paths=(), when=has_our_loss)


_HOOKS = (
    "apply_hetero_parallel_hooks",
    *(f"{kind}_encoder_forward{when}_hook" for kind in ("image", "audio") for when in ("_pre", "")),
)
_CONTEXT_GROUP = (
    *("initialize_context_parallel", "set_context_parallel_group", "is_context_parallel_initialized"),
    *(f"get_context_parallel_{what}" for what in ("group", "world_size", "rank", "group_rank")),
)
_LOSS_METHODS = ("compute_language_model_loss", "compute_language_model_loss_cp", "build_loss_ctx")
_VLM_LOSS_METHODS = (
    "compute_language_model_loss",
    "compute_loss_with_tensor_parallel",
    "compute_loss_with_context_parallel",
)
_CHUNK_LOSS = ("chunk_loss", "ChunkLoss", "calculate_lm_loss", "fixed_cross_entropy")
_LOSSES = ("fused_loss", "logits_loss")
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
    *_units("models.common.chunkloss", "chunkloss", *_CHUNK_LOSS, **_CHUNKED),
    *_units(
        "models.common.communications",
        "communications",
        *("split_forward_gather_backward", "gather_forward_split_backward", "all_to_all"),
        adopt=follow_the_host,
        **_SPLIT,
    ),
    # The classes keep their bases and their own forward, on which Megatron's training loop relies.
    *_units(
        "models.transformers_model",
        "_model_losses",
        *(f"TransformersModel.{name}" for name in _LOSS_METHODS[:-1]),
        adopt=follow_the_host,
    ),
    *_units(
        "models.transformers_model",
        "_model_losses",
        "TransformersModel.build_loss_ctx",
        hot_paths=("TransformersModel.build_loss_ctx", *_LOSSES),
        adopt=follow_the_host,
    ),
    *_wrapper("models.transformers_model", "_default_mode", "TransformersModel", "build_loss_ctx"),
    *_units(
        "models.vlm_model",
        "vlm_model",
        tuple(f"VLMModel.{name}" for name in _VLM_LOSS_METHODS),
        hot_paths=_LOSSES,
        option="labels in the batches of pretrain_vlm.py",
    ),
    *_wrapper("models.vlm_model", "vlm_model", "VLMModel", "compute_language_model_loss"),
    *_units(
        "mcore.models.qwen3_5.modeling_qwen3_5",
        "vlm_model",
        "Qwen3_5TextModel.compute_language_model_loss",
        hot_paths=_LOSSES,
    ),
    *_units("fsdp.features.memory.chunkloss.chunkloss", "chunkloss", *_CHUNK_LOSS),
    *_units("fsdp.loss.loss_func", "fsdp.loss_func", "get_loss_func_params"),
    *_units(
        "fsdp.loss.loss_func",
        "fsdp.loss_func",
        "build_loss_func",
        hot_paths=_LOSSES,
        option='features.loss_cfg.loss_type other than "raw", best with features.enable_chunk_loss (FSDP2)',
    ),
    *_units("fsdp.distributed.context_parallel.utils", "fsdp.communication", "reorder_output"),
    *_units(
        "fsdp.distributed.context_parallel.communication",
        "fsdp.communication",
        "all_to_all",
        *(
            f"{kind}{call}{ending}"
            for kind, endings in (("", ("", "_with_cp")), ("load_balanced_", ("",)), ("packed_data_", ("", "_with_cp")))
            for call in ("split_forward_gather_backward", "gather_forward_split_backward")
            for ending in endings
        ),
        option="parallel.ulysses_parallel_size or parallel.ring_attention_size above 1 (FSDP2)",
    ),
]
