"""Qwen3-VL-MoE: Qwen3-VL with experts in its decoder."""

from dataclasses import replace
from typing import Any

from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.models import qwen


def qwen3_vl_moe(config: Any) -> ModelFamily:
    return replace(qwen.qwen3_vl(config), context_parallel=False)  # The router's loss needs the whole sequence.
