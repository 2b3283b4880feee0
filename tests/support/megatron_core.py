"""The real megatron-core, imported without its warnings."""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It misses Transformer Engine and Apex.
    from megatron.core import ModelParallelConfig
    from megatron.core import parallel_state as mpu
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "ModelParallelConfig", "RowParallelLinear", "mpu"]
