"""The performance layer for training multimodal models with PyTorch."""

from pymmperf.backend.flag import active_backend, set_backend, use_backend
from pymmperf.integrations.transformers import patch_model
from pymmperf.ops.cross_entropy import linear_cross_entropy
from pymmperf.ops.rank_table import Plan, plan_balance
from pymmperf.ops.segments import pad_segments, take_segments, unpad_segments
from pymmperf.ops.zigzag import zigzag_restore, zigzag_shard

__version__ = "0.1.0"

__all__ = [
    "Plan",
    "active_backend",
    "linear_cross_entropy",
    "pad_segments",
    "patch_model",
    "plan_balance",
    "set_backend",
    "take_segments",
    "unpad_segments",
    "use_backend",
    "zigzag_restore",
    "zigzag_shard",
]
