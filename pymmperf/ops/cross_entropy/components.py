"""The parts that both passes of the fused loss are made of, and what they take from its budget."""

from torch import Tensor

from pymmperf.backend.flag import device_kernels
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.ops.cross_entropy.head import Head, LowRankHead
from pymmperf.ops.cross_entropy.kernels import FallbackSoftmax, NativeSoftmax, Softmax
from pymmperf.ops.cross_entropy.settings import Settings
from pymmperf.ops.cross_entropy.tokens import CountedTokens, counting_bytes
from pymmperf.ops.cross_entropy.workspace import Workspace

# Statistics, factors, indices and losses, with their temporaries.
_VALUES_PER_ROW = 48


class Components:
    """With no weight, `hidden` is the logits."""

    def __init__(self, hidden: Tensor, settings: Settings) -> None:
        self._settings, self.dtype = settings, accumulation_dtype(settings.operand_dtype)
        self._native = device_kernels(settings.backend, hidden.device, "loss", self.dtype.itemsize == 8)
        self.workspace = Workspace(hidden.device, huge_pages=self._native is not None and hidden.is_cpu)
        self.bytes_per_row = self.dtype.itemsize * _VALUES_PER_ROW
        self._counting_budget = settings.workspace_bytes // 16

    def head(self, weight: Tensor, bias: Tensor | None, destination: Tensor | None = None) -> Head:
        kind = LowRankHead if bias is not None and bias.dim() == 2 else Head
        return kind(weight, bias, self._settings, self.workspace, destination)

    def softmax(self, class_weights: Tensor | None) -> Softmax:
        """`class_weights` are those of its logits. No kernel has them, and only smoothing needs them."""
        settings = self._settings
        # Capping and then dividing by the temperature is dividing, and then capping lower.
        softcap, column_weights = settings.softcap / settings.temperature, None
        if settings.label_smoothing and class_weights is not None:
            column_weights = class_weights
        elif self._native:
            return NativeSoftmax(softcap, self._native, settings.with_entropy)
        has_smoothing = settings.label_smoothing > 0
        options = has_smoothing, settings.with_entropy, settings.with_metrics, column_weights
        return FallbackSoftmax(softcap, self.workspace, *options)

    def tokens(
        self, labels: Tensor, token_weights: Tensor | None, class_weights: Tensor | None, vocabulary: int
    ) -> CountedTokens:
        ignore_index, budget = self._settings.ignore_index, self._counting_budget
        return CountedTokens(labels, token_weights, ignore_index, vocabulary, self.dtype, budget, class_weights)

    def free_bytes(self, tokens: int, tile_bytes: int) -> int:
        """What is left for logits and hidden states. An eighth goes to the matrix library, for its own buffers."""
        budget = self._settings.workspace_bytes
        return budget - budget // 8 - tile_bytes - counting_bytes(tokens, self._counting_budget)
