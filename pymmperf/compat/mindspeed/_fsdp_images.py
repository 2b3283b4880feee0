"""`pymmperf run --balance-images`: encoder balancing for the models of MindSpeed-MM's FSDP2 back end."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pymmperf.compat._hot_paths import HotPath
from pymmperf.compat._rebinding import Installation, Unit
from pymmperf.compat.mindspeed._fsdp_families import host_model_of
from pymmperf.compat.mindspeed._fsdp_ulysses import join_deepstack, remember_lengths
from pymmperf.compat.mindspeed._small_utilities import get_dtype
from pymmperf.integrations.transformers.family import ModelFamily, resolve
from pymmperf.integrations.transformers.patch import patch_model
from pymmperf.integrations.transformers.registry import find_model, register_family
from pymmperf.integrations.transformers.releases import without_unsupported

_KNOWN = "Qwen3-VL, Qwen3.5 and Qwen3-Omni, and the transformers classes whose encoders patch_model balances"
_UNITS = [
    Unit("mindspeed_mm.fsdp.distributed.torch_parallelize", __name__, ["ParallelApplier.__call__"], wraps=True),
    Unit("mindspeed_mm.fsdp.ops.flash_attn.flash_attn", __name__, ["flash_attention_forward"], wraps=True),
    Unit("mindspeed_mm.training", __name__, ["pretrain"], wraps=True),
]
_hot_paths: list[HotPath] = []
"""One for each model that has been patched."""
_balanced_modules: WeakSet[nn.Module] = WeakSet()


@contextmanager
def balancing_images(on_change: Callable[[str], None] | None) -> Iterator[Installation]:
    """A model that the host shards inside the block is patched first. A job that has none may not take a step."""
    installation = Installation(_UNITS, on_change)
    installation.hot_paths = _hot_paths
    try:
        with register_optimizer_step_pre_hook(lambda *_: None if _hot_paths else _refuse_trainer()):
            yield installation
    finally:
        installation.remove()
        _hot_paths.clear()


def _refuse_trainer(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "--balance-images needs MindSpeed-MM's FSDP2 trainer, mindspeed_mm/fsdp/train/trainer.py. Its other trainers "
        "have --use-data-balance and --use-image-mbs-data-balance, and other scripts can call pymmperf.patch_model"
    )


def pretrain(_theirs: Any) -> Callable[..., Any]:
    """The Megatron trainers are refused as they start, before they load a model."""
    return _refuse_trainer


def flash_attention_forward(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a balanced encoder's images apart, whichever of them meet on a rank.

    On an NPU and in its default layout, the host drops the bounds between sequences that are all equally long, so that
    they attend to each other. In the layout that its Qwen3.5 uses, it keeps them.
    """
    host = sys.modules[theirs.__module__]

    @functools.wraps(theirs)
    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_packed = kwargs.get("cu_seq_lens_q") is not None and len(query) == 1
        if is_packed and module in _balanced_modules and "input_layout" not in kwargs and host.IS_NPU_AVAILABLE:
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            kwargs["input_layout"] = "1TND"
        return theirs(module, query, key, value, *args, **kwargs)

    return attend


class ParallelApplier:
    @staticmethod
    def __call__(theirs: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(theirs)
        def shard(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            _hot_paths.append(_balance(model, self.parallel_state, self.config.fsdp_plan.param_dtype))
            return theirs(self, model, *args, **kwargs)

        return shard


def _balance(wrapper: Any, state: Any, param_dtype: str | None) -> HotPath:
    """All ranks have the same model and sizes, so a refusal comes on all of them."""
    if state.ring_attention_size > 1:
        raise NotImplementedError("--balance-images does not work with ring_attention_size above 1")
    model = wrapper.get_base_model() if hasattr(type(wrapper), "get_base_model") else wrapper  # peft's
    if (known := host_model_of(type(model))) is not None:
        dtype = get_dtype(param_dtype or "fp32")
        register_family(type(model), known.family(model.config, state.ulysses_parallel_size, dtype))
    if (family := _family_of(model)) is None or not family.towers:
        name = f"{type(model).__module__}.{type(model).__name__}"
        raise NotImplementedError(f"--balance-images does not know {name}. It knows {_KNOWN}")
    if (group := state.get_dp_group()).size() == 1:
        warnings.warn("--balance-images does nothing with one data-parallel rank", RuntimeWarning, stacklevel=1)
        return HotPath("balance_images")

    if known is not None and state.ulysses_parallel_size > 1:
        if known.has_deepstack:
            join_deepstack(resolve(model, known.encoder), resolve(model, known.decoder), state.get_ulysses_group())
        remember_lengths(resolve(model, known.encoder))
    # Only ranks that share their parameters' shards have to evaluate equally many batches.
    evaluate_together = state.fully_shard_parallel_size == dist.get_world_size()
    handle = patch_model(
        model, dp_group=group, balance_encoder=True, fuse_loss=False, parallel_evaluation=evaluate_together
    )
    if "balance_encoder" not in handle.applied:
        raise NotImplementedError(f"--balance-images cannot run, because {handle.skipped['balance_encoder']}")
    path = HotPath("balance_images", describe=lambda: str(handle.total))
    for tower in without_unsupported(model, type(model), family)[0].towers:
        if tower.balance:
            path.watch(encoder := resolve(model, tower.encoder), lambda: handle.total.calls)
            _balanced_modules.update(encoder.modules())
    return path


def _family_of(model: nn.Module) -> ModelFamily | None:
    """None also for a model that merely holds a known one, as a diffusion model holds its text encoder."""
    try:
        found = find_model(model)
    except TypeError:
        return None
    return found.family if found.model is model else None
