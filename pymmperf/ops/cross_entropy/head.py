"""The three matrix products of the LM head, for one chunk of tokens at a time."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from pymmperf._utils import versions
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.ops.cross_entropy.wide_product import add_wide_product_, has_wide_product
from pymmperf.ops.cross_entropy.workspace import Workspace

# A converted tile of the weight should still be in the CPU's cache when its product reads it.
_CPU_TILE_ELEMENTS = 1 << 20
# A tile in 16 bits and in 32, and room for the copy that a product makes of a strided operand.
_BYTES_PER_TILE_ELEMENT = 12


@cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    capabilities = versions.cpu_capabilities()
    names = ("amx_bf16", "avx512_bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return any(capabilities.get(name) for name in names)


def product_dtype(operand_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """16-bit operands are widened on a CPU that has no instructions for them: emulation is several times slower."""
    if operand_dtype.itemsize == 2 and device.type == "cpu" and not _cpu_multiplies(operand_dtype):
        return torch.float32
    return operand_dtype


class Head:
    """Multiplies by the weight, and sums the gradients of weight and bias over the chunks in at least fp32.

    A weight that the products cannot read as it is gets converted a tile of the vocabulary at a time, never whole.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, operand_dtype: torch.dtype, workspace: Workspace, tile_bytes: int
    ) -> None:
        self._weight, self._operand_dtype, self._workspace = weight, operand_dtype, workspace
        self.dtype = product_dtype(operand_dtype, weight.device)
        self._sum_dtype = accumulation_dtype(operand_dtype)
        self._bias = None if bias is None else self.as_operand("bias", bias)
        self._converts = not (weight.dtype == operand_dtype == self.dtype and weight.is_contiguous())
        self._has_wide_product = has_wide_product(self.dtype, weight.device)
        self.weight_gradient: Tensor | None = None
        self.bias_gradient: Tensor | None = None

        vocabulary, width = weight.shape
        self._tile_rows, self.tile_bytes = vocabulary, 0
        if self._converts or not self._adds_whole(self._sum_dtype):
            elements = tile_bytes // _BYTES_PER_TILE_ELEMENT
            elements = min(elements, _CPU_TILE_ELEMENTS) if weight.is_cpu else elements
            rows = max(1, elements // max(width, 1))
            self._tile_rows = min(vocabulary, rows - rows % 64 or rows)  # Products prefer aligned sizes.
            self.tile_bytes = self._tile_rows * width * _BYTES_PER_TILE_ELEMENT

    def as_operand(self, name: str, tensor: Tensor) -> Tensor:
        """Rounded as autocast would round it, in the dtype of the products."""
        return self._workspace.cast(name, self._workspace.cast(name, tensor, self._operand_dtype), self.dtype)

    def _adds_directly(self, total_dtype: torch.dtype) -> bool:
        """Whether a product can write into a sum of that dtype."""
        return total_dtype == self.dtype or (self._has_wide_product and total_dtype == torch.float32)

    def _adds_whole(self, total_dtype: torch.dtype) -> bool:
        """Whether it can do so with no temporary of the sum's size. CANN may stage a wide product in one."""
        return total_dtype == self.dtype or (self._adds_directly(total_dtype) and self._weight.device.type != "npu")

    def _spans(self) -> Iterator[slice]:
        return (slice(start, start + self._tile_rows) for start in range(0, len(self._weight), self._tile_rows))

    def _weight_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        for span in self._spans() if self._converts else [slice(0, None)]:
            yield span, self.as_operand("tile", self._weight[span])

    def _accumulate(self, name: str, total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
        if left.dtype == total.dtype:
            # Not beta=0: torch_npu may multiply by it, and the buffer may hold NaN.
            torch.mm(left, right, out=total) if overwrite else total.addmm_(left, right)
            return
        if self._adds_directly(total.dtype):
            add_wide_product_(total, left, right, overwrite)
            return
        product = torch.mm(left, right, out=self._workspace.buffer(name, total.shape, left.dtype))
        if overwrite:
            total.copy_(product)
        else:
            # The CPU would widen into a temporary of its own.
            total.add_(self._workspace.cast("widened " + name, product, total.dtype) if total.is_cpu else product)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._workspace.buffer("logits", (len(hidden), len(self._weight)), self.dtype)
        for span, tile in self._weight_tiles():
            if self._bias is None:
                torch.mm(hidden, tile.T, out=logits[:, span])
            else:
                torch.addmm(self._bias[span], hidden, tile.T, out=logits[:, span])
        return logits

    def hidden_gradient(self, logit_gradient: Tensor, dtype: torch.dtype) -> Tensor:
        name, shape = "hidden gradient", (len(logit_gradient), self._weight.shape[1])
        # A single product has nothing to accumulate.
        is_one_product = not self._converts and dtype == self.dtype
        total = self._workspace.buffer(name, shape, dtype if is_one_product else self._sum_dtype)
        for span, tile in self._weight_tiles():
            self._accumulate(name, total, logit_gradient[:, span], tile, overwrite=span.start == 0)
        return self._workspace.cast(name, total, dtype)

    def add_weight_gradient(self, logit_gradient: Tensor, hidden: Tensor, is_last: bool) -> None:
        """After the last chunk, `weight_gradient` holds the sum, rounded once to the weight's dtype."""
        weight, total = self._weight, self.weight_gradient
        is_first = total is None
        if total is None:
            # A single chunk has nothing to accumulate.
            total = self._workspace.allocate(weight.shape, weight.dtype if is_last else self._sum_dtype)
        for span in [slice(None)] if self._adds_whole(total.dtype) else self._spans():
            self._accumulate("tile", total[span], logit_gradient[:, span].T, hidden, overwrite=is_first)
        if is_last and total.dtype != weight.dtype:
            total = self._workspace.allocate(weight.shape, weight.dtype).copy_(total)
        self.weight_gradient = total

    def add_bias_gradient(self, logit_gradient: Tensor, hidden: Tensor) -> None:
        if self.bias_gradient is None:
            self.bias_gradient = logit_gradient.new_zeros(len(self._weight), dtype=self._sum_dtype)
        self.bias_gradient += logit_gradient.sum(0)


class LowRankHead(Head):
    """For a bias [V, r], which multiplies the last r columns of the hidden states.

    Joined to the weight, it would cost a copy of that, and the whole gradient of a weight that is usually frozen.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, operand_dtype: torch.dtype, workspace: Workspace, tile_bytes: int
    ) -> None:
        super().__init__(weight, None, operand_dtype, workspace, tile_bytes)
        self._factor, self._width = self.as_operand("bias", bias), weight.shape[1]

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden[:, : self._width]).addmm_(hidden[:, self._width :], self._factor.T)

    def hidden_gradient(self, logit_gradient: Tensor, dtype: torch.dtype) -> Tensor:
        parts = super().hidden_gradient(logit_gradient, dtype), torch.mm(logit_gradient, self._factor).to(dtype)
        return torch.cat(parts, 1)

    def add_weight_gradient(self, logit_gradient: Tensor, hidden: Tensor, is_last: bool) -> None:
        super().add_weight_gradient(logit_gradient, hidden[:, : self._width], is_last)

    def add_bias_gradient(self, logit_gradient: Tensor, hidden: Tensor) -> None:
        if self.bias_gradient is None:
            self.bias_gradient = torch.zeros_like(self._factor, dtype=self._sum_dtype)
        self.bias_gradient += torch.mm(logit_gradient.T, hidden[:, self._width :])


class NoHead:
    """Replaces a `Head` when the caller has the logits already. The kernels overwrite a chunk's copy of them."""

    tile_bytes = 0

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def as_operand(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def hidden_gradient(self, logit_gradient: Tensor, dtype: torch.dtype) -> Tensor:
        return logit_gradient
