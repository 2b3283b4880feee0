"""A tiny model of every family, and batches for it."""

import copy
from functools import cache

import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support import tiny_qwen
from tests.support.tiny_qwen import IMAGE, VIDEO, VOCABULARY

AUDIO, AUDIO_START, VISION_START, WORDS, MELS = 99, 96, 95, 90, 4
IS_4 = transformers.__version__.startswith("4.")  # Only in `make test-older`.

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,  # Two ranks then get groups of unequal size.
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_MROPE = {**_TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
if IS_4:
    _MROPE["rope_scaling"] = _MROPE.pop("rope_parameters")
_PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 2, "initializer_range": 0.2}
_MERGED = {**_PATCHES, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 24}
_TILES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILES |= {"image_size": 8, "patch_size": 2, "initializer_range": 0.2}
_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": VISION_START}


def _tiled(decoder, vision=None, **more):
    text = {**_TEXT, "model_type": decoder}
    return {"text_config": text, "vision_config": _TILES | (vision or {}), "image_token_id": IMAGE, **more}


_GEMMA = {**_TEXT, "head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA |= {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}
_OMNI = {
    "text_config": _MROPE,
    "vision_config": {**_MERGED, "window_size": 8, "fullatt_block_indexes": [1]},
    "audio_config": {"num_mel_bins": MELS, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    | {"d_model": 8, "n_window": 4, "output_dim": 24, "initializer_range": 0.2},
    "image_token_index": IMAGE,
    "video_token_index": VIDEO,
    "audio_token_index": AUDIO,
    "audio_start_token_id": AUDIO_START,
    "vision_start_token_id": VISION_START,
}
# name: (the class, its config)
MODELS = {
    "qwen2_vl": (
        transformers.Qwen2VLForConditionalGeneration,
        {"text_config": _MROPE, "vision_config": {**_PATCHES, "embed_dim": 16, "hidden_size": 24}, **_TOKENS},
    ),
    "qwen2_5_vl": (
        transformers.Qwen2_5_VLForConditionalGeneration,
        {"text_config": _MROPE, "vision_config": _OMNI["vision_config"], **_TOKENS},
    ),
    "qwen3_vl": (
        transformers.Qwen3VLForConditionalGeneration,
        {
            "text_config": {**_MROPE, "head_dim": 8},
            "vision_config": {**_MERGED, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
            **_TOKENS,
        },
    ),
    "omni": (transformers.Qwen2_5OmniThinkerForConditionalGeneration, _OMNI),
    "internvl": (transformers.InternVLForConditionalGeneration, _tiled("qwen2")),
    "internvl_inner": (transformers.InternVLForConditionalGeneration, _tiled("qwen2", vision_feature_layer=-2)),
    "llava": (transformers.LlavaForConditionalGeneration, _tiled("llama")),
    "llava_siglip": (
        transformers.LlavaForConditionalGeneration,
        _tiled(
            "llama",
            {"model_type": "siglip_vision_model"},
            vision_feature_layer=[-1, 1],
            vision_feature_select_strategy="full",
        ),
    ),
    "smolvlm": (transformers.SmolVLMForConditionalGeneration, _tiled("llama", scale_factor=2, pad_token_id=0)),
    "idefics3": (transformers.Idefics3ForConditionalGeneration, _tiled("llama", scale_factor=2, pad_token_id=0)),
    "llama": (transformers.LlamaForCausalLM, _TEXT),
    "mistral": (transformers.MistralForCausalLM, {**_TEXT, "sliding_window": 4}),
    "qwen2": (transformers.Qwen2ForCausalLM, _TEXT),
    "qwen3": (transformers.Qwen3ForCausalLM, {**_TEXT, "head_dim": 8}),
    "qwen3_moe": (
        transformers.Qwen3MoeForCausalLM,
        {**_TEXT, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True},
    ),
    "gemma": (transformers.GemmaForCausalLM, {**_TEXT, "head_dim": 8}),
    "gemma2": (
        transformers.Gemma2ForCausalLM,
        {**_GEMMA, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    ),
    "gemma3": (transformers.Gemma3ForCausalLM, _GEMMA),
}
QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "omni")
TOKENS_PER_TILE = {"internvl": 4, "internvl_inner": 4, "llava": 16, "llava_siglip": 16, "smolvlm": 4, "idefics3": 4}
MULTIMODAL = (*QWEN_VL, *TOKENS_PER_TILE)
TEXT_ONLY = tuple(name for name in MODELS if name not in MULTIMODAL)


@cache
def _built(name, changes):
    torch.manual_seed(0)
    kind, config = MODELS[name]
    return kind(kind.config_class(**copy.deepcopy(config) | dict(changes))).train()


def tiny(name, **changes):
    return copy.deepcopy(_built(name, tuple(changes.items())))


def make_batch(name, seed, images=0, videos=0, clips=0, words=5):
    """One sample with as many of these as the family takes. Only the text has labels."""
    generator = torch.Generator().manual_seed(seed)

    def text(length):
        return torch.randint(WORDS, (length,), generator=generator).tolist()

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    ids, batch = text(1 + seed % 3), {}
    if name in TOKENS_PER_TILE and (tiles := images + videos):
        for _ in range(tiles):
            ids += [IMAGE] * TOKENS_PER_TILE[name] + text(1)
        batch["pixel_values"] = normal(tiles, 3, 8, 8)
        if name in ("smolvlm", "idefics3"):  # With an empty slot, and a first tile that is partly padding.
            batch["pixel_values"] = torch.cat([batch["pixel_values"], torch.zeros(1, 3, 8, 8)])[None]
            batch["pixel_attention_mask"] = torch.ones(1, tiles + 1, 8, 8, dtype=torch.bool)
            batch["pixel_attention_mask"][0, 0, :, 6:] = False
    if name == "omni" and clips:
        frames = torch.tensor([21, 8, 13, 6][:clips])
        for length in frames.tolist():
            ids += [AUDIO_START] + [AUDIO] * ((length + 1) // 4) + text(2)
        batch |= {
            "input_features": normal(clips, MELS, 24),
            "feature_attention_mask": torch.arange(24) < frames[:, None],
        }
        batch["feature_attention_mask"] = batch["feature_attention_mask"].int()
    kinds = (
        (IMAGE, [(1, 6, 4), (1, 2, 4), (1, 4, 8), (1, 2, 2)][:images], "pixel_values", "image_grid_thw"),
        (VIDEO, [(3, 4, 4), (2, 2, 4)][:videos], "pixel_values_videos", "video_grid_thw"),
    )
    for token, grids, pixels_name, grid_name in kinds if name in QWEN_VL else ():
        for t, h, w in grids:
            for slices in [1] * t if name == "qwen3_vl" else [t]:  # Qwen3-VL has time stamps between the slices.
                ids += [VISION_START] + [token] * (slices * h * w // 4) + text(2)
        if grids:
            batch[grid_name] = torch.tensor(grids)
            batch[pixels_name] = normal(int(batch[grid_name].prod(1).sum()), tiny_qwen.PATCH_WIDTH)
    ids = torch.tensor([ids + text(words)])
    if name == "omni":
        batch |= {"attention_mask": torch.ones_like(ids)} | (
            {"video_second_per_grid": torch.ones(videos)} if videos else {}
        )
    elif name in QWEN_VL and not IS_4:
        batch["mm_token_type_ids"] = ((ids == IMAGE) + 2 * (ids == VIDEO)).int()
    return {**batch, "input_ids": ids, "labels": ids.masked_fill(ids >= WORDS, -100)}


def shard_by_block(model, **options):
    """Every block, encoder, projector and merger is a unit, as are an embedding and a head that are not tied."""
    names = ("visual", "audio_tower", "vision_tower", "vision_model", "multi_modal_projector", "connector", "merger")
    if getattr(model.config, "vision_feature_layer", -1) != -1:
        names = set(names) - {"vision_tower"}  # As a unit, the stock encoder no longer records its hidden states.
    units = []
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in (*names, "language_model", "text_model"):
            units.append(module)
        elif isinstance(module, torch.nn.ModuleList):
            units += module
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[0].weight is ends[1].weight:
        units = [unit for unit in units if ends[0] not in unit.modules()]
    else:
        units += ends
    order = {module: index for index, module in enumerate(model.modules())}
    for unit in (*sorted(units, key=order.get, reverse=True), model):
        fully_shard(unit, **options)
    return model


def with_lora(model, *targets, **options):
    from peft import LoraConfig, get_peft_model  # The machines that run tests/cuda may lack it.

    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return get_peft_model(model, config)


def tensor_parallel(model, mesh):
    layers = "model.layers" if hasattr(model.model, "layers") else "model.language_model.layers"
    plan = {f"{layers}.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"{layers}.*.mlp.down_proj": RowwiseParallel(), "lm_head": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, mesh, plan)
