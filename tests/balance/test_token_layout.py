"""The layout and the attention by document, against dense attention on each owner's padded batch."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pymmperf._utils.versions import lower_right_causal_bias
from pymmperf.balance.tokens.attention import DocumentAttention, bucket_by_length
from pymmperf.balance.tokens.layout import DecoderCost, RankBatch, TokenLayout
from pymmperf.balance.tokens.prefixes import find_prefixes
from pymmperf.context_parallel.documents import find_documents
from pymmperf.distributed.groups import SOLO
from tests.support.flash_reference import flash_attn_varlen_func
from tests.support.ranks import counted_collectives, on_ranks

HEADS, KEY_HEADS, DIM = 4, 2, 3


def random_mask(generator, longest):
    """Numbers the documents of each row. It has padding on both sides, and holes."""
    rows, tokens = generator.integers(1, 4), generator.integers(1, longest + 1)
    numbers = 1 + np.cumsum(generator.random((rows, tokens)) < generator.choice([0, 0.1]), axis=1)
    left, right = generator.integers(0, tokens // 2 + 1, (2, rows, 1))
    is_real = (np.arange(tokens) >= left) & (np.arange(tokens) < tokens - right)
    return torch.from_numpy(numbers * (is_real & (generator.random((rows, tokens)) >= generator.choice([0, 0.2, 1]))))


def layout_of(masks, cost, group):
    documents = [find_documents({"input_ids": mask, "attention_mask": mask}) for mask in masks]
    return TokenLayout([RankBatch.of(each) for each in documents], documents[group.rank()].is_real, cost, group)


def dense_attention(query, key, value, mask, window):
    """On [rows, tokens, heads, dim], with zeros for padding."""
    place = (mask != 0).cumsum(1)
    distance = place[:, :, None] - place[:, None]
    sees = (mask[:, :, None] == mask[:, None]) & (distance >= 0) & (distance < (window or 10**6))
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(q, k, v, sees[:, None], enable_gqa=True).transpose(1, 2)
    return output * (mask != 0)[..., None, None]


def attend_as(kernel, window):
    def attend(query, key, value, mask, **bounds):
        if kernel == "flash":
            q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
            sides = (-1, -1) if window is None else (window - 1, 0)
            return flash_attn_varlen_func(q, k, v, *map(bounds.get, FLASH_BOUNDS), causal=True, window_size=sides)[None]
        is_causal = kernel == "sdpa" and mask is None
        return F.scaled_dot_product_attention(query, key, value, mask, 0, is_causal, enable_gqa=True).transpose(1, 2)

    return attend


FLASH_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def check_random_calls(group, calls):
    seen = {"cuts": 0, "idle ranks": 0, "zigzags": 0}
    for seed in range(calls):
        generator = np.random.default_rng(seed)
        masks = [random_mask(generator, generator.choice([2, 12, 150])) for _ in range(group.size())]
        kernel, window = ("sdpa", "eager", "flash")[seed % 3], (None, 1, 5, 40)[seed % 4]
        layout = layout_of(masks, DecoderCost(linear=4, quadratic=seed % 2), group)
        mask = masks[group.rank()]
        shapes = [(*mask.shape, heads, DIM) for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)]
        *inputs, gradient = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
        with counted_collectives() as counts:
            packed = (x.transpose(1, 2) for x in layout.dispatch(inputs))
            output = DocumentAttention(layout, kernel)(attend_as(kernel, window), *packed, window)
            (output,) = layout.combine([output[0]])
        assert counts.total() == 2 * bool(layout.tokens_moved) + bool(layout.cuts and window != 1)
        expected = dense_attention(*inputs, mask, window)
        torch.testing.assert_close(output, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x, inputs, gradient) for x in (output, expected)))
        seen["cuts"] += layout.cuts
        seen["idle ranks"] += len(set(layout._plan.ranks)) < group.size()
        seen["zigzags"] += len(set(zip(layout._plan.documents, layout._plan.ranks, strict=True))) < len(layout.lengths)
    return seen


def test_one_process_drops_padding(backend):
    assert check_random_calls(SOLO, 12)["cuts"] == 0


@on_ranks(2, 4)
def test_attention_and_its_gradients_equal_the_owners():
    assert all(check_random_calls(dist.group.WORLD, 24).values())


@on_ranks(4)
def test_random_trees_of_shared_beginnings():
    """A token's inputs depend on its word and its depth, and words are mostly equal, so documents form deep trees."""
    group, cuts_in_trees = dist.group.WORLD, 0
    for seed in range(24):
        generator, batches = np.random.default_rng(seed), []
        kernel, window = ("sdpa", "eager", "flash")[seed % 3], (None, 1, 5, 40)[seed % 4]
        for rank in range(group.size()):
            masks = random_mask(generator, generator.choice([2, 12, 90]))
            masks = masks.repeat(generator.integers(1, 4), 1)
            documents = find_documents({"input_ids": masks, "attention_mask": masks})
            batch = RankBatch.of(documents)
            words = (generator.random(batch.lengths.sum()) < 0.05).astype(np.int64)
            found = find_prefixes(words[:, None], batch.lengths, np.ones(len(words), bool), lambda count, _: count > 1)
            batches.append(batch if found is None else RankBatch.from_sizes(batch.sharing(found).as_sizes()))
            if rank == group.rank():
                mask, is_real, prefixes, rows = masks, documents.is_real, found, torch.zeros_like(masks)
                depths = np.arange(len(words)) - np.repeat(np.cumsum(batch.lengths) - batch.lengths, batch.lengths)
                rows[mask != 0] = torch.from_numpy(2 * depths + words)
        layout = TokenLayout(batches, is_real, DecoderCost(4, seed % 2, window=window), group, prefixes)
        tables = [
            torch.randn(180, n, DIM, dtype=torch.float64, requires_grad=True) for n in (HEADS, KEY_HEADS, KEY_HEADS)
        ]
        packed = (x.transpose(1, 2) for x in layout.dispatch([table[rows] for table in tables]))
        (output,) = layout.combine([DocumentAttention(layout, kernel)(attend_as(kernel, window), *packed, window)[0]])
        expected = dense_attention(*(table[rows] for table in tables), mask, window)
        torch.testing.assert_close(output, expected)
        gradient = torch.randn_like(output)
        torch.testing.assert_close(*(torch.autograd.grad(x, tables, gradient) for x in (output, expected)))
        cuts_in_trees += layout.cuts * any(batch.skipped for batch in batches)
    assert cuts_in_trees > 24


@on_ranks(2)
def test_the_report_counts_padding_loads_cuts_and_bytes():
    masks = [torch.tensor([[1] * 10, [1] * 2 + [0] * 8]), torch.tensor([[0] * 3])]
    layout = layout_of(masks, DecoderCost(linear=1, quadratic=0), dist.group.WORLD)
    layout.dispatch([torch.zeros(*masks[dist.get_rank()].shape, 5)])
    report = layout.report()
    assert (report.items, report.padding_dropped, report.items_moved, report.cuts) == (12, 11, 6, 1)
    assert (report.busiest_before, report.busiest_after, report.mean_load, report.bytes_moved) == (20, 6, 6, 6 * 5 * 4)
    assert (report + report).cuts == 2


@pytest.mark.parametrize("median", [20, 500])
def test_documents_of_like_length_share_a_call_with_little_padding(median):
    lengths = np.sort(np.random.default_rng(0).lognormal(np.log(median), 1, 200).astype(np.int64) + 1)[::-1]
    buckets = list(bucket_by_length(lengths))
    assert np.array_equal(np.concatenate(buckets), lengths)
    assert len(buckets) < 40
    assert sum(len(each) * each[0] ** 2 for each in buckets) < 1.25 * (lengths**2).sum()


def test_the_bias_for_a_later_piece_on_a_gpu_is_aligned_with_the_last_key():
    query, key = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    bias, expected = lower_right_causal_bias(3, 7), torch.ones(3, 7, dtype=torch.bool).tril(4)
    torch.testing.assert_close(*(F.scaled_dot_product_attention(query, key, key, mask) for mask in (bias, expected)))
    assert bias.numel() == 0


def test_a_long_document_costs_only_its_windows():
    mask, pairs = torch.ones(1, 1000), []
    query, key = torch.randn(1, 1000, HEADS, DIM), torch.randn(1, 1000, KEY_HEADS, DIM)

    def attend(query, key, *more):
        pairs.append(query.shape[2] * key.shape[2])
        return attend_as("sdpa", 50)(query, key, *more)

    attention = DocumentAttention(layout_of([mask], DecoderCost(1, 1), SOLO), "sdpa")
    output = attention(attend, *(x.transpose(1, 2) for x in (query, key, key)), 50)
    torch.testing.assert_close(output, dense_attention(query, key, key, mask, 50))
    assert sum(pairs) < 2 * 1000 * 50
