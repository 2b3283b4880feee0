"""How the kernels are launched and how far they reach: streams and 64-bit offsets."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from pymmperf.backend.kernels import Op
from pymmperf.cli.selftest.device_under_test import Check, DeviceUnderTest, NotApplicableError, expect_same_bits
from pymmperf.cli.selftest.loss_checks import Expectation, random_logits
from pymmperf.cli.selftest.segment_checks import as_table

# A card takes longer over these passes than the host takes to queue them and the kernel.
_BACKLOG_ELEMENTS, _BACKLOG_PASSES = 1 << 25, 64


def checks(op: Op, dut: DeviceUnderTest) -> Iterator[Check]:
    yield f"order: {op}, after a queued producer on a side stream", partial(_ordering, op, dut)
    yield f"offsets: {op}, beyond 2**31 elements", partial(_far_offsets, op, dut)


def _after_a_producer(dut: DeviceUnderTest, values: Tensor, kernel: Callable[[Tensor], Tensor]) -> Tensor:
    """A kernel that is on another stream, or jumps the queue, reads zeros in place of `values`."""
    runtime = torch.get_device_module(dut.device)
    is_card = dut.device.type != "cpu" and not dut.is_simulated
    ballast = dut.put(torch.zeros(_BACKLOG_ELEMENTS if is_card else 1))
    staged, produced = dut.put(values), dut.put(torch.zeros_like(values))
    kernel(dut.put(values))  # The first launch may compile, during which the backlog would drain.
    runtime.synchronize()
    with runtime.stream(runtime.Stream()):
        for _ in range(_BACKLOG_PASSES):
            ballast.add_(1)
        produced.copy_(staged, non_blocking=True)
        consumed = kernel(produced).clone()
    runtime.synchronize()
    return consumed


def _ordering(op: Op, dut: DeviceUnderTest) -> None:
    kernels, logits, labels = dut.kernels, random_logits(4, 512, torch.float32), torch.arange(4)
    expectation = Expectation(logits, labels, 0.0)
    labels, factors, table = dut.put(labels), dut.put(expectation.factors), as_table([(2, 0, 2), (0, 2, 2)])

    def gradient(x: Tensor) -> Tensor:
        kernels.softmax_gradient_(x, labels, factors, 0.0)
        return x

    after_a_producer = partial(_after_a_producer, dut, logits)
    if op == "segments":
        copied = after_a_producer(lambda x: kernels.copy_segments(x, table, 0, 1, [4], 0, 1.0))
        expect_same_bits("the copy", copied, logits.roll(2, 0))
        return
    expectation.check_statistics(after_a_producer(lambda x: kernels.softmax_statistics(x, labels, 0.0)))
    expectation.check_gradient(after_a_producer(gradient))


def _far_offsets(op: Op, dut: DeviceUnderTest) -> None:
    """Three short rows, 2**30 elements apart. Nothing else of the 4 GiB is touched."""
    if dut.is_simulated:
        raise NotApplicableError("the device is simulated")
    gap, columns = 1 << 30, 256
    try:
        memory = torch.empty(2 * gap + columns, dtype=torch.bfloat16, device=dut.device)
    except RuntimeError:
        raise NotApplicableError("it needs 4 GiB of free memory") from None
    logits, labels = random_logits(3, columns, torch.bfloat16), torch.arange(3)
    expectation, rows = Expectation(logits, labels, 0.0), [memory.narrow(0, i * gap, columns) for i in range(3)]
    for row, values in zip(rows, logits, strict=True):
        row.copy_(values)
    if op == "segments":
        table = as_table([(i * gap // columns, i, 1) for i in range(3)])
        copied = dut.kernels.copy_segments(memory.view(-1, columns), table, 0, 1, [3], 0, 1.0)
        expect_same_bits("the copy", copied, logits)
        return
    spread, labels = memory.as_strided((3, columns), (gap, 1)), dut.put(labels)
    expectation.check_statistics(dut.kernels.softmax_statistics(spread, labels, 0.0))
    dut.kernels.softmax_gradient_(spread, labels, dut.put(expectation.factors), 0.0)
    expectation.check_gradient(torch.stack([row.cpu() for row in rows]))
