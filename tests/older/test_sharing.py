"""`share_prefixes` on real older releases of transformers."""

import pytest

from pymmperf import patch_model
from tests.support.shared_prompts import length_of_prompt, tree
from tests.support.stock_models import MULTIMODAL, tiny
from tests.support.stock_reference import assert_follows

NAMES = ("qwen2_5_vl", "qwen3_vl_moe", "omni", "qwen3_5", "glm4v", "gemma3_vl", "gemma4", "onevision", "mistral3")


@pytest.mark.parametrize("name", [name for name in NAMES if name in MULTIMODAL])
def test_a_prompt_is_computed_once(name):
    handle = patch_model(model := tiny(name), share_prefixes=True, fuse_loss=False)
    assert_follows(model, model, tiny(name), [[tree(name, images=1)]], replica=0, is_fused=False)
    assert handle.shared.last.items >= 5 and handle.shared.last.tokens >= 5 * length_of_prompt(name, images=1)
