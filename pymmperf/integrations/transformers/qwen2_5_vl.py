"""What the patch knows about Qwen2.5-VL."""

from typing import Any

from torch import nn

from pymmperf.balance.costs import CostModel
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows

_CLASS_NAME = "Qwen2_5_VLForConditionalGeneration"

# Pixels, their grid, and the config's name for their token. Each that is given makes one call of the encoder.
VISION_INPUTS = (
    ("pixel_values", "image_grid_thw", "image_token_id"),
    ("pixel_values_videos", "video_grid_thw", "video_token_id"),
)


def stock_class(module: nn.Module) -> Any:
    """transformers' own class, if `module` is an instance of it."""
    return next((base for base in reversed(type(module).__mro__) if base.__name__ == _CLASS_NAME), None)


def find_model(model: nn.Module) -> nn.Module:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if stock_class(module) is not None:
            return module
    raise TypeError(f"patch_model supports {_CLASS_NAME}, but model is a {type(model).__name__}")


def vision_encoder(model: Any) -> Any:
    return model.model.visual


def patch_width(config: Any) -> int:
    """From the encoder's `vision_config`."""
    return int(config.in_channels * config.temporal_patch_size * config.patch_size**2)


def describe_vision_encoder(config: Any) -> EncoderSpec:
    width, merge = config.hidden_size, config.spatial_merge_size
    embedding_and_merger = patch_width(config) * width + width * (merge**2 * width + config.out_hidden_size)
    return EncoderSpec(
        inputs={"hidden_states": Rows()},
        sizes="grid_thw",
        outputs={"pooler_output": Rows(lambda grid: grid.prod(1) // merge**2)},
        cost=CostModel.from_config(config, extra_per_row=embedding_and_merger),
        derived=dict.fromkeys(
            ("position_ids", "cu_seqlens", "max_seqlen", "window_index", "cu_window_seqlens", "max_window_seqlen")
        ),
        multiple_of=(1, merge, merge),
        split_slices=True,
    )
