"""GLM-4V and its MoE: an encoder that is called as Qwen2-VL's, with every frame of a video as an image."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from pymmperf.balance.costs import CostModel
from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.models import qwen


def glm4v(config: Any) -> ModelFamily:
    family, vision = qwen.qwen2_vl(config), config.vision_config
    (tower,) = family.towers
    images, videos = tower.modalities
    # A block's MLP is as wide as the output. `intermediate_size` is the width of the merger's.
    out = vision.out_hidden_size
    merger = out * (out + 3 * vision.intermediate_size) / vision.spatial_merge_size**2
    cost = CostModel.of_transformer(
        width=vision.hidden_size,
        depth=vision.depth,
        mlp_width=out,
        gated=True,
        extra_per_row=vision.hidden_size * (qwen.patch_width(vision) + out) + merger,
    )
    # A video's features replace image tokens too.
    videos = replace(videos, token_id=config.image_token_id, item_sizes=_frames)
    return replace(family, towers=[replace(tower, spec=replace(tower.spec, cost=cost), modalities=[images, videos])])


def glm4v_moe(config: Any) -> ModelFamily:
    return replace(glm4v(config), context_parallel=False)  # The router's loss needs the whole sequence.


def _frames(_pixels: Tensor, grid: Tensor) -> Tensor:
    frames = grid.repeat_interleave(grid[:, 0], dim=0)
    frames[:, 0] = 1
    return frames
