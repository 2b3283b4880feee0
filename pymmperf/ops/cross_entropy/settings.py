"""The options of one call of the fused loss, as the operators carry them."""

from typing import NamedTuple

import torch

SCHEMA = (
    "str reduction, int ignore_index, float label_smoothing, float z_loss, float softcap, int workspace_bytes, "
    "ScalarType operand_dtype, str backend, float temperature, bool low_memory, bool with_entropy, bool with_metrics"
)


class Settings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float
    """0 for none."""
    workspace_bytes: int
    operand_dtype: torch.dtype
    backend: str
    temperature: float = 1.0
    low_memory: bool = False
    """Whether backward walks the vocabulary in tiles."""
    with_entropy: bool = False
    with_metrics: bool = False
    """Whether each token's likeliest class and mean logit are found."""

    @property
    def records_tokens(self) -> bool:
        return self.low_memory or self.with_entropy or self.with_metrics
