"""Mistral 3: Pixtral's encoder, which takes images of any size that are padded in height and in width."""

from typing import Any

import torch
from torch import Tensor

from pymmperf.balance.costs import CostModel
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower


def mistral3(config: Any) -> ModelFamily:
    decoder = config.text_config.model_type
    return ModelFamily(
        decoder="model.language_model",
        towers=[_pixtral_tower(config)] if config.vision_config.model_type == "pixtral" else [],
        trust_head=True,
        context_parallel=decoder == "mistral",  # Ministral's attention reads the positions of the whole sequence.
        balance_tokens=decoder in ("mistral", "ministral3"),
        relative_positions=decoder == "mistral",
    )


def _pixtral_tower(config: Any) -> Tower:
    vision = config.vision_config
    channels, patch, merged = vision.num_channels, vision.patch_size, vision.patch_size * config.spatial_merge_size
    layers = CostModel.of_transformer(
        width=vision.hidden_size,
        depth=vision.num_hidden_layers,
        mlp_width=vision.intermediate_size,
        gated=True,
        extra_per_row=channels * patch**2 * vision.hidden_size,
    )

    def patches(sizes: Tensor) -> Tensor:
        return (sizes // patch).prod(1)

    def count(pixels: Tensor, sizes: Tensor) -> int:
        if pixels.dim() != 4 or pixels.shape[1] != channels or sizes.shape != (len(pixels), 2):
            raise ValueError(
                f"the pixels must be [images, {channels}, height, width] and their sizes [images, 2], "
                f"got shapes {list(pixels.shape)} and {list(sizes.shape)}"
            )
        if (sizes < merged).any() or (sizes > torch.tensor(pixels.shape[2:], device=sizes.device)).any():
            raise ValueError(f"image_sizes must lie between {merged} and {list(pixels.shape[2:])}: {sizes.tolist()}")
        return int((sizes // merged).prod(1).sum())

    return Tower(
        encoder="model.vision_tower",
        spec=EncoderSpec(
            inputs={"pixel_values": Rows(1)},
            sizes="image_sizes",
            sized_dims=(2, 3),
            outputs={"hidden_states": Rows(patches, dim=1)},
            cost=lambda sizes: layers(patches(sizes)),
            blank=(patch, patch),
        ),
        modalities=[
            Modality(
                "pixel_values",
                sizes="image_sizes",
                token_id=config.image_token_id,
                count=count,
                item_sizes=lambda _pixels, sizes: sizes,
            )
        ],
        features="model.get_image_features",
        # The stock model fails on a batch with a single feature.
        blank={
            "pixel_values": torch.ones(1, channels, merged, 2 * merged),
            "image_sizes": torch.tensor([[merged, 2 * merged]]),
        },
        projector="model.multi_modal_projector",
        options=("vision_feature_layer",),
    )
