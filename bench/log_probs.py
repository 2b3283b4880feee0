"""Log-probabilities and entropy, forward and backward, beside TRL's head, verl's torch path and the products alone."""

import runpy
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pymmperf
from bench import peers
from bench.cross_entropy import random_problem
from bench.harness import Case, on_both_backends

LOG_PROB_BASELINE = "four products"
_TEMPERATURE = 0.7

Scores = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    every = (F.linear(hidden, weight).float() / _TEMPERATURE).log_softmax(1)
    return every.gather(1, labels.clamp(min=0)[:, None])[:, 0], -(every.exp() * every).sum(1)


def _trl(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    output = peers.trl_head(hidden, weight, labels, temperature=_TEMPERATURE, outputs=("log_probs", "entropy"))
    return output.log_probs[0], output.entropy[0]


@cache
def _verl_head() -> Any:
    """Only its one file is run, since importing the package needs Ray."""
    package = Path(find_spec("verl").origin).parent
    return runpy.run_path(str(package / "utils/experimental/torch_functional.py"))["FusedLinearForPPO"]()


def _verl(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return _verl_head()(hidden, weight, labels.clamp(min=0), _TEMPERATURE)


def _four_products(states: Tensor, weight: Tensor) -> Callable[[], object]:
    """The logits twice, in a warm buffer, and the two gradients."""
    logits = states.new_zeros(len(states), len(weight))

    def run() -> object:
        for _ in range(2):
            torch.mm(states, weight.T, out=logits)
        return logits @ weight, logits.T @ states

    return run


def case(shape: tuple[int, int, int, float], dtype: torch.dtype, device: torch.device, rounds: int) -> Case:
    """`shape` is the tokens, the width, the vocabulary and the share of tokens that is ignored."""
    hidden, weight, labels = (x.to(device) for x in random_problem(*shape, dtype))
    floor, counts = _four_products(hidden[labels != -100], weight.detach()), (labels != -100).float()
    operands = hidden.requires_grad_(), weight.requires_grad_()

    def step(scores: Scores) -> tuple[Tensor, ...]:
        log_probs, entropy = scores(hidden, weight, labels)
        return torch.autograd.grad(((log_probs + 0.5 * entropy) * counts).sum(), operands)

    ours = partial(pymmperf.linear_log_probs, temperature=_TEMPERATURE, return_entropy=True)
    contenders = {**on_both_backends(partial(step, ours)), LOG_PROB_BASELINE: floor}
    expected, facts = contenders["native"](), {}
    installed = {"eager": _eager, "TRL": find_spec("trl") and _trl, "verl": find_spec("verl") and _verl}
    for name, scores in installed.items():
        facts[name] = peers.verdict(scores and partial(step, scores), expected, "the native back end")
        if "relative error" in facts[name]:
            contenders[name] = partial(step, scores)
    return Case(contenders, LOG_PROB_BASELINE, rounds, facts)


def cases() -> Iterator[tuple[str, partial[Case]]]:
    for ignored in (0.0, 0.7):
        make_case = partial(case, (2048, 896, 32_000, ignored), torch.float32, torch.device("cpu"), 9)
        yield f"log-probabilities fp32 2048x896x32000 {ignored:.0%} ignored", make_case
