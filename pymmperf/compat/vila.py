"""The training utilities of VILA's region-aware fork, `llava.train.utils`. The misspellings are theirs.

Two of them differ in NVlabs' own VILA, and are in `vila_nvlabs`. `install` chooses by what the host has.
"""

import inspect
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from pymmperf.compat import vila_nvlabs
from pymmperf.compat._host import configure
from pymmperf.compat._rebinding import Installation, Installer, Unit
from pymmperf.compat._vila_config import fill_config
from pymmperf.compat._vila_sequence import calculate_loss_weight, reshard_hiddne_states_and_labels, sp_loss_rescale

__all__ = [
    "calculate_loss_weight",
    "configure",
    "get_checkpoint_path",
    "install",
    "is_local",
    "mprint",
    "prepare_config_for_training",
    "reshard_hiddne_states_and_labels",
    "rprint",
    "sp_loss_rescale",
    "unit_test_rope_scaling",
    "vision_resolution_elevation",
]


def _shifts_labels(host: ModuleType) -> bool:
    """NVlabs' function takes `labels`, and the fork's `shift_labels`."""
    function = vars(host).get("calculate_loss_weight")
    return callable(function) and "labels" in inspect.signature(function).parameters


_unit = partial(Unit, "llava.train.utils", option="--seq_parallel_size above 1")
_installer = Installer(
    [
        _unit(f"{__name__}_nvlabs", ["calculate_loss_weight"], when=_shifts_labels),
        _unit(__name__, ["calculate_loss_weight"], when=lambda host: not _shifts_labels(host)),
        *(_unit(__name__, [name]) for name in ("reshard_hiddne_states_and_labels", "sp_loss_rescale")),
    ]
)

_FILLED_IF_UNSET = {
    "region_extractor_cfg": "region_extractor",
    **{name: name for name in ("mm_vision_select_layer", "mm_vision_select_feature")},
}
_FROM_MODEL_ARGS = (
    *("enable_region", "enable_depth", "vision_resolution", "interpolate_mode", "drop_path_rate"),
    *("s2", "s2_scales", "s2_max_split_size"),
)


def install(*, on_change: Callable[[str], None] | None = None, count_calls: bool = False) -> Installation:
    """Make VILA use our sequence-parallel helpers, whether or not it has been imported. `remove()` undoes it."""
    return _installer.install(on_change, count_calls)


def _rank_and_world_size() -> tuple[int, int]:
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def rprint(*args: Any, **kwargs: Any) -> None:
    """Print, with the rank in front if there are several."""
    rank, world_size = _rank_and_world_size()
    print(*([f"[dist-{rank}-of-{world_size}]"] if world_size > 1 else []), *args, **kwargs)


def mprint(*args: Any, **kwargs: Any) -> None:
    """`rprint` on the first rank only."""
    rank, world_size = _rank_and_world_size()
    if rank == 0 or world_size <= 1:
        rprint(*args, **kwargs)


def is_local(model_name_or_path: str) -> bool:
    return os.path.isdir(model_name_or_path)


def get_checkpoint_path(output_dir: str, checkpoint_prefix: str = "checkpoint") -> tuple[str | None, bool]:
    """(where to load from, whether training goes on). A finished run has its config.json in `output_dir` itself."""
    folder = Path(os.path.abspath(output_dir))
    if (folder / "config.json").is_file():
        return str(folder), False
    pattern = re.compile(rf"{re.escape(checkpoint_prefix)}-([0-9]+)")
    children = folder.iterdir() if folder.is_dir() else ()
    steps = {path: int(found[1]) for path in children if (found := pattern.fullmatch(path.name)) and path.is_dir()}
    # Trainer writes its state last. Where no folder has one, nothing tells a half-written one from the others.
    whole = [path for path in steps if (path / "trainer_state.json").is_file()] or list(steps)
    return (str(max(whole, key=steps.__getitem__)) if whole else None), True


def prepare_config_for_training(config: Any, model_args: Any, training_args: Any, data_args: Any) -> None:
    """Copy the arguments that belong in a checkpoint's config into it, as the fork or NVlabs' VILA does.

    Only NVlabs' arguments have a `chat_template` and no `region_extractor`.
    """
    if hasattr(model_args, "chat_template") and not hasattr(model_args, "region_extractor"):
        vila_nvlabs.prepare_config_for_training(config, model_args, training_args, data_args)
        return
    copied = {name: getattr(model_args, name) for name in _FROM_MODEL_ARGS}
    copied["tune_region_extractor"] = training_args.tune_region_extractor
    fill_config(config, model_args, training_args, data_args, _FILLED_IF_UNSET, copied)


def vision_resolution_elevation(model: Any, config: Any) -> None:
    """Resize the vision tower's position embeddings to `config.vision_resolution`."""
    tower = model.get_vision_tower()
    if tower is not None and not re.search("radio|ps3", type(tower).__name__.lower()):
        tower._maybe_resize_pos_embeds(
            model=tower.vision_tower,
            image_processor=tower.image_processor,
            resolution=getattr(config, "vision_resolution", -1),
            interpolate_mode=getattr(config, "interpolate_mode", "linear"),
        )


def unit_test_rope_scaling(model: Any, config: Any, training_args: Any) -> bool:
    """False, as in VILA, whose training script calls it."""
    return False
