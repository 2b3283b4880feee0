"""LLaVA-OneVision: LLaVA-NeXT with videos, whose frames are tiles with pooled features."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from pymmperf.integrations.transformers.family import Modality, ModelFamily
from pymmperf.integrations.transformers.models.llava_next import llava_next


def llava_onevision(config: Any) -> ModelFamily:
    family = llava_next(config)
    if not family.towers:
        return family
    (tower,), vision = family.towers, config.vision_config
    tile = [vision.num_channels, vision.image_size, vision.image_size]

    def count(pixels: Tensor, _sizes: None) -> int:
        if list(pixels.shape[2:]) != tile:
            raise ValueError(f"the pixels must be [videos, frames] of shape {tile}, got {list(pixels.shape)}")
        side = -(-(vision.image_size // vision.patch_size) // 2)
        return int(len(pixels) * (pixels.shape[1] * side**2 + 1))

    # An image gets a grid of tiles only if it is its sample's only one, so its size alone does not tell its tokens.
    images = Modality("pixel_values", sizes="image_sizes", token_id=config.image_token_id)
    videos = Modality("pixel_values_videos", token_id=config.video_token_id, count=count)
    return replace(family, towers=[replace(tower, modalities=[images, videos])])
