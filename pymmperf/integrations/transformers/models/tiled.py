"""InternVL, LLaVA and SmolVLM: encoders that take tiles of one size, with a projector after them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower
from pymmperf.ops.checks import check_tensor

# These models take any decoder. The ones here are known to mix tokens in attention alone.
_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
_FEATURE_OPTIONS = ("vision_feature_layer", "vision_feature_select_strategy")


def internvl(config: Any) -> ModelFamily:
    vision, takes_last = config.vision_config, config.vision_feature_layer == -1

    def count(pixels: Tensor, _sizes: None) -> int:
        return len(pixels) * int(_patches(pixels, vision) * config.downsample_ratio**2)

    def check(inputs: Mapping[str, Any]) -> None:
        if (layer := inputs.get("vision_feature_layer")) is not None and (layer == -1) != takes_last:
            raise ValueError(
                f"vision_feature_layer={layer} reads another output of the encoder than the config's "
                f"{config.vision_feature_layer}; set it in the config before patch_model"
            )

    skipped = [*(f"encoder.layer.{index}" for index in _layers_after_features(config)), "layernorm"]
    tower = Tower(
        encoder="model.vision_tower",
        spec=EncoderSpec(
            inputs={"pixel_values": Rows()}, outputs={"last_hidden_state" if takes_last else "hidden_states": Rows()}
        ),
        modalities=[Modality("pixel_values", token_id=config.image_token_id, count=count, item_sizes=_tile_sizes)],
        features="model.get_image_features",
        blank={"pixel_values": _dummy_tile(vision)},
        projector="model.multi_modal_projector",
        options=_FEATURE_OPTIONS,
        uniform_dims=3,
        unused=[] if takes_last else [f"model.vision_tower.{path}" for path in skipped],
    )
    return _family(config, "model.language_model", [tower], check=check)


def llava(config: Any) -> ModelFamily:
    vision = config.vision_config
    if vision.model_type not in ("clip_vision_model", "siglip_vision_model"):  # Pixtral's joins its images.
        return _family(config, "model.language_model", [])

    def count(pixels: Tensor, _sizes: None) -> int:
        if (patches := _patches(pixels, vision)) != (vision.image_size // vision.patch_size) ** 2:
            raise ValueError(f"the tiles must be {vision.image_size} pixels a side, got shape {list(pixels.shape)}")
        has_class_token = vision.model_type == "clip_vision_model"
        return len(pixels) * (patches + has_class_token - (config.vision_feature_select_strategy == "default"))

    def check(inputs: Mapping[str, Any]) -> None:
        if inputs.get("vision_feature_select_strategy") not in (None, config.vision_feature_select_strategy):
            raise ValueError("vision_feature_select_strategy differs from the config's; set it there instead")

    skipped = [*(f"encoder.layers.{index}" for index in _layers_after_features(config)), "post_layernorm"]
    if vision.model_type == "siglip_vision_model" and getattr(vision, "vision_use_head", True):
        skipped.append("head")
    tower = Tower(
        encoder="model.vision_tower",
        spec=EncoderSpec(inputs={"pixel_values": Rows()}, outputs={"hidden_states": Rows()}),
        modalities=[Modality("pixel_values", token_id=config.image_token_id, count=count, item_sizes=_tile_sizes)],
        features="model.get_image_features",
        blank={"pixel_values": _dummy_tile(vision)},
        projector="model.multi_modal_projector",
        options=(*_FEATURE_OPTIONS, "output_hidden_states"),
        uniform_dims=3,
        unused=[f"model.vision_tower.{path}" for path in skipped],
    )
    return _family(config, "model.language_model", [tower], check=check)


def smolvlm(config: Any) -> ModelFamily:
    vision = config.vision_config

    def count(pixels: Tensor, _sizes: None) -> int:
        if pixels.dim() != 5:
            raise ValueError(f"the pixels must be [samples, slots, channels, height, width], got {list(pixels.shape)}")
        tiles = pixels.flatten(0, 1)
        filled = int(tiles.flatten(1).any(1).sum())  # Zeros pad the samples that have fewer tiles.
        return filled * (_patches(tiles, vision) // config.scale_factor**2)

    def check(inputs: Mapping[str, Any]) -> None:
        pixels, mask = inputs.get("pixel_values"), inputs.get("pixel_attention_mask")
        if mask is None or not isinstance(pixels, Tensor) or pixels.dim() != 5 or pixels.numel() == 0:
            return
        check_tensor("pixel_attention_mask", mask)
        if list(mask.shape) != (expected := [*pixels.shape[:2], *pixels.shape[3:]]):
            raise ValueError(f"pixel_attention_mask must have shape {expected}, got {list(mask.shape)}")

    tower = Tower(
        encoder="model.vision_model",
        spec=EncoderSpec(
            inputs={"pixel_values": Rows(), "patch_attention_mask": Rows()}, outputs={"last_hidden_state": Rows()}
        ),
        modalities=[Modality("pixel_values", token_id=config.image_token_id, count=count)],
        features="model.get_image_features",
        blank={"pixel_values": _dummy_tile(vision)[None]},
        projector="model.connector",
        uniform_dims=3,
    )
    return _family(config, "model.text_model", [tower], check=check)


def _family(config: Any, decoder: str, towers: list[Tower], **more: Any) -> ModelFamily:
    is_plain = config.text_config.model_type in _PLAIN_DECODERS
    return ModelFamily(
        decoder=decoder,
        towers=towers,
        trust_head=True,
        context_parallel=is_plain,
        balance_tokens=is_plain,
        relative_positions=is_plain,
        **more,
    )


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _tile_sizes(tiles: Tensor, _sizes: None) -> list[int]:
    return [1] * len(tiles)


def _dummy_tile(vision: Any) -> Tensor:
    return torch.ones(1, vision.num_channels, *_pair(vision.image_size))


def _patches(tiles: Tensor, vision: Any) -> int:
    """Of one tile."""
    if tiles.dim() != 4 or tiles.shape[1] != vision.num_channels:
        raise ValueError(f"a tile must be [{vision.num_channels}, height, width], got shape {list(tiles.shape[1:])}")
    return math.prod(side // patch for side, patch in zip(tiles.shape[2:], _pair(vision.patch_size), strict=True))


def _layers_after_features(config: Any) -> range:
    """Hidden state k is the input of layer k."""
    depth, chosen = config.vision_config.num_hidden_layers, config.vision_feature_layer
    return range(max(index % (depth + 1) for index in ([chosen] if isinstance(chosen, int) else chosen)), depth)
