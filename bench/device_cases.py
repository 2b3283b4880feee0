"""The cases of an accelerator: its own ceilings, the segment copy and the loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pymmperf
from bench import log_probs, peers
from bench.device_shapes import CopyShape, LossShape, Shapes
from bench.harness import Case, on_both_backends
from bench.segments import OPERATIONS

COPY_CEILING, PRODUCT_CEILING = "ceiling: device copy", "ceiling: bf16 matrix product"
COPY_BASELINE, LOSS_BASELINE = "clone", "three products"
_LOW_MEMORY_BYTES = 1 << 30


def cases(device: torch.device, shapes: Shapes) -> Iterator[tuple[str, partial[Case]]]:
    yield COPY_CEILING, partial(_copy_ceiling, device, shapes.ceiling_copy_bytes)
    yield PRODUCT_CEILING, partial(_product_ceiling, device, shapes.ceiling_product_size)
    for copy in shapes.copies:
        yield copy.name, partial(_copy_case, device, copy)
    for loss in shapes.losses:
        yield loss.name, partial(_loss_case, device, loss)
    for loss in shapes.losses[:2]:
        name = loss.name.replace("loss", "log-probabilities")
        yield name, partial(log_probs.case, loss, torch.bfloat16, device, 5)


def with_rates(result: dict[str, Any]) -> dict[str, Any]:
    """Adds the baseline's speed to the facts, if they say how much work it does."""
    facts = result["facts"]
    seconds = next(row["median_seconds"] for row in result["contenders"] if row["name"] == result["baseline"])
    for work, rate, unit in (("bytes read and written", "GB/s", 1e9), ("floating-point operations", "TFLOP/s", 1e12)):
        if work in facts:
            facts[rate] = round(facts[work] / seconds / unit, 1)
    return result


def _random(device: torch.device, rows: int, width: int, scale: float = 1.0) -> Tensor:
    """From the host's generator, so that every card gets the same numbers. Zeros would flatter a matrix product."""
    return torch.randn(rows, width).mul_(scale).bfloat16().to(device)


def _repeated_random(device: torch.device, rows: int, width: int) -> Tensor:
    """Quick to make. The period is a prime, so that a run from the wrong place shows."""
    period = min(rows, 1021)
    return _random(device, period, width).repeat(-(-rows // period), 1)[:rows]


def _copy_ceiling(device: torch.device, size: int) -> Case:
    source = _repeated_random(device, size // 2048, 1024)
    copy = partial(torch.empty_like(source).copy_, source)
    return Case({"copy_": copy}, "copy_", rounds=9, facts={"bytes read and written": 2 * source.nbytes})


def _product_ceiling(device: torch.device, size: int) -> Case:
    left, right = _random(device, size, size), _random(device, size, size)
    product = partial(torch.mm, left, right.T, out=torch.empty_like(left))
    return Case({"mm": product}, "mm", rounds=9, facts={"floating-point operations": 2 * size**3})


def _copy_case(device: torch.device, shape: CopyShape) -> Case:
    x = _repeated_random(device, shape.rows, shape.width)
    ours, plain = OPERATIONS[shape.operation](x, *([shape.runs] if shape.runs else []))
    result = plain()
    for backend in ("native", "python"):
        with pymmperf.use_backend(backend):
            if not torch.equal(ours(), result):
                raise RuntimeError(f"{shape.name}: the {backend} back end differs from plain torch")
    contenders = {**on_both_backends(ours), "plain torch": plain, COPY_BASELINE: result.clone}
    if device.type == "cuda":
        contenders["native, new table"] = partial(_with_a_new_table, ours)
    return Case(contenders, COPY_BASELINE, rounds=7, facts={"bytes read and written": 2 * result.nbytes})


def _with_a_new_table(copy: Callable[[], Tensor]) -> Tensor:
    """A GPU keeps the tables of recent copies, which does not help where the lengths change with every batch."""
    from pymmperf.backend.cuda import segments

    segments._plan.cache_clear()
    return copy()


def _three_products(states: Tensor, weight: Tensor) -> Callable[[], object]:
    """Each in one call, with the logits in a warm buffer."""
    logits = states.new_empty(len(states), len(weight))

    def run() -> object:
        torch.mm(states, weight.T, out=logits)
        return logits @ weight, logits.T @ states

    return run


def _loss_case(device: torch.device, shape: LossShape) -> Case:
    torch.default_generator.manual_seed(0)
    labels = torch.randint(shape.vocabulary, (shape.tokens,))
    labels[torch.randperm(shape.tokens)[: round(shape.ignored * shape.tokens)]] = -100
    hidden = _random(device, shape.tokens, shape.width)
    weight = _random(device, shape.vocabulary, shape.width, shape.width**-0.5)
    states = hidden.index_select(0, (labels != -100).nonzero()[:, 0].to(device))
    floor = _three_products(states, weight.detach())
    operands, labels = (hidden.requires_grad_(), weight.requires_grad_()), labels.to(device)

    def step(loss: peers.Loss) -> list[Tensor]:
        value = loss(hidden, weight, labels)
        return [value.detach(), *torch.autograd.grad(value, operands)]

    contenders = {**on_both_backends(partial(step, pymmperf.linear_cross_entropy)), LOSS_BASELINE: floor}
    with pymmperf.use_backend("python"):
        expected = contenders["fallback"]()
    if not (error := peers.largest_error(contenders["native"](), expected)) <= peers.TOLERANCE:
        raise RuntimeError(f"{shape.name}: the native back end differs from the fallback by {error:.2g}")
    facts: dict[str, Any] = {
        "floating-point operations": 6 * len(states) * weight.numel(),
        "bytes of gradients and fp32 accumulator": hidden.nbytes + weight.nbytes + 4 * weight.numel(),
    }
    low_memory = partial(pymmperf.linear_cross_entropy, low_memory=True, workspace_bytes=_LOW_MEMORY_BYTES)
    for name, loss in {"native, low memory": low_memory, **peers.losses(device.type)}.items():
        facts[name] = peers.verdict(loss and partial(step, loss), expected, "the fallback")
        if "relative error" in facts[name]:
            contenders[name] = partial(step, loss)
    return Case(contenders, LOSS_BASELINE, rounds=5, facts=facts)
