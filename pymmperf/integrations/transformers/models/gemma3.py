"""Gemma 3 with images: SigLIP on tiles of one size, whose tokens attend to each other both ways in the decoder."""

from typing import Any

import torch
from torch import Tensor

from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower


def gemma3(config: Any) -> ModelFamily:
    vision = config.vision_config
    tile = [vision.num_channels, vision.image_size, vision.image_size]

    def count(pixels: Tensor, _sizes: None) -> int:
        if list(pixels.shape[1:]) != tile:
            raise ValueError(f"each image must have shape {tile}, got {list(pixels.shape[1:])}")
        return len(pixels) * int(config.mm_tokens_per_image)

    images = Modality(
        "pixel_values", token_id=config.image_token_id, count=count, item_sizes=lambda pixels, _: [1] * len(pixels)
    )
    tower = Tower(
        encoder="model.vision_tower",
        spec=EncoderSpec(inputs={"pixel_values": Rows()}, outputs={"last_hidden_state": Rows()}),
        modalities=[images],
        features="model.get_image_features",
        blank={"pixel_values": torch.ones(1, *tile)},
        projector="model.multi_modal_projector",
    )
    # Unlike the text-only class, this one ignores `final_logit_softcapping`.
    return ModelFamily(
        decoder="model.language_model",
        towers=[tower],
        trust_head=True,
        context_parallel=True,
        balance_tokens=True,
        relative_positions=True,
        makes_masks=True,
        two_way_tokens={"token_type_ids": (1,)},
    )
