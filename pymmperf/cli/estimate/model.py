"""A model without its weights: its family, its processor, and what a token or a patch costs in it."""

import os
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from pymmperf._utils import versions
from pymmperf.balance.costs import CostModel
from pymmperf.integrations.transformers.attention import attention_modules
from pymmperf.integrations.transformers.family import ModelFamily, Tower, resolve
from pymmperf.integrations.transformers.packed_decoder import sliding_window_of
from pymmperf.integrations.transformers.registry import built_in_names, find_model
from pymmperf.integrations.transformers.releases import without_unsupported

_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Stack(NamedTuple):
    """Transformer blocks, for one token or patch."""

    depth: int
    width: int
    weights: float
    """The multiply-adds of a forward pass, attention aside."""
    saved: float
    """The values that autograd keeps, without checkpointing."""


class Encoder(NamedTuple):
    tower: Tower
    blocks: Stack
    embedding: int
    """The multiply-adds that embed one patch."""
    projector: int
    """Those that follow the blocks, for one feature."""
    attention: CostModel
    """Those of one item's attention."""


class Model(NamedTuple):
    module: Any
    """On the meta device."""
    family: ModelFamily
    refused: dict[str, str]
    """The features that cannot run on the installed transformers, and why."""
    encoder: Encoder | None
    decoder: Stack
    attention: dict[int | None, int]
    """For each window, the multiply-adds of one query with one key in all layers that have it."""
    head: int
    vocabulary: int


def load_config(name: str) -> Any:
    import transformers

    if os.path.exists(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ValueError(f"--model must be a name on the Hugging Face Hub or a folder with a config.json, got {name}")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub's client and transformers raise errors of many types.
        raise ValueError(
            f"cannot load the config of {name}; expected a folder or a name on the Hugging Face Hub, of a model that "
            f"{versions.transformers_release()} has without remote code. {_summary(error)}"
        ) from None
    return getattr(config, "thinker_config", config)  # Only that part of an Omni model is fine-tuned.


def load_processor(name: str, config: Any, max_pixels: int | None) -> Any:
    """Return the processor, or for a text model the tokenizer."""
    import transformers

    try:
        if getattr(config, "vision_config", None) is None:
            processor = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        else:
            processor = versions.load_image_text_processor(name)
    except Exception as error:
        raise ValueError(f"cannot load the processor of {name}: {_summary(error)}") from None
    tokenizer = getattr(processor, "tokenizer", processor)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes an empty one if it finds no files.
        raise ValueError(f"cannot load the processor of {name}: it has no tokenizer's files")
    if max_pixels is not None:
        images: Any = getattr(processor, "image_processor", None)
        if not hasattr(images, "merge_size"):
            raise ValueError(f"--max-pixels is for processors like Qwen-VL's, and that of {name} has no such limit")
        smallest = min(images.size["shortest_edge"], max_pixels)
        versions.set_pixel_limits(images, smallest, max_pixels)
    return processor


def describe_model(name: str, config: Any) -> Model:
    import transformers

    names = built_in_names()
    classes = (getattr(transformers, each, None) for each in names)
    stock_class = next((each for each in classes if getattr(each, "config_class", None) is type(config)), None)
    if stock_class is None:
        known = ", ".join(each.partition("For")[0] for each in names)
        raise ValueError(f"{name} is of the type {config.model_type!r}; expected one of the built-in families: {known}")
    with torch.device("meta"):
        module, _, family = find_model(versions.build_without_weights(stock_class, config))
    assert family is not None
    if getattr(config, "vision_config", None) is not None and not family.towers:
        raise ValueError(
            f"{name} has an encoder of the type {config.vision_config.model_type!r}, which no family knows"
        )
    family, refused = without_unsupported(module, stock_class, family)
    if "balance_encoder" in refused:
        raise ValueError(f"{name} cannot be estimated: {refused['balance_encoder']}")

    decoder, head = resolve(module, family.decoder), module.get_output_embeddings().weight
    attention: Counter[int | None] = Counter()
    for each in attention_modules(decoder):
        attention[sliding_window_of(each)] += 2 * decoder.config.num_attention_heads * each.head_dim
    stack = _stack(decoder.layers, head.shape[1], getattr(decoder.config, "num_experts_per_tok", None))
    return Model(module, family, refused, _encoder(module, family), stack, dict(attention), head.numel(), len(head))


def _encoder(module: Any, family: ModelFamily) -> Encoder | None:
    tower = next((tower for tower in family.towers if tower.modalities[0].data == "pixel_values"), None)
    if tower is None:
        return None
    encoder, config = resolve(module, tower.encoder), module.config.vision_config
    blocks = max((each for each in encoder.modules() if isinstance(each, nn.ModuleList)), key=len)
    in_blocks = set(blocks.modules())
    # The first product outside the blocks embeds the patches.
    embedding, *after = (each for each in encoder.modules() if isinstance(each, _PRODUCTS) and each not in in_blocks)
    after += resolve(module, tower.projector).modules() if tower.projector else []
    cost = CostModel.from_config(config)
    attention = CostModel(linear=0, quadratic=cost.quadratic, windowed=cost.windowed, window=cost.window)
    stack = _stack(blocks, getattr(config, "embed_dim", config.hidden_size), None)
    return Encoder(tower, stack, _weights([embedding]), _weights(after), attention)


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(each.weight.numel() for each in modules if isinstance(each, _PRODUCTS))


def _stack(blocks: nn.ModuleList, width: int, active_experts: int | None) -> Stack:
    """Each product keeps about its input and its output, and a gate keeps its activation too."""
    weights = saved = 0.0
    experts = len({name.partition(".experts.")[2].split(".")[0] for name, _ in blocks.named_parameters()} - {""})
    for name, matrix in blocks.named_parameters():
        if matrix.dim() < 2:
            continue
        is_stacked = matrix.dim() == 3 and ".experts." in name
        # Older releases have a module for each expert.
        uses = 1.0 if ".experts." not in name else (active_experts or 1) / (1 if is_stacked else experts)
        shape = matrix.shape[1:] if is_stacked else (len(matrix), matrix[0].numel())
        gate = max(shape) / 2 if "gate_up_proj" in name else shape[0] if "gate_proj" in name else 0
        weights, saved = weights + uses * shape[0] * shape[1], saved + uses * (sum(shape) + gate)
    return Stack(len(blocks), width, weights, saved)


def _summary(error: Exception) -> str:
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__
