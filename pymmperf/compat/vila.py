"""VILA's training utilities, `llava.train.utils`. The misspellings are theirs."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pymmperf.compat._host import configure
from pymmperf.compat._rebinding import Installation, Installer, Unit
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

_HELPERS = ("calculate_loss_weight", "reshard_hiddne_states_and_labels", "sp_loss_rescale")
_installer = Installer([Unit("llava.train.utils", __name__, [name]) for name in _HELPERS])

_FILLED_IF_UNSET = {
    "llm_cfg": "model_name_or_path",
    **{f"{part}_cfg": part for part in ("vision_tower", "mm_projector", "region_extractor")},
    **{name: name for name in ("mm_vision_select_layer", "mm_vision_select_feature")},
}
_FROM_MODEL_ARGS = (
    *("enable_region", "enable_depth", "vision_resolution", "interpolate_mode", "drop_path_rate"),
    *("s2", "s2_scales", "s2_max_split_size"),
)
_FROM_TRAINING_ARGS = ("tune_language_model", "tune_vision_tower", "tune_mm_projector", "tune_region_extractor")


def install(*, on_change: Callable[[str], None] | None = None) -> Installation:
    """Make VILA use our sequence-parallel helpers, whether or not it has been imported. `remove()` undoes it."""
    return _installer.install(on_change)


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
    """Copy the arguments that belong in a checkpoint's config into it."""
    if model_args.vision_tower is None:
        raise AssertionError("model_args.vision_tower must be set")
    ratios = [getattr(owner, "image_aspect_ratio", None) for owner in (config, data_args)]
    if ratios == [None, None]:
        raise ValueError("image_aspect_ratio must be set in the config or in data_args")
    values = {
        name: getattr(model_args, source)
        for name, source in _FILLED_IF_UNSET.items()
        if getattr(config, name, None) is None
    }
    values |= {name: getattr(model_args, name) for name in _FROM_MODEL_ARGS}
    values |= {name: getattr(training_args, name) for name in _FROM_TRAINING_ARGS}
    values["model_dtype"] = "torch.bfloat16" if training_args.bf16 else "torch.float16"
    if "mics" in (deepspeed := getattr(training_args, "deepspeed", None) or ""):
        values["deepspeed"] = deepspeed
    for name, value in values.items():
        setattr(config, name, value)
    if ratios[0] is None:
        config.image_aspect_ratio = ratios[1]
    elif ratios[1] is None:
        data_args.image_aspect_ratio = ratios[0]


def vision_resolution_elevation(model: Any, config: Any) -> None:
    """Resize the vision tower's position embeddings to `config.vision_resolution`."""
    tower = model.get_vision_tower()
    if tower is not None and "radio" not in type(tower).__name__.lower():
        tower._maybe_resize_pos_embeds(
            model=tower.vision_tower,
            image_processor=tower.image_processor,
            resolution=getattr(config, "vision_resolution", -1),
            interpolate_mode=getattr(config, "interpolate_mode", "linear"),
        )


def unit_test_rope_scaling(model: Any, config: Any, training_args: Any) -> bool:
    """False, as in VILA, whose training script calls it."""
    return False
