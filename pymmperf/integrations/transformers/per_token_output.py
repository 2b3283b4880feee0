"""What a call with `return_log_probs`, `return_entropy` or `return_metrics` returns."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput


@dataclass
class PerTokenOutput(ModelOutput):
    """The four per-token fields are shaped like the labels. The others are the model's own."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    top1: Tensor | None = None
    mean_logits: Tensor | None = None
    logits: Tensor | None = None
    aux_loss: Tensor | None = None
    router_logits: Any = None
    hidden_states: Any = None
    attentions: Any = None
    past_key_values: Any = None
