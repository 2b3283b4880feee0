"""The performance layer for training multimodal models with PyTorch."""

from typing import TYPE_CHECKING, Any

from pymmperf._utils import aliases as _aliases
from pymmperf.backend.flag import active_backend, set_backend, use_backend
from pymmperf.balance.costs import CostModel
from pymmperf.balance.encoder import EncoderBalancer, balance_encoder
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.report import BalanceReport
from pymmperf.balance.rows import Rows
from pymmperf.balance.samples import SampleBalancer, balance_samples
from pymmperf.balance.samples.media import Media
from pymmperf.balance.tokens.report import TokenReport
from pymmperf.context_parallel.batch import shard_batch
from pymmperf.context_parallel.documents import Documents, find_documents
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.context_parallel.ulysses import ulysses_attention
from pymmperf.distributed.ragged import Joined, ragged_all_gather, ragged_split
from pymmperf.integrations.megatron import bind_megatron
from pymmperf.integrations.transformers import patch_model
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower
from pymmperf.integrations.transformers.handle import PatchHandle
from pymmperf.integrations.transformers.registry import register_family
from pymmperf.layouts import ModuleLayouts
from pymmperf.layouts.layout import Layout
from pymmperf.loss.causal import causal_lm_loss
from pymmperf.loss.denominator import Denominator, loss_denominator
from pymmperf.loss.linear import linear_cross_entropy
from pymmperf.loss.log_probs import linear_log_probs
from pymmperf.loss.metrics import TokenMetrics
from pymmperf.ops.rank_table import Plan, plan_balance
from pymmperf.ops.segments import pad_segments, take_segments, unpad_segments
from pymmperf.ops.zigzag import zigzag_restore, zigzag_shard

if TYPE_CHECKING:
    from pymmperf.integrations.transformers.callback import PatchCallback as PatchCallback

__version__ = "0.1.0"

_aliases.add_old_module_paths()

__all__ = [
    "BalanceReport",
    "CostModel",
    "Denominator",
    "Documents",
    "EncoderBalancer",
    "EncoderSpec",
    "Joined",
    "Layout",
    "Media",
    "Modality",
    "ModelFamily",
    "ModuleLayouts",
    "PatchHandle",
    "Plan",
    "Rows",
    "SampleBalancer",
    "SequenceSharding",
    "TokenMetrics",
    "TokenReport",
    "Tower",
    "active_backend",
    "balance_encoder",
    "balance_samples",
    "bind_megatron",
    "causal_lm_loss",
    "find_documents",
    "linear_cross_entropy",
    "linear_log_probs",
    "loss_denominator",
    "pad_segments",
    "patch_model",
    "plan_balance",
    "ragged_all_gather",
    "ragged_split",
    "register_family",
    "set_backend",
    "shard_batch",
    "take_segments",
    "ulysses_attention",
    "unpad_segments",
    "use_backend",
    "zigzag_restore",
    "zigzag_shard",
]


def __getattr__(name: str) -> Any:
    """`PatchCallback` needs transformers, so it is imported on demand, and `__all__` leaves it out."""
    if name != "PatchCallback":
        raise AttributeError(f"module 'pymmperf' has no attribute {name!r}")
    from pymmperf.integrations.transformers.callback import PatchCallback

    return PatchCallback
