"""The performance layer for training multimodal models with PyTorch."""

from pymmperf.backend.flag import active_backend, set_backend, use_backend
from pymmperf.balance.costs import CostModel
from pymmperf.balance.encoder import balance_encoder
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.report import BalanceReport
from pymmperf.balance.rows import Rows
from pymmperf.balance.samples import balance_samples
from pymmperf.balance.samples.media import Media
from pymmperf.comm.ragged import ragged_all_gather, ragged_split
from pymmperf.integrations.megatron import bind_megatron
from pymmperf.integrations.transformers import patch_model
from pymmperf.layouts import ModuleLayouts
from pymmperf.ops.cross_entropy import linear_cross_entropy
from pymmperf.ops.rank_table import Plan, plan_balance
from pymmperf.ops.segments import pad_segments, take_segments, unpad_segments
from pymmperf.ops.zigzag import zigzag_restore, zigzag_shard

__version__ = "0.1.0"

__all__ = [
    "BalanceReport",
    "CostModel",
    "EncoderSpec",
    "Media",
    "ModuleLayouts",
    "Plan",
    "Rows",
    "active_backend",
    "balance_encoder",
    "balance_samples",
    "bind_megatron",
    "linear_cross_entropy",
    "pad_segments",
    "patch_model",
    "plan_balance",
    "ragged_all_gather",
    "ragged_split",
    "set_backend",
    "take_segments",
    "unpad_segments",
    "use_backend",
    "zigzag_restore",
    "zigzag_shard",
]
