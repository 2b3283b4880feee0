"""Cost models, against torch's count of a real encoder's arithmetic."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pymmperf import CostModel
from pymmperf.balance.costs import as_integer_costs
from pymmperf.integrations.transformers.models.qwen import describe_vision_encoder
from tests.support.tiny_qwen import PATCH_WIDTH, tiny_model


def multiply_adds(module, *args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*args, **kwargs)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("grid", [(1, 2, 2), (1, 4, 4), (1, 8, 12), (3, 4, 8)])
def test_a_windowed_encoder(grid):
    model, grid = tiny_model(), torch.tensor([grid])
    counted = multiply_adds(model.model.visual, torch.randn(int(grid.prod()), PATCH_WIDTH), grid)
    assert describe_vision_encoder(model.config.vision_config).cost(grid).item() == pytest.approx(counted, rel=1e-3)


@pytest.mark.parametrize("rows", [1, 50])
def test_encoders_with_full_attention(rows):
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
    siglip = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=4, patch_size=2, **sizes))
    counted = multiply_adds(siglip.encoder, torch.randn(1, rows, 16))
    assert CostModel.from_config(siglip.config)([rows]) == CostModel.from_config(sizes)([rows]) == counted

    config = transformers.Qwen2VLVisionConfig(depth=2, embed_dim=16, hidden_size=999, num_heads=2, mlp_ratio=3)
    assert CostModel.from_config(config) == CostModel.of_transformer(width=16, depth=2, mlp_width=48)


def test_each_term():
    model = CostModel(constant=1000, linear=2, quadratic=0.5, windowed=10, window=4)
    assert model([0, 2, 6]).tolist() == [1000, 1000 + 4 + 2 + 40, 1000 + 12 + 18 + 240]
    assert model([[3, 1, 2], [1, 2, 3]]).tolist() == [3 * 1046, 1270] and model([[2, 3]]).tolist() == [1270]
    assert CostModel(linear=0, quadratic=1, per_slice=False)([[3, 1, 2]]).tolist() == [36]


@pytest.mark.parametrize("scale", [0, 1e-300, 1, 1e300])
def test_integer_costs_keep_their_proportions_and_fit_int64(scale):
    costs = as_integer_costs(np.array([1.0, 3.0] * 5000) * scale)
    assert sum(costs.tolist()) < 2**62 and costs[1] == pytest.approx(3 * costs[0]) and (costs[0] > 0) == (scale > 0)


@pytest.mark.parametrize(
    "make, pattern",
    [
        (lambda: CostModel(linear=-1), "linear must not be negative"),
        (lambda: CostModel(windowed=1), "needs a window"),
        (lambda: CostModel.of_transformer(width=8, depth=2, window=4, full_attention_blocks=3), "exceeds depth"),
        (lambda: CostModel.from_config({"vision_config": {}}), "one tower's config"),
    ],
)
def test_bad_models(make, pattern):
    with pytest.raises(ValueError, match=pattern):
        make()
