"""A narrow Qwen2.5-VL with the real vocabulary, whose head is half of the work, and unpadded batches for it."""

import math
from typing import Any

import numpy as np
import torch
from transformers import Qwen2_5_VLConfig

TOKENS, IMAGES_PER_RANK, MASKED_SHARE = 256, 3, 0.7


def small_config() -> Qwen2_5_VLConfig:
    """The real vocabulary, patch size and attention windows, on narrow layers."""
    return Qwen2_5_VLConfig(
        text_config={
            "vocab_size": 151_936,
            "hidden_size": 128,
            "intermediate_size": 2048,
            "num_hidden_layers": 12,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "use_cache": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
        },
        vision_config={
            "depth": 8,
            "hidden_size": 256,
            "intermediate_size": 768,
            "num_heads": 4,
            "out_hidden_size": 128,
            "fullatt_block_indexes": [3, 7],
        },
        tie_word_embeddings=True,
    )


def make_batch(
    config: Qwen2_5_VLConfig, step: int, rank: int, cells: np.ndarray | None = None
) -> dict[str, torch.Tensor]:
    """One packed sample: a masked prompt that holds images, then an answer.

    `cells` has each image's height and width in tokens. By default they are log-normal.
    """
    random, prompt = np.random.default_rng([step, rank]), round(MASKED_SHARE * TOKENS)
    while cells is None or cells.prod(1).sum() + IMAGES_PER_RANK >= prompt:
        sides = random.lognormal(math.log(5), 0.5, (IMAGES_PER_RANK, 1)) * random.uniform(
            0.8, 1.25, (IMAGES_PER_RANK, 2)
        )
        cells = sides.round().clip(min=1).astype(np.int64)
    ids = torch.from_numpy(random.zipf(1.2, TOKENS) % 150_000)  # Word-like frequencies, so there is something to learn.
    start = 1
    for image_tokens in cells.prod(1).tolist():
        ids[start : start + image_tokens] = config.image_token_id
        start += image_tokens + 1
    vision = config.vision_config
    grid = torch.from_numpy(np.column_stack([np.ones(len(cells), np.int64), cells * vision.spatial_merge_size]))
    pixels_shape = int(grid.prod(1).sum()), vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": ids[None],
        "mm_token_type_ids": (ids == config.image_token_id).int()[None],
        "labels": ids.masked_fill(torch.arange(TOKENS) < prompt, -100)[None],
        "pixel_values": torch.from_numpy(random.standard_normal(pixels_shape, dtype=np.float32)),
        "image_grid_thw": grid,
    }


def arithmetic_shares(model: Any, patches: float) -> dict[str, float]:
    """Of the stock step's multiply-adds in linear layers; attention adds a little to encoder and decoder."""

    def weights(module: torch.nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if parameter.dim() > 1)

    visual = model.model.visual
    work = {
        "encoder": patches * (weights(visual) - weights(visual.merger) * (1 - 1 / visual.spatial_merge_unit)),
        "decoder": TOKENS * weights(model.model.language_model.layers),
        "head": TOKENS * weights(model.lm_head),
    }
    return {part: amount / sum(work.values()) for part, amount in work.items()}
