"""LLaVA-NeXT: LLaVA with an overview and a grid of tiles for each image, and a learnt separator of their rows."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.models import tiled


def llava_next(config: Any) -> ModelFamily:
    family = tiled.llava(config)
    if getattr(config.text_config, "logits_scaling", None) not in (None, 1):  # Granite divides its logits.
        family = replace(family, trust_head=False)
    if not family.towers:
        return family
    (tower,), tile = family.towers, config.vision_config.image_size

    def count(pixels: Tensor, sizes: Tensor) -> int:
        if sizes.dim() != 2 or sizes.shape[1] != 2 or (sizes < 1).any():
            raise ValueError(f"image_sizes must hold a positive height and width for each image, got {sizes.tolist()}")
        tiles = [_tiles(config, size) for size in sizes.tolist()]
        is_padded = pixels.dim() == 5 and len(pixels) == len(tiles) and pixels.shape[1] >= max(tiles)
        if not is_padded and (pixels.dim() != 4 or len(pixels) != sum(tiles)):
            raise ValueError(f"the pixels have shape {list(pixels.shape)}, but image_sizes describes {tiles} tiles")
        assert images.count is not None
        overview = images.count(pixels.flatten(0, -4)[:1], None)
        return sum(overview + _grid_tokens(config, size) for size in sizes.tolist())

    def item_sizes(_pixels: Tensor, sizes: Tensor) -> list[int]:
        return [1] * sum(_tiles(config, size) for size in sizes.tolist())

    (images,) = tower.modalities
    blank = tower.blank["pixel_values"].expand(1, _tiles(config, [tile, tile]), -1, -1, -1)
    anyres = replace(
        tower,
        modalities=[replace(images, sizes="image_sizes", count=count, item_sizes=item_sizes)],
        blank={"pixel_values": blank, "image_sizes": torch.tensor([[tile, tile]])},
        options=[name for name in tower.options if name != "output_hidden_states"],
    )
    return replace(family, towers=[anyres])


def _grid(config: Any, size: list[int]) -> tuple[int, int]:
    from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape

    return get_anyres_image_grid_shape(size, config.image_grid_pinpoints, config.vision_config.image_size)


def _tiles(config: Any, size: list[int]) -> int:
    rows, columns = _grid(config, size)
    return 1 + rows * columns


def _grid_tokens(config: Any, size: list[int]) -> int:
    """The patches that show the image, and a separator after each row of them."""
    from transformers.models.llava_next.modeling_llava_next import unpad_image

    side = config.vision_config.image_size // config.vision_config.patch_size
    _, height, width = unpad_image(torch.empty(0, *(side * tiles for tiles in _grid(config, size))), size).shape
    return int(height * (width + 1))
