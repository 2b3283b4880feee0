"""The part of `prepare_config_for_training` that VILA and its fork share."""

from typing import Any

_PARTS = {"llm_cfg": "model_name_or_path", "vision_tower_cfg": "vision_tower", "mm_projector_cfg": "mm_projector"}
_TUNED = ("tune_language_model", "tune_vision_tower", "tune_mm_projector")


def fill_config(
    config: Any, model_args: Any, training_args: Any, data_args: Any, if_unset: dict[str, str], copied: dict[str, Any]
) -> None:
    """`if_unset` maps more of the config's fields to model arguments. `copied` is set last, whatever was there."""
    if model_args.vision_tower is None:
        raise AssertionError("model_args.vision_tower must be set")
    ratios = [getattr(owner, "image_aspect_ratio", None) for owner in (config, data_args)]
    if ratios == [None, None]:
        raise ValueError("image_aspect_ratio must be set in the config or in data_args")
    sources = (_PARTS | if_unset).items()
    values = {name: getattr(model_args, source) for name, source in sources if getattr(config, name, None) is None}
    values |= {name: getattr(training_args, name) for name in _TUNED}
    values["model_dtype"] = "torch.bfloat16" if training_args.bf16 else "torch.float16"
    if "mics" in (deepspeed := getattr(training_args, "deepspeed", None) or ""):
        values["deepspeed"] = deepspeed
    if ratios[0] is None:
        values["image_aspect_ratio"] = ratios[1]
    elif ratios[1] is None:
        data_args.image_aspect_ratio = ratios[0]
    for name, value in (values | copied).items():
        setattr(config, name, value)
