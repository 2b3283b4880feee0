"""Where the adapters find their arguments and process groups: in `configure`, or else in the host's globals."""

import sys
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group
from pymmperf.integrations.megatron import GROUP_KEYS
from pymmperf.layouts.layout import GroupDim

settings = SimpleNamespace()
defaults = SimpleNamespace(check_sizes=None)
"""What `pymmperf run` was told. It applies where `configure` is not told otherwise."""
_own_state = SimpleNamespace()
"""Takes the place of Megatron's parallel_state module."""


def configure(
    *,
    args: Any = None,
    dp_group: GroupLike = None,
    cp_group: GroupLike = None,
    tp_group: GroupLike = None,
    pp_group: GroupLike = None,
    sp_group: GroupLike = None,
    model_hub: Any = None,
    check_sizes: bool | None = None,
) -> None:
    """Give the adapters what Megatron or VILA would. Each call replaces the last; with no arguments it resets.

    Args:
        args: an object or dict with Megatron's options, such as `calculate_per_token_loss` and `mm.model`.
        dp_group, cp_group, tp_group, pp_group: the decoder's. If any is given, Megatron's state is not used.
            With neither, `dp_group` is all ranks and the others are this rank alone.
        sp_group: VILA's sequence-parallel ranks.
        model_hub: has `build(config, hf_config)`, which names the class for `TransformersModel`.
        check_sizes: `all_to_all` and `gather_forward_split_backward` exchange sizes that they are not given, which
            costs a host sync. True always does that. False takes them as equal, and aborts or hangs if they are not.
            None is True, but while `install` is in force it skips the sizes that are known to be equal.
    """
    given: dict[GroupDim, GroupLike] = {"dp": dp_group, "cp": cp_group, "tp": tp_group, "pp": pp_group}
    groups = {dim: None if group is None else resolve_group(group, f"{dim}_group") for dim, group in given.items()}
    settings.sp_group = None if sp_group is None else resolve_group(sp_group, "sp_group")
    vars(_own_state).update({GROUP_KEYS[dim]: group for dim, group in groups.items()})
    settings.has_groups = any(group is not None for group in groups.values())
    settings.args, settings.model_hub, settings.check_sizes = args, model_hub, check_sizes


configure()


def check_sizes() -> bool | None:
    return defaults.check_sizes if settings.check_sizes is None else settings.check_sizes


def option(owner: Any, path: str, default: Any = None) -> Any:
    """A dotted attribute or key, or `default` where it is missing or None."""
    for name in path.split("."):
        owner = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
    return default if owner is None else owner


def get_args() -> Any:
    """None if there are none."""
    if settings.args is not None:
        return settings.args
    for name in ("megatron.training", "megatron.training.global_vars"):
        if (getter := getattr(sys.modules.get(name), "get_args", None)) is not None:
            try:
                return getter()
            except AssertionError:  # Megatron has not parsed them yet.
                return None
    return None


def argument(path: str, default: Any = None) -> Any:
    return option(get_args(), path, default)


def megatron_state() -> Any:
    """Megatron's parallel_state module, if the job has imported it and `configure` has not replaced it."""
    return None if settings.has_groups else sys.modules.get("megatron.core.parallel_state")


def live_state() -> Any:
    """The object whose private variables are the live parallel state."""
    mpu = megatron_state()
    return mpu if getattr(mpu, GROUP_KEYS["dp"], None) is not None else _own_state


def group(dim: GroupDim, state: dict[str, Any] | None = None) -> dist.ProcessGroup:
    """Of a stored `state`, or the live one."""
    found = (vars(live_state()) if state is None else state).get(GROUP_KEYS[dim])
    return SOLO if found is None and dim != "dp" else resolve_group(found)
