"""What one rank executes, sends and holds in the steps that it is given. Every rank of the group calls these."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor

import pymmperf
from bench.tokens import job
from bench.tokens.work import Work, executed_work, mark_parts, products_skipped
from pymmperf._utils.peak_memory import PeakMemory

# name: the options of patch_model, or None for the stock model
VARIANTS: dict[str, dict[str, bool] | None] = {
    "stock": None,
    "default patch": {},
    "balance_tokens": {"balance_tokens": True},
}


def _model(name: str, patch_options: dict[str, Any] | None) -> Any:
    model = mark_parts(job.make_model(name))
    if patch_options is not None:
        pymmperf.patch_model(model, **patch_options)
    return model


def work_of(name: str, variant: str, steps: Sequence[job.Step]) -> list[Work]:
    model, batches = _model(name, VARIANTS[variant]), (job.collate(step[dist.get_rank()]) for step in steps)
    with products_skipped():
        return [executed_work(lambda batch=batch: model(**batch).loss.backward()) for batch in batches]


def bytes_sent(name: str, steps: Sequence[job.Step], **patch_options: Any) -> int:
    """To other ranks, forward and backward. The encoder is not balanced, so this is for the decoder and the head."""
    model, stock, sent = _model(name, {"balance_encoder": False, **patch_options}), dist.all_to_all_single, 0

    def counted(output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, **options: Any) -> Any:
        nonlocal sent
        parts = input.split(list(input_split_sizes)) if input_split_sizes else input.tensor_split(dist.get_world_size())
        sent += input.nbytes - parts[dist.get_rank()].nbytes
        return stock(output, input, output_split_sizes, input_split_sizes, **options)

    with mock.patch.object(dist, "all_to_all_single", counted), products_skipped():
        for step in steps:
            model(**job.collate(step[dist.get_rank()])).loss.backward()
    return sent


def work_and_bytes(name: str, steps: Sequence[job.Step]) -> tuple[dict[str, list[Work]], int]:
    """The stock model runs the first step only, which checks the closed form that gives the rest."""
    work = {variant: work_of(name, variant, steps[:1] if variant == "stock" else steps) for variant in VARIANTS}
    return work, bytes_sent(name, steps, balance_tokens=True)


def min_ulysses_bytes(config: Any, tokens: int, ranks: int) -> float:
    """Sent by all ranks: each layer's queries, keys, values and outputs, and their gradients, in fp32.

    It leaves out padding, and the copies of keys and values that Ulysses needs with more ranks than they have heads.
    """
    text = config.text_config
    width = 2 * text.hidden_size * (1 + text.num_key_value_heads / text.num_attention_heads)
    return 2 * 4 * width * text.num_hidden_layers * tokens * (ranks - 1) / ranks


def peak_bytes(name: str, variant: str, step: job.Step) -> int:
    """The rise of the resident set in a forward and backward pass, when the parameters' gradients exist already."""
    model, batch = _model(name, VARIANTS[variant]), job.collate(step[dist.get_rank()])
    model(**batch).loss.backward()
    with PeakMemory() as memory:
        model(**batch).loss.backward()
    return memory.rise
