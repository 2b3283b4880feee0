"""The three matrix products of the LM head, for one chunk of tokens at a time."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from pymmperf._utils import versions
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.ops.cross_entropy.settings import Settings
from pymmperf.ops.cross_entropy.tokens import unravel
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


def gather_rows(hidden: Tensor, rows: Tensor, workspace: Workspace) -> Tensor:
    out = workspace.buffer("states", (len(rows), hidden.shape[-1]), hidden.dtype)
    if hidden.dim() <= 2 or hidden.is_contiguous():
        return torch.index_select(torch.atleast_2d(hidden).flatten(0, -2), 0, rows, out=out)
    # Flattening a slice such as hidden[:, :-1] would copy all of it.
    coordinates = unravel(rows, hidden.shape[:-1])
    if hidden.is_cpu:
        return torch.ops.aten.index.Tensor_out(hidden, coordinates, out=out)
    return out.copy_(hidden[tuple(coordinates)])  # torch_npu would run that operator on the host.


def or_zeros(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    return parameter.new_zeros(parameter.shape) if gradient is None else gradient.to(parameter.dtype)


class Head:
    """Multiplies by the weight, and sums the gradients of weight and bias over the chunks in at least fp32.

    A weight that the products cannot read as it is gets converted a tile of the vocabulary at a time, never whole.
    The logits come out divided by the temperature. The weight's gradient is written to `destination`, if there is one.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, settings: Settings, workspace: Workspace, destination: Tensor | None
    ) -> None:
        operand_dtype, tile_bytes = settings.operand_dtype, settings.workspace_bytes // 8
        self._weight, self._operand_dtype, self._workspace = weight, operand_dtype, workspace
        self._destination, self._alpha = destination, 1 / settings.temperature
        self.dtype = product_dtype(operand_dtype, weight.device)
        self._sum_dtype = accumulation_dtype(operand_dtype)
        self._bias = None if bias is None else bias.to(operand_dtype).to(self.dtype)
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

    def bytes_per_summed_state(self, dtype: torch.dtype) -> int:
        """What one element of hidden states of that dtype takes, while its gradient is summed over several heads."""
        copies = sum(x.itemsize for x in {dtype, self._operand_dtype, self.dtype})
        staged = 0 if self._adds_whole(self._sum_dtype) else self.dtype.itemsize + self._sum_dtype.itemsize
        return copies + self._sum_dtype.itemsize + staged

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
            out, alpha = logits[:, span], self._alpha
            if self._bias is not None:
                torch.addmm(self._bias[span], hidden, tile.T, beta=alpha, alpha=alpha, out=out)
            elif alpha == 1:
                torch.mm(hidden, tile.T, out=out)
            else:
                torch.addmm(tile.new_zeros(len(tile)), hidden, tile.T, beta=0, alpha=alpha, out=out)
        return logits

    def hidden_gradient(self, logit_gradient: Tensor, dtype: torch.dtype) -> Tensor:
        name, shape = "hidden gradient", (len(logit_gradient), self._state_width())
        # A single product has nothing to accumulate.
        is_one_product = not self._converts and dtype == self.dtype
        total = self._workspace.buffer(name, shape, dtype if is_one_product else self._sum_dtype)
        self.add_hidden_gradient(total, logit_gradient, overwrite=True)
        return self._workspace.cast(name, total, dtype)

    def _state_width(self) -> int:
        return self._weight.shape[1]

    def add_hidden_gradient(self, total: Tensor, logit_gradient: Tensor, overwrite: bool) -> None:
        for span, tile in self._weight_tiles():
            self._accumulate("hidden product", total, logit_gradient[:, span], tile, overwrite and span.start == 0)

    def add_weight_gradient(self, logit_gradient: Tensor, hidden: Tensor, is_last: bool) -> None:
        """After the last chunk, `weight_gradient` holds the sum, rounded once to the weight's dtype."""
        weight, total = self._weight, self.weight_gradient
        is_first = total is None
        if total is None:
            total = self._new_weight_sum(is_last)
        self._add_by_class(total, logit_gradient, hidden, overwrite=is_first)
        if is_last and total.dtype != weight.dtype:
            total = self._new_weight_sum(is_last=True).copy_(total)
        self.weight_gradient = total

    def _add_by_class(self, total: Tensor, logit_gradient: Tensor, hidden: Tensor, overwrite: bool) -> None:
        for span in [slice(None)] if self._adds_whole(total.dtype) else self._spans():
            self._accumulate("tile", total[span], logit_gradient[:, span].T, hidden, overwrite)

    def _new_weight_sum(self, is_last: bool) -> Tensor:
        # A single chunk has nothing to accumulate.
        shape, dtype = self._weight.shape, self._weight.dtype if is_last else self._sum_dtype
        if self._destination is None:
            return self._workspace.allocate(shape, dtype)
        return self._destination if dtype == self._weight.dtype else self._workspace.buffer("weight sum", shape, dtype)

    def add_bias_gradient(self, logit_gradient: Tensor, hidden: Tensor) -> None:
        if self.bias_gradient is None:
            self.bias_gradient = logit_gradient.new_zeros(len(self._weight), dtype=self._sum_dtype)
        self.bias_gradient += logit_gradient.sum(0)


class LowRankHead(Head):
    """For a bias [V, r], which multiplies the last r columns of the hidden states.

    Joined to the weight, it would cost a copy of that, and the whole gradient of a weight that is usually frozen.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, settings: Settings, workspace: Workspace, destination: Tensor | None
    ) -> None:
        super().__init__(weight, bias, settings, workspace, destination)
        assert self._bias is not None
        self._factor, self._bias, self._width = self._bias, None, weight.shape[1]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden[:, : self._width])
        return logits.addmm_(hidden[:, self._width :], self._factor.T, alpha=self._alpha)

    def _state_width(self) -> int:
        return self._width + self._factor.shape[1]

    def add_hidden_gradient(self, total: Tensor, logit_gradient: Tensor, overwrite: bool) -> None:
        super().add_hidden_gradient(total[:, : self._width], logit_gradient, overwrite)
        self._accumulate("low-rank product", total[:, self._width :], logit_gradient, self._factor, overwrite)

    def add_weight_gradient(self, logit_gradient: Tensor, hidden: Tensor, is_last: bool) -> None:
        super().add_weight_gradient(logit_gradient, hidden[:, : self._width], is_last)

    def add_bias_gradient(self, logit_gradient: Tensor, hidden: Tensor) -> None:
        if self.bias_gradient is None:
            self.bias_gradient = self._factor.new_zeros(self._factor.shape, dtype=self._sum_dtype)
        self._add_by_class(self.bias_gradient, logit_gradient, hidden[:, self._width :], overwrite=False)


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
