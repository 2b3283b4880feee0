"""`share_prefixes` on real older releases of transformers."""

from contextlib import nullcontext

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


@pytest.mark.parametrize("name", ["omni", "omni3"])
def test_clips_are_shared_unless_the_stock_encoder_mixes_them(name):
    model, stock = tiny(name), tiny(name)
    batch = tree(name, clips=1) | {"output_router_logits": False}  # The router's loss of 4.57 fails.
    handle = patch_model(model, share_prefixes=True)
    with pytest.warns(RuntimeWarning, match="depend on their neighbours") if name == "omni3" else nullcontext():
        assert_follows(model, model, stock, [[batch]], replica=0)
    assert handle.shared.last.items == (0 if name == "omni3" else 5)
