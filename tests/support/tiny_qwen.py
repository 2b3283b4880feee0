"""A tiny Qwen2.5-VL and batches for it."""

import torch
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

IMAGE, VIDEO, VOCABULARY, PATCH_WIDTH = 97, 98, 101, 24


def tiny_model(tied=False):
    torch.manual_seed(0)
    config = Qwen2_5_VLConfig(
        text_config={
            "vocab_size": VOCABULARY,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "initializer_range": 0.2,
            "bos_token_id": None,
            "eos_token_id": None,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]},
        },
        vision_config={
            "depth": 2,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_heads": 2,
            "out_hidden_size": 32,
            "patch_size": 2,
            "window_size": 8,
            "fullatt_block_indexes": [1],
            "initializer_range": 0.2,
        },
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        tie_word_embeddings=tied,
    )
    return Qwen2_5_VLForConditionalGeneration(config).train()


def make_batch(seed, images=(), videos=()):
    """One sample: each (t, h, w) grid's tokens with some text after them. Only the text has labels."""
    generator = torch.Generator().manual_seed(seed)
    pieces, batch = [torch.randint(IMAGE, (3 + seed % 3,), generator=generator)], {}
    modalities = (
        (IMAGE, images, "pixel_values", "image_grid_thw"),
        (VIDEO, videos, "pixel_values_videos", "video_grid_thw"),
    )
    for token, grids, pixels_name, grid_name in modalities:
        for t, h, w in grids:
            pieces += [torch.full((t * h * w // 4,), token), torch.randint(IMAGE, (2,), generator=generator)]
        if grids:
            batch[grid_name] = torch.tensor(grids)
            batch[pixels_name] = torch.randn(int(batch[grid_name].prod(1).sum()), PATCH_WIDTH, generator=generator)
    ids = torch.cat(pieces)[None]
    types = ((ids == IMAGE) + 2 * (ids == VIDEO)).int()
    return {**batch, "input_ids": ids, "mm_token_type_ids": types, "labels": ids.masked_fill(types > 0, -100)}
