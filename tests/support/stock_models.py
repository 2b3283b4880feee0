"""A tiny model of every family, and batches for it."""

import copy
import inspect
from functools import cache

import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support import tiny_qwen
from tests.support.tiny_qwen import IMAGE, VIDEO, VOCABULARY

AUDIO, AUDIO_START, VISION_START, WORDS, MELS = 99, 96, 95, 90, 4
VIDEO_START, VIDEO_END = 93, 94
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
# Each token takes both experts, so that rounding cannot change a router's choice.
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True}
_HYBRID = {**_MROPE, "head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1}
_HYBRID |= {"linear_num_value_heads": 2, "rms_norm_eps": 0.01}  # Else the norm of a tiny head magnifies rounding.
_HYBRID_MOE = {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 8}
_INTERPOLATED = {**_MERGED, "num_position_embeddings": 16}
_DEEPSTACK = {**_INTERPOLATED, "deepstack_visual_indexes": [0, 1]}
_DEEPSTACK_MOE = {"text_config": {**_MROPE, **_EXPERTS, "head_dim": 8}, "vision_config": _DEEPSTACK, **_TOKENS}
_OMNI3_AUDIO = {**_OMNI["audio_config"], "n_window": 50, "n_window_infer": 200, "downsample_hidden_size": 2}
_GLM = {"text_config": _MROPE, "vision_config": {**_MERGED, "image_size": 8, "temporal_patch_size": 2}, **_TOKENS}
_GLM |= {"video_start_token_id": VIDEO_START, "video_end_token_id": VIDEO_END}
_GLM_MOE = {**_MROPE, "head_dim": 16, "moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 2}
_SIGLIP = {**_TILES, "vision_use_head": False}
_GEMMA4 = {**_GEMMA, "num_hidden_layers": 4, "layer_types": _GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4 |= {"global_head_dim": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4 |= {"use_bidirectional_attention": "vision", "pad_token_id": 0, "rms_norm_eps": 0.01, "initializer_range": 0.1}
_GEMMA4_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4, "patch_size": 2}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pooling_kernel_size": 2}
_GEMMA4_VISION |= {"position_embedding_size": 8, "initializer_range": 0.2}
_GEMMA4_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
_GEMMA4_AUDIO |= {"subsampling_conv_channels": [MELS, 4], "initializer_range": 0.2}
_ANYRES = {"image_grid_pinpoints": [[8, 8], [8, 16], [16, 8]]}
_PIXTRAL = {"model_type": "pixtral", "head_dim": 4, "image_size": 48}
_CONFIGS = {
    "qwen2_vl": (
        "Qwen2VLForConditionalGeneration",
        {"text_config": _MROPE, "vision_config": {**_PATCHES, "embed_dim": 16, "hidden_size": 24}, **_TOKENS},
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": _MROPE, "vision_config": _OMNI["vision_config"], **_TOKENS},
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": {**_MROPE, "head_dim": 8},
            "vision_config": _DEEPSTACK,
            **_TOKENS,
        },
    ),
    "omni": ("Qwen2_5OmniThinkerForConditionalGeneration", _OMNI),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", _DEEPSTACK_MOE),
    "omni3": (
        "Qwen3OmniMoeThinkerForConditionalGeneration",
        {**_DEEPSTACK_MOE, "audio_config": _OMNI3_AUDIO, "audio_token_id": AUDIO, "audio_start_token_id": AUDIO_START},
    ),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {"text_config": _HYBRID, "vision_config": _INTERPOLATED, **_TOKENS}),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _HYBRID_MOE, "vision_config": _INTERPOLATED, **_TOKENS},
    ),
    "glm4v": ("Glm4vForConditionalGeneration", _GLM),
    "glm4v_moe": ("Glm4vMoeForConditionalGeneration", {**_GLM, "text_config": _GLM_MOE}),
    "gemma3_vl": (  # An image is longer than the window.
        "Gemma3ForConditionalGeneration",
        {"text_config": _GEMMA, "vision_config": _SIGLIP, "mm_tokens_per_image": 16, "image_token_index": IMAGE},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {"text_config": _GEMMA4, "vision_config": _GEMMA4_VISION, "audio_config": _GEMMA4_AUDIO}
        | {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO, "initializer_range": 0.2},
    ),
    "internvl": ("InternVLForConditionalGeneration", _tiled("qwen2")),
    "internvl_inner": ("InternVLForConditionalGeneration", _tiled("qwen2", vision_feature_layer=-2)),
    "llava": ("LlavaForConditionalGeneration", _tiled("llama")),
    "llava_siglip": (
        "LlavaForConditionalGeneration",
        _tiled(
            "llama",
            {"model_type": "siglip_vision_model"},
            vision_feature_layer=[-1, 1],
            vision_feature_select_strategy="full",
        ),
    ),
    "llava_next": ("LlavaNextForConditionalGeneration", _tiled("mistral", **_ANYRES)),
    "onevision": (
        "LlavaOnevisionForConditionalGeneration",
        _tiled("qwen2", {"model_type": "siglip_vision_model"}, video_token_id=VIDEO, **_ANYRES),
    ),
    "mistral3": ("Mistral3ForConditionalGeneration", _tiled("mistral", _PIXTRAL)),
    "smolvlm": ("SmolVLMForConditionalGeneration", _tiled("llama", scale_factor=2, pad_token_id=0)),
    "idefics3": ("Idefics3ForConditionalGeneration", _tiled("llama", scale_factor=2, pad_token_id=0)),
    "llama": ("LlamaForCausalLM", _TEXT),
    "mistral": ("MistralForCausalLM", {**_TEXT, "sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", _TEXT),
    "qwen3": ("Qwen3ForCausalLM", {**_TEXT, "head_dim": 8}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**_TEXT, **_EXPERTS}),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _HYBRID),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _HYBRID_MOE),
    "gemma": ("GemmaForCausalLM", {**_TEXT, "head_dim": 8}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_GEMMA, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    ),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
}
# name: (the class, its config), for the classes that the installed release has.
MODELS = {
    name: (getattr(transformers, kind), config)
    for name, (kind, config) in _CONFIGS.items()
    if hasattr(transformers, kind)
}
QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "omni")
TOKENS_PER_TILE = {"internvl": 4, "internvl_inner": 4, "llava": 16, "llava_siglip": 16, "smolvlm": 4, "idefics3": 4}
TOKENS_PER_TILE |= {"gemma3_vl": 16}
_GLM_VL = ("glm4v", "glm4v_moe")
_TIME_STAMPED = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", *_GLM_VL)  # Text lies between a video's slices.
_WITH_GRIDS = {*QWEN_VL, *_TIME_STAMPED, "omni3"}
MULTIMODAL = tuple(name for name, (_, config) in MODELS.items() if "vision_config" in config)
RECURRENT = tuple(name for name in MODELS if name.startswith("qwen3_5"))
TEXT_ONLY = tuple(name for name in MODELS if name not in MULTIMODAL)
# The frames and the tokens of each clip, the longest first.
_CLIPS = {"omni": [(21, 5), (8, 2), (13, 3), (6, 1)], "omni3": [(210, 28), (100, 13), (131, 17), (108, 14)]}


@cache
def _built(name, changes):
    torch.manual_seed(0)
    kind, config = MODELS[name]
    model = kind(kind.config_class(**copy.deepcopy(config) | dict(changes))).train()
    if name == "gemma3_vl":  # It starts at zero, which would hide the encoder.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    return model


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
    if name in _CLIPS and clips:
        frames, tokens = torch.tensor(_CLIPS[name][:clips]).T
        for count in tokens.tolist():
            ids += [AUDIO_START] + [AUDIO] * count + text(2)
        width = _CLIPS[name][0][0] + 3
        batch["input_features"] = normal(clips, MELS, width)
        batch["feature_attention_mask"] = (torch.arange(width) < frames[:, None]).int()
    if name == "gemma4":
        runs, batch = _gemma4_media(normal, images, videos, clips)
        ids += [token for run in runs for token in run + text(1)]
    if name in ("llava_next", "onevision", "mistral3"):
        runs, batch = _sized_media(name, normal, images + videos * (name != "onevision"), videos)
        ids += [token for run in runs for token in run + text(1)]
    if name in _GLM_VL and videos:
        images = 0  # The stock model cannot take both in one batch.
    kinds = (
        (IMAGE, [(1, 6, 4), (1, 2, 4), (1, 4, 8), (1, 2, 2)][:images], "pixel_values", "image_grid_thw"),
        (VIDEO, [(3, 4, 4), (2, 2, 4)][:videos], "pixel_values_videos", "video_grid_thw"),
    )
    for token, grids, pixels_name, grid_name in kinds if name in _WITH_GRIDS else ():
        for t, h, w in grids:
            is_framed = name in _GLM_VL and token == VIDEO
            ids += [VIDEO_START] * is_framed
            for slices in [1] * t if name in _TIME_STAMPED else [t]:
                ids += [VISION_START] + [token] * (slices * h * w // 4) + text(2)
            ids += [VIDEO_END] * is_framed
        if grids:
            batch[grid_name] = torch.tensor(grids)
            batch[pixels_name] = normal(int(batch[grid_name].prod(1).sum()), tiny_qwen.PATCH_WIDTH)
    ids = torch.tensor([ids + text(words)])
    if name in ("omni", "omni3"):
        batch |= {"attention_mask": torch.ones_like(ids)} | (
            {"video_second_per_grid": torch.ones(videos)} if videos else {}
        )
    elif name == "gemma3_vl":
        batch["token_type_ids"] = (ids == IMAGE).long()
    elif name == "gemma4" or (name in _WITH_GRIDS and not IS_4):
        batch["mm_token_type_ids"] = ((ids == IMAGE) + 2 * (ids == VIDEO)).int()
    if name in _GLM_VL:
        ids = ids.masked_fill(ids == VIDEO, IMAGE)
    return {**batch, "input_ids": ids, "labels": ids.masked_fill(ids >= WORDS, -100)}


def _sized_media(name, normal, images, videos):
    """Return each item's placeholders, and the batch's fields, for the models that take `image_sizes`."""
    sizes, batch = [(8, 16), (16, 4), (8, 8), (12, 8)][:images], {}
    if name == "mistral3":
        counts, shape = [height * width // 16 for height, width in sizes], (3, *map(max, zip(*sizes, strict=True)))
    else:  # An overview has 16 tokens. The grid loses its padding, and gains a token after each row.
        counts, shape = [16 + 4 * 9, 16 + 8 * 3, 16 + 4 * 5, 16 + 6 * 5][:images], (3, 3, 8, 8)
    if name == "onevision" and images:  # Several images of one sample get only their overviews.
        counts, batch["batch_num_images"] = [17] * images if images > 1 else counts, torch.tensor([images])
    runs = [[IMAGE] * count for count in counts]
    if images:
        batch |= {"pixel_values": normal(images, *shape), "image_sizes": torch.tensor(sizes)}
    if name == "onevision" and videos:
        runs += [[VIDEO] * (3 * 4 + 1)] * videos
        batch["pixel_values_videos"] = normal(videos, 3, 3, 8, 8)
    return runs, batch


def _gemma4_media(normal, images, videos, clips):
    """Return each item's placeholders, and the batch's fields."""
    runs, batch = [], {}
    kinds = (IMAGE, [(6, 4), (2, 4), (4, 8), (2, 2)][:images], "pixel_values", "image_position_ids")
    for token, grids, pixels, positions in (
        kinds,
        (VIDEO, [(4, 4)] * 2 * videos, "pixel_values_videos", "video_position_ids"),
    ):
        if grids:
            runs += [[token] * (height * width // 4) for height, width in grids]
            batch[pixels], batch[positions] = normal(len(grids), 32, 12), torch.full((len(grids), 32, 2), -1)
            for own, grid in zip(batch[positions], grids, strict=True):
                own[: grid[0] * grid[1]] = torch.cartesian_prod(*map(torch.arange, grid))
    if videos and "num_frames_per_video" in inspect.signature(MODELS["gemma4"][0].forward).parameters:
        batch["num_frames_per_video"] = torch.full((videos,), 2)
    elif videos:
        batch |= {key: batch[key].unflatten(0, (videos, 2)) for key in ("pixel_values_videos", "video_position_ids")}
    if clips:
        frames, width = torch.tensor([9, 21, 14, 6][:clips]), 10 if clips == 1 else 23
        runs += [[AUDIO] * -(-length // 4) for length in frames.tolist()]
        batch["input_features"] = normal(clips, width, MELS)
        batch["input_features_mask"] = torch.arange(width) < frames[:, None]
    return runs, batch


def shard_by_block(model, **options):
    """Every block, encoder, projector and merger is a unit, as are an embedding and a head that are not tied."""
    names = ("visual", "audio_tower", "vision_tower", "vision_model", "multi_modal_projector", "connector", "merger")
    names += ("embed_vision", "embed_audio", "text_model")
    if not getattr(model.config.get_text_config(), "output_router_logits", False):
        names += ("language_model",)  # As a unit, the stock decoder no longer records its routers' logits.
    reads_layers = model.config.model_type in ("llava_next", "llava_onevision", "mistral3")
    if reads_layers or getattr(model.config, "vision_feature_layer", -1) != -1:
        names = set(names) - {"vision_tower"}  # As a unit, the stock encoder no longer records its hidden states.
    units = []
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in names:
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


ADAPTED_HEADS = {
    "lora": lambda model: with_lora(model, "q_proj", "lm_head"),
    "lora alone": lambda model: with_lora(model, "lm_head"),
    "copy": lambda model: with_lora(model, "q_proj", modules_to_save=["lm_head"]),
}


def tensor_parallel(model, mesh):
    layers = "model.layers" if hasattr(model.model, "layers") else "model.language_model.layers"
    plan = {f"{layers}.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"{layers}.*.mlp.down_proj": RowwiseParallel(), "lm_head": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, mesh, plan)
