"""Gemma 4: images and video frames as padded rows of patches, audio clips, and an embedding for each layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower

_FRAMES_PER_TOKEN = 4


def gemma4(config: Any) -> ModelFamily:
    text = config.text_config
    towers = [] if config.vision_config is None else [_vision_tower(config)]
    towers += [] if config.audio_config is None else [_audio_tower(config)]
    per_layer = text.num_hidden_layers, text.hidden_size_per_layer_input
    return ModelFamily(
        decoder="model.language_model",
        towers=towers,
        trust_head=True,
        softcap="final_logit_softcapping",
        balance_tokens=True,
        relative_positions=True,
        makes_masks=True,
        two_way_tokens={"mm_token_type_ids": (1, 2)} if text.use_bidirectional_attention == "vision" else {},
        token_inputs={"per_layer_inputs": per_layer} if text.hidden_size_per_layer_input else {},
    )


def _patches(positions: Tensor) -> Tensor:
    """The real ones of each image or frame. Padding lies at (-1, -1)."""
    return (positions != -1).any(-1).sum(-1).flatten()


def _vision_tower(config: Any) -> Tower:
    side, width = config.vision_config.pooling_kernel_size, 3 * config.vision_config.patch_size**2

    def count(pixels: Tensor, positions: Tensor) -> int:
        if pixels.dim() < 3 or pixels.shape[-1] != width or positions.shape != (*pixels.shape[:-1], 2):
            raise ValueError(
                f"the pixels must be [items, patches, {width}] and their positions [items, patches, 2], "
                f"got shapes {list(pixels.shape)} and {list(positions.shape)}"
            )
        return int(_patches(positions).sum()) // side**2

    modality = partial(Modality, count=count, item_sizes=lambda _pixels, positions: _patches(positions))
    return Tower(
        encoder="model.vision_tower",
        spec=EncoderSpec(
            inputs={"pixel_values": Rows(1), "pixel_position_ids": Rows(1)},
            sizes=lambda arguments: _patches(arguments["pixel_position_ids"]),
            outputs={"last_hidden_state": Rows(lambda patches: patches // side**2)},
            cost=lambda patches: torch.ones(len(patches)),  # The encoder computes the padding too.
            multiple_of=side**2,
        ),
        modalities=[
            modality("pixel_values", sizes="image_position_ids", token_id=config.image_token_id),
            # Older releases take [videos, frames, patches, width].
            modality("pixel_values_videos", sizes="video_position_ids", token_id=config.video_token_id, max_dims=4),
        ],
        features="model.get_image_features",
        blank={
            "pixel_values": torch.ones(1, side**2, width),
            "image_position_ids": torch.cartesian_prod(torch.arange(side), torch.arange(side))[None],
        },
        projector="model.embed_vision",
        uniform_dims=2,
    )


def _audio_tower(config: Any) -> Tower:
    mels = config.audio_config.subsampling_conv_channels[0]  # The stock model takes the one for the other.

    def count(features: Tensor, mask: Tensor) -> int:
        if mask.dim() != 2 or features.shape != (*mask.shape, mels):
            raise ValueError(
                f"the features must be [clips, frames, {mels}] and the mask [clips, frames], "
                f"got shapes {list(features.shape)} and {list(mask.shape)}"
            )
        return int(mask[:, ::_FRAMES_PER_TOKEN].sum())

    frames = Rows(1, pad_dim=1)
    tokens = Rows(1, pad_dim=1, width=lambda width: -(-width // _FRAMES_PER_TOKEN))
    return Tower(
        encoder="model.audio_tower",
        spec=EncoderSpec(
            inputs={"input_features": frames, "attention_mask": frames},
            sizes=lambda arguments: arguments["attention_mask"].sum(1),
            outputs={"last_hidden_state": tokens, "attention_mask": tokens},
            blank=_FRAMES_PER_TOKEN,
        ),
        modalities=[
            Modality("input_features", sizes="input_features_mask", token_id=config.audio_token_id, count=count)
        ],
        features="model.get_audio_features",
        blank={
            "input_features": torch.ones(1, _FRAMES_PER_TOKEN, mels),
            "input_features_mask": torch.ones(1, _FRAMES_PER_TOKEN, dtype=torch.bool),
        },
        projector="model.embed_audio",
    )
