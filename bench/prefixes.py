"""`share_prefixes` in one process: one image and prompt with several answers, and a batch with nothing to share."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import pymmperf
from bench.harness import Case

ANSWERS = 8
_IMAGE, _QUESTION, _ANSWER = (16, 16), 13, 60  # With the token before the image, the prompt has 270.
_SHARING, _BALANCING = "share_prefixes", "balance_tokens"
VARIANTS: dict[str, dict[str, bool] | None] = {
    "stock": None,
    _BALANCING: {_BALANCING: True},
    _SHARING: {_SHARING: True},
    "both": {_BALANCING: True, _SHARING: True},
}


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    yield f"prefixes, one prompt with {ANSWERS} answers", partial(_case, True, list(VARIANTS), "stock", 8)
    yield "prefixes, nothing to share", partial(_case, False, [_BALANCING, "both"], _BALANCING, 16)


def make_batch(has_one_prompt: bool) -> dict[str, Tensor]:
    """Different prompts still have images of one size, which is the dearest case for finding out that they differ."""
    from bench.tokens import job

    lengths = np.random.default_rng(0).integers(_ANSWER - 10, _ANSWER + 11, ANSWERS).tolist()
    samples = [job.Sample(seed, (_IMAGE,), _QUESTION, length) for seed, length in enumerate(lengths)]
    batch, prompt = job.collate(samples), samples[0].length - samples[0].answer
    if has_one_prompt:
        batch["input_ids"][:, :prompt] = batch["input_ids"][0, :prompt].clone()
        batch["pixel_values"] = batch["pixel_values"].chunk(ANSWERS)[0].repeat(ANSWERS, 1)
    return batch


def make_model(variant: str) -> Any:
    from bench.tokens import job

    model = job.make_model()
    if (options := VARIANTS[variant]) is not None:
        pymmperf.patch_model(model, **options)
    return model


def work_of(model: Any, batch: dict[str, Tensor]) -> float:
    """The multiply-adds of a forward and backward pass, by torch's profiler."""
    from bench.tokens.work import executed_work, products_skipped

    with products_skipped():
        return sum(executed_work(lambda: model(**batch).loss.backward()))


def _step(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Tensor]) -> None:
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _case(has_one_prompt: bool, variants: list[str], baseline: str, rounds: int) -> Case:
    batch, models = make_batch(has_one_prompt), {name: make_model(name) for name in variants}
    work = {name: work_of(model, batch) for name, model in models.items()}
    facts = {f"work of {baseline} over": {name: round(work[baseline] / x, 3) for name, x in work.items()}}
    steps: dict[str, Callable[[], object]] = {
        name: partial(_step, model, torch.optim.SGD(model.parameters(), lr=1e-3), batch)
        for name, model in models.items()
    }
    return Case(steps, baseline, rounds, facts)
