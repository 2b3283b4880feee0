"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and the Qwen2.5-Omni thinker: encoders that take images and clips of any size."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils.versions import rope_reads_token_types
from pymmperf.balance.costs import CostModel
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower

# A collator may precompute these from its own items, so they do not fit the items that are assigned to a rank.
_PRECOMPUTED_VISION = (
    *("position_ids", "cu_seqlens", "max_seqlen", "window_index", "cu_window_seqlens", "max_window_seqlen"),
    *("interp_indices", "interp_weights"),
)
_PRECOMPUTED_AUDIO = ("padded_feature", "chunk_lengths", "valid_indices", "pool_indices", "cu_seqlens", "max_seqlen")
_SHORTEST_CLIP = 4

_family = partial(
    ModelFamily,
    decoder="model.language_model",
    trust_head=True,
    context_parallel=True,
    balance_tokens=True,
    relative_positions=True,
    position_axes=3,
    hides_text_positions=True,
)


def qwen2_vl(config: Any) -> ModelFamily:
    return _family(towers=[_vision_tower(config)], check=_check_token_types)


def qwen2_5_vl(config: Any) -> ModelFamily:
    return _family(towers=[_vision_tower(config)])


def qwen3_vl(config: Any) -> ModelFamily:
    return _family(
        towers=[_vision_tower(config)],
        marked_rows={"deepstack_visual_embeds": "visual_pos_masks"},
        marked_layers=len(config.vision_config.deepstack_visual_indexes),
        hides_text_positions=False,
        check=_check_token_types,
    )


def omni_thinker(config: Any) -> ModelFamily:
    return _family(towers=[_audio_tower(config), _vision_tower(config)])


def patch_width(config: Any) -> int:
    """From the encoder's `vision_config`."""
    return int(config.in_channels * config.temporal_patch_size * config.patch_size**2)


def describe_vision_encoder(config: Any) -> EncoderSpec:
    # Qwen2-VL calls its width embed_dim, and that of its output hidden_size.
    width, merge = getattr(config, "embed_dim", config.hidden_size), config.spatial_merge_size
    deepstack = len(getattr(config, "deepstack_visual_indexes", ()))
    merger = width * (merge**2 * width + getattr(config, "out_hidden_size", config.hidden_size))
    merged = Rows(lambda grid: grid.prod(1) // merge**2)
    return EncoderSpec(
        inputs={"hidden_states": Rows()},
        sizes="grid_thw",
        outputs={"pooler_output": merged, **({"deepstack_features": merged} if deepstack else {})},
        cost=CostModel.from_config(config, extra_per_row=patch_width(config) * width + (1 + deepstack) * merger),
        derived=dict.fromkeys(_PRECOMPUTED_VISION),
        multiple_of=(1, merge, merge),
        split_slices=True,
    )


def _vision_tower(config: Any) -> Tower:
    merge, width = config.vision_config.spatial_merge_size, patch_width(config.vision_config)

    def count(pixels: Tensor, grid: Tensor) -> int:
        if grid.dim() != 2 or grid.shape[1] != 3:
            raise ValueError(f"the grid must be [items, 3], got shape {list(grid.shape)}")
        if pixels.numel() != (patches := int(grid.prod(1).sum())) * width:
            raise ValueError(f"the pixels have shape {list(pixels.shape)}, but the grid describes {[patches, width]}")
        return patches // merge**2

    modality = partial(Modality, count=count, item_sizes=lambda _pixels, grid: grid)
    return Tower(
        encoder="model.visual",
        spec=describe_vision_encoder(config.vision_config),
        modalities=[
            modality("pixel_values", sizes="image_grid_thw", token_id=config.image_token_id),
            modality("pixel_values_videos", sizes="video_grid_thw", token_id=config.video_token_id),
        ],
        features="model.get_image_features",
        blank={"pixel_values": torch.ones(merge**2, width), "image_grid_thw": torch.tensor([[1, merge, merge]])},
    )


def _audio_tokens(frames: Tensor) -> Tensor:
    return (frames + 1) // 4


def check_clips(features: Tensor, mask: Tensor, mels: int) -> None:
    if mask.dim() != 2 or features.shape != (len(mask), mels, mask.shape[1]):
        raise ValueError(
            f"the features must be [clips, {mels}, frames] and the mask [clips, frames], "
            f"got shapes {list(features.shape)} and {list(mask.shape)}"
        )


def _audio_tower(config: Any) -> Tower:
    mels = config.audio_config.num_mel_bins

    def count(features: Tensor, mask: Tensor) -> int:
        check_clips(features, mask, mels)
        return int(_audio_tokens(mask.sum(1)).sum())

    return Tower(
        encoder="model.audio_tower",
        spec=EncoderSpec(
            inputs={"input_features": Rows(dim=1)},
            sizes="feature_lens",
            outputs={"last_hidden_state": Rows(_audio_tokens)},
            cost=CostModel.from_config(config.audio_config),
            derived={"aftercnn_lens": lambda frames: (frames + 1) // 2, **dict.fromkeys(_PRECOMPUTED_AUDIO)},
            blank=_SHORTEST_CLIP,
        ),
        modalities=[
            Modality(
                "input_features",
                sizes="feature_attention_mask",
                token_id=config.audio_token_id,
                count=count,
                item_sizes=lambda _features, mask: mask.sum(1),
            )
        ],
        features="model.get_audio_features",
        blank={
            "input_features": torch.ones(1, mels, _SHORTEST_CLIP),
            "feature_attention_mask": torch.ones(1, _SHORTEST_CLIP, dtype=torch.int64),
        },
        unused=["model.audio_tower.audio_bos_eos_token"],
    )


def _check_token_types(inputs: Mapping[str, Any]) -> None:
    given = {name for name, value in inputs.items() if value is not None}
    has_grids = any(inputs[name].numel() for name in given & {"image_grid_thw", "video_grid_thw"})
    has_positions = given & {"mm_token_type_ids", "position_ids"}
    if has_grids and "input_ids" in given and not has_positions and rope_reads_token_types():
        raise ValueError("the batch has images or videos, so M-RoPE needs the processor's mm_token_type_ids")
