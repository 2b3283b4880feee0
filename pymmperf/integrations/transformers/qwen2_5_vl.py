"""What the patch knows about Qwen2.5-VL."""

from typing import Any

from torch import nn

from pymmperf.balance.encoder import GridEncoder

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


def describe_vision_encoder(config: Any) -> GridEncoder:
    """Costs are the multiply-adds of a forward pass, from the encoder's `vision_config`."""
    width, merged = config.hidden_size, config.spatial_merge_size**2
    patch_width = config.in_channels * config.temporal_patch_size * config.patch_size**2
    full_blocks = len(set(config.fullatt_block_indexes) & set(range(config.depth)))
    window_patches = (config.window_size // config.patch_size) ** 2
    blocks = config.depth * width * (4 * width + 3 * config.intermediate_size)
    window_attention = (config.depth - full_blocks) * 2 * width * window_patches
    merger = width * (merged * width + config.out_hidden_size)
    return GridEncoder(
        patches_argument="hidden_states",
        grid_argument="grid_thw",
        output_field="pooler_output",
        patch_width=patch_width,
        merge=config.spatial_merge_size,
        linear_cost=patch_width * width + blocks + window_attention + merger,
        quadratic_cost=full_blocks * 2 * width,
        derived_keywords=(
            "position_ids",
            "cu_seqlens",
            "max_seqlen",
            "window_index",
            "cu_window_seqlens",
            "max_window_seqlen",
        ),
    )
