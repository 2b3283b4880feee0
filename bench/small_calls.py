"""Calls so small that their fixed cost is all there is, beside the plain torch that they replace."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import pymmperf
from bench import cross_entropy, segments
from bench.harness import Case, on_both_backends

_PLAIN = "plain torch"
_ROWS, _WIDTH, _RUNS = 64, 64, 8


def _with_gradient(call: Callable[[], Tensor], x: Tensor) -> Callable[[], object]:
    upstream = torch.ones_like(call())
    return lambda: torch.autograd.grad(call(), x, upstream, retain_graph=True)


def _copy_case(operation: str, has_gradient: bool) -> Case:
    x = torch.randn(_ROWS, _WIDTH, requires_grad=has_gradient)
    ours, plain = segments.OPERATIONS[operation](x, *([] if operation.startswith("zigzag") else [_RUNS]))
    assert torch.equal(ours(), plain())
    if has_gradient:
        source = ours.args[0]
        ours, plain = _with_gradient(ours, source), _with_gradient(plain, source)
    return Case({**on_both_backends(ours), _PLAIN: plain}, _PLAIN, rounds=25)


def _loss_case(tokens: int, width: int, vocabulary: int) -> Case:
    hidden, weight, labels = cross_entropy.random_problem(tokens, width, vocabulary, 0.0, torch.float32)
    operands = hidden.requires_grad_(), weight.requires_grad_()

    def step(loss: Callable[..., Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(loss(hidden, weight, labels), operands)

    contenders = {**on_both_backends(step(pymmperf.linear_cross_entropy)), _PLAIN: step(cross_entropy.eager_loss)}
    return Case(contenders, _PLAIN, rounds=25)


def _torch_greedy(costs: Tensor, ranks: int) -> Tensor:
    loads, destinations = torch.zeros(ranks, dtype=torch.int64), torch.empty_like(costs)
    for item in costs.argsort(descending=True).tolist():
        destinations[item] = rank = loads.argmin()
        loads[rank] += costs[item]
    return destinations


def _plan_case(ranks: int, items: int) -> Case:
    costs, owners = torch.randint(1, 1000, (items,)), torch.arange(items) % ranks
    contenders = on_both_backends(partial(pymmperf.plan_balance, costs, owners, ranks))
    return Case({**contenders, _PLAIN: partial(_torch_greedy, costs, ranks)}, _PLAIN, rounds=25)


def cases() -> Iterator[tuple[str, partial[Case]]]:
    for operation in segments.OPERATIONS:
        yield f"small {operation}", partial(_copy_case, operation, False)
        yield f"small {operation}, with backward", partial(_copy_case, operation, True)
    for shape in ((8, 32, 100), (32, 64, 1000), (128, 128, 4096), (256, 128, 6144)):
        yield "small loss {}x{}x{}".format(*shape), partial(_loss_case, *shape)
    yield "small plan_balance 2x4", partial(_plan_case, 2, 8)
