"""The fused loss, forward and backward, beside its peers and beside its three matrix products alone."""

import pydoc_data.topics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pymmperf
from bench.harness import Case, on_both_backends, seconds_per_call

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FLOOR = "three products"
_TORCH_CHUNK_SIZES = (128, 256, 512, 1024, 2048)

Problem = tuple[Tensor, Tensor, Tensor]  # hidden, weight, labels


def random_problem(tokens: int, width: int, vocabulary: int, ignored: float, dtype: torch.dtype) -> Problem:
    torch.manual_seed(0)
    labels = torch.randint(vocabulary, (tokens,))
    labels[torch.randperm(tokens)[: round(ignored * tokens)]] = -100
    return torch.randn(tokens, width).to(dtype), torch.randn(vocabulary, width).mul_(width**-0.5).to(dtype), labels


def _real_problem(tokens: int) -> Problem:
    """A trained head and its inputs, on the language reference that ships with Python."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    text = pydoc_data.topics.topics["specialnames"][: 8 * tokens]
    ids = AutoTokenizer.from_pretrained(REAL_MODEL)(text, return_tensors="pt").input_ids[0, : tokens + 1]
    with torch.no_grad():
        hidden = model.model(ids[None, :-1]).last_hidden_state[0]
    return hidden, model.lm_head.weight.detach().clone(), ids[1:]


def eager_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def _torch_chunked(rows: int) -> Callable[..., Tensor]:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return partial(F.linear_cross_entropy, options=options)


def _three_products(hidden: Tensor, weight: Tensor, labels: Tensor) -> Callable[[], object]:
    """On the labelled rows, in fp32, with the logits in a warm buffer and the gradients freshly allocated."""
    states, matrix = hidden.detach()[labels != -100].float(), weight.detach().float()
    logits = torch.zeros(len(states), len(matrix))

    def run() -> object:
        torch.mm(states, matrix.T, out=logits)
        return logits @ matrix, logits.T @ states

    return run


def _case(make_problem: Callable[[], Problem]) -> Case:
    hidden, weight, labels = make_problem()
    operands = hidden.requires_grad_(), weight.requires_grad_()

    def step(loss: Callable[..., Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(loss(hidden, weight, labels), operands)

    contenders = on_both_backends(step(pymmperf.linear_cross_entropy))
    contenders[_FLOOR] = _three_products(hidden, weight, labels)
    contenders["eager"] = step(eager_loss)
    expected = contenders["eager"]()
    for backend in ("native", "python"):
        with pymmperf.use_backend(backend):
            for ours, theirs in zip(contenders["native"](), expected, strict=True):
                assert (ours - theirs).norm() <= max(1e-3, 4 * torch.finfo(weight.dtype).eps) * theirs.norm()
    facts: dict[str, object] = {}
    if weight.dtype != torch.float32:
        return Case(contenders, _FLOOR, rounds=5, facts=facts)

    torch.compiler.reset()  # Otherwise a second shape would be compiled as dynamic.
    contenders["torch.compile"] = step(torch.compile(eager_loss))
    if hasattr(F, "linear_cross_entropy"):
        trials = {rows: step(_torch_chunked(rows)) for rows in _TORCH_CHUNK_SIZES if rows <= len(labels)}
        seconds = {rows: round(min(seconds_per_call(run) for _ in range(2)), 2) for rows, run in trials.items()}
        best = min(seconds, key=seconds.__getitem__)
        contenders[f"torch chunked, {best} rows"] = trials[best]
        facts["torch chunked, seconds by chunk size"] = seconds
    return Case(contenders, _FLOOR, rounds=9, facts=facts)


def _floor_case(make_problem: Callable[[], Problem]) -> Case:
    """Native beside the floor alone, in enough rounds to tell a few percent from a shared machine's noise."""
    hidden, weight, labels = make_problem()
    operands = hidden.requires_grad_(), weight.requires_grad_()

    def native() -> object:
        return torch.autograd.grad(pymmperf.linear_cross_entropy(hidden, weight, labels), operands)

    native()
    with torch.profiler.profile() as profile:
        seconds = seconds_per_call(native)
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")]
    share = 1 - sum(event.cpu_time_total for event in products) * 1e-6 / seconds
    facts = {"share of a native call outside its products": round(share, 3)}
    return Case({"native": native, _FLOOR: _three_products(hidden, weight, labels)}, _FLOOR, rounds=31, facts=facts)


def cases() -> Iterator[tuple[str, partial[Case]]]:
    for shape in ((2048, 896, 32_000), (1024, 896, 151_936)):
        for ignored in (0.0, 0.7):
            name = "loss fp32 {}x{}x{} ".format(*shape) + f"{ignored:.0%} ignored"
            yield name, partial(_case, partial(random_problem, *shape, ignored, torch.float32))
    yield "loss bf16 2048x896x32000", partial(_case, partial(random_problem, 2048, 896, 32_000, 0.0, torch.bfloat16))
    yield "loss fp32 2048 real tokens, SmolLM2-135M", partial(_case, partial(_real_problem, 2048))
    yield "floor 2048x896x32000", partial(_floor_case, partial(random_problem, 2048, 896, 32_000, 0.0, torch.float32))
    yield "floor 2048 real tokens, SmolLM2-135M", partial(_floor_case, partial(_real_problem, 2048))
