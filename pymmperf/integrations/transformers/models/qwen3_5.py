"""Qwen3.5 and its MoE: Qwen3-VL's encoder without deepstack, and a decoder with linear attention in most layers."""

from dataclasses import replace
from typing import Any

from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.models import qwen

# The gated delta rule and its convolution carry a state along the row, which rules out context parallelism.
TEXT = ModelFamily(
    trust_head=True, balance_tokens=True, relative_positions=True, position_axes=3, recurrent_modules=("linear_attn",)
)


def qwen3_5(config: Any) -> ModelFamily:
    vision = qwen.qwen2_vl(config)
    return replace(TEXT, decoder=vision.decoder, towers=vision.towers, check=vision.check)
