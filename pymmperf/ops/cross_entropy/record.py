"""What the chunk loop keeps of each token: for the entropy, for metrics, and for a backward pass by tiles."""

import torch
from torch import Tensor

from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.ops.cross_entropy.kernels import label_columns
from pymmperf.ops.cross_entropy.objective import LOGIT_TOTAL, MOMENT, ROW_MAX, SUM_EXP, TARGET_LOGIT
from pymmperf.ops.cross_entropy.settings import Settings
from pymmperf.ops.cross_entropy.shards import VocabularyShard

COLUMNS = MOMENT + 1


class TokenRecord:
    """A token that does not count keeps statistics whose entropy and log-sum-exp are 0, and `ignore_index` on top.

    `statistics` differ from the kernels' in two columns. TARGET_LOGIT is this shard's product at the label, before any
    soft cap, and LOGIT_TOTAL is divided by the vocabulary.
    """

    def __init__(self, labels: Tensor, settings: Settings) -> None:
        self.statistics = labels.new_zeros((labels.numel(), COLUMNS), dtype=accumulation_dtype(settings.operand_dtype))
        self.statistics[:, SUM_EXP].fill_(1)
        self._with_metrics = settings.with_metrics
        self.top_tokens = labels.new_full(
            (labels.numel() if self._with_metrics else 0,), settings.ignore_index, dtype=torch.int64
        )

    def read_logits(self, logits: Tensor | None, labels: Tensor) -> None:
        """Call before the kernels, which may overwrite them. An empty shard has None."""
        if logits is None:
            self._at_label, self._top = self.statistics.new_zeros(len(labels)), torch.zeros_like(labels)
            return
        self._at_label = logits.gather(1, label_columns(labels, logits.shape[1])[0])[:, 0]
        if self._with_metrics:
            self._top = logits.argmax(1)

    def top_of_all_shards(self, by_shard: Tensor, shard: VocabularyShard) -> None:
        if self._with_metrics:
            best_shard = by_shard[:, :, ROW_MAX].max(0, keepdim=True).indices
            self._top = shard.gather(self._top + shard.start).gather(0, best_shard)[0]

    def add(self, rows: Tensor, statistics: Tensor, vocabulary: int) -> None:
        kept = [*statistics.unbind(1), torch.zeros_like(statistics[:, 0])][:COLUMNS]
        kept[TARGET_LOGIT], kept[LOGIT_TOTAL] = self._at_label.to(statistics.dtype), kept[LOGIT_TOTAL] / vocabulary
        self.statistics.index_copy_(0, rows, torch.stack(kept, dim=1))
        if self._with_metrics:
            self.top_tokens.index_copy_(0, rows, self._top)
