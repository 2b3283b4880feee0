"""The Qwen3-Omni thinker: Qwen3-VL-MoE with an audio encoder that convolves clips in chunks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils.versions import omni3_attends_across_clips
from pymmperf.balance.costs import CostModel
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower
from pymmperf.integrations.transformers.models.qwen import check_clips
from pymmperf.integrations.transformers.models.qwen3_vl_moe import qwen3_vl_moe

_PRECOMPUTED = ("padded_feature", "chunk_lengths", "valid_indices", "cu_seqlens", "max_seqlen")
_FRAMES_PER_TOKEN = 8  # Three convolutions halve a chunk's length.


def qwen3_omni_thinker(config: Any) -> ModelFamily:
    vision = qwen3_vl_moe(config)
    return replace(vision, towers=[_audio_tower(config), *vision.towers], check=None)


def _audio_tower(config: Any) -> Tower:
    audio = config.audio_config
    mels, chunk = audio.num_mel_bins, 2 * audio.n_window

    def tokens(frames: Any) -> Any:
        return frames // chunk * -(-chunk // _FRAMES_PER_TOKEN) - (-(frames % chunk) // _FRAMES_PER_TOKEN)

    def count(features: Tensor, mask: Tensor) -> int:
        check_clips(features, mask, mels)
        return int(tokens(mask.sum(1)).sum())

    def can_move(_features: Tensor, mask: Tensor) -> bool:
        """Chunks are padded to the longest in the call, and the convolutions read that padding."""
        return bool((mask.sum(1) >= chunk).all()) and not omni3_attends_across_clips(audio)

    layers = CostModel.of_transformer(
        width=audio.d_model,
        depth=audio.encoder_layers,
        mlp_width=audio.encoder_ffn_dim,
        window=tokens(audio.n_window_infer),
    )
    return Tower(
        encoder="model.audio_tower",
        spec=EncoderSpec(
            inputs={"input_features": Rows(dim=1)},
            sizes="feature_lens",
            outputs={"last_hidden_state": Rows(tokens)},
            cost=lambda frames: layers(tokens(frames)),
            derived=dict.fromkeys(_PRECOMPUTED),
            blank=_FRAMES_PER_TOKEN,
        ),
        modalities=[
            Modality(
                "input_features",
                sizes="feature_attention_mask",
                token_id=config.audio_token_id,
                count=count,
                item_sizes=lambda _features, mask: mask.sum(1),
                can_move=can_move,
            )
        ],
        features="model.get_audio_features",
        blank={
            "input_features": torch.ones(1, mels, _FRAMES_PER_TOKEN),
            "feature_attention_mask": torch.ones(1, _FRAMES_PER_TOKEN, dtype=torch.int64),
        },
    )
