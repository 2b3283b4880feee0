"""What sequence parallelism does without communicating, for any number of ranks."""

import copy
import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from pymmperf import SequenceSharding, shard_batch, ulysses_attention, zigzag_shard
from pymmperf.context_parallel import sharding as sharding_module
from pymmperf.context_parallel.orders import divide_heads
from tests.support.helpers import assert_same_bits
from tests.support.parallel_reference import shard_positions, take_positions

X = -100


@pytest.fixture
def on_each_rank(monkeypatch):
    monkeypatch.setattr(sharding_module, "resolve_group", lambda group: group)

    def shardings(length, ranks, **options):
        groups = [SimpleNamespace(size=lambda: ranks, rank=lambda rank=rank: rank) for rank in range(ranks)]
        return [SequenceSharding(length, group, **options) for group in groups]

    return shardings


def random_orders(count):
    rng = random.Random(0)
    for _ in range(count):
        ranks, lengths = rng.choice([1, 2, 3, 4, 6, 8]), [rng.randint(0, 19) for _ in range(rng.randint(1, 4))]
        options = {"order": rng.choice(["contiguous", "zigzag", "hybrid"]), "pad_multiple": rng.choice([1, 1, 3, 4])}
        if options["order"] == "hybrid":
            options["ulysses_size"] = rng.choice([size for size in range(1, 9) if ranks % size == 0])
        if len(lengths) > 1:
            options["cu_seqlens"] = [0, *accumulate(lengths)]
        yield sum(lengths), ranks, options, rng


def test_shards_and_their_gradients_follow_the_definition(backend, on_each_rank):
    for length, ranks, options, _ in random_orders(150):
        x, expected = torch.randn(2, length, 3, requires_grad=True), shard_positions(length, ranks, **options)
        for sharding, positions in zip(on_each_rank(length, ranks, **options), expected, strict=True):
            ours, plain = sharding.split(x, fill=7, gradient_scale=2), take_positions(x, positions, 1, fill=7)
            assert torch.equal(ours, plain) and sharding.sizes == list(map(len, expected))
            upstream = torch.randn_like(plain)
            assert torch.equal(*torch.autograd.grad(ours, x, upstream), *torch.autograd.grad(plain, x, 2 * upstream))


@pytest.mark.parametrize("before", [(), (1,), (3,), (7, 11)], ids=str)
def test_blocks_are_made_and_joined_by_every_path(backend, on_each_rank, before):
    for length, ranks, options, rng in random_orders(60):
        division, dim = on_each_rank(length, ranks, **options)[0].division, len(before)
        whole = torch.randn(*before, length, 4)[..., :: rng.choice([1, 2])]
        shards = [take_positions(whole, positions, dim) for positions in shard_positions(length, ranks, **options)]
        blocks, scale = torch.cat([shard.flatten() for shard in shards]), rng.choice([1.0, 0.5])
        assert_same_bits(division.to_blocks(whole, dim, backend), blocks)
        assert_same_bits(division.from_blocks(blocks, whole.shape, dim, scale, backend), whole * scale)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_zigzag_agrees_with_torchs_head_tail_balancers(backend, on_each_rank, ranks):
    balancers = pytest.importorskip("torch.distributed.tensor.experimental._context_parallel._load_balancer")
    documents = [2 * ranks * blocks for blocks in (3, 1, 2)]
    length, cu_seqlens = sum(documents), [0, *accumulate(documents)]
    positions = torch.arange(length)

    def shards(**options):
        return [each.split(positions, dim=0) for each in on_each_rank(length, ranks, order="zigzag", **options)]

    order = balancers._HeadTailLoadBalancer(length, ranks, "cpu")._generate_indices()[0].tolist()
    assert torch.cat(shards()).tolist() == order
    assert torch.cat([zigzag_shard(positions, rank=rank, world_size=ranks) for rank in range(ranks)]).tolist() == order

    # torch lists each document's shards in rank order, one document after another.
    order = balancers._PerDocumentHeadTailLoadBalancer([documents], ranks, "cpu")._generate_indices()[0]
    by_rank = torch.cat([document.view(ranks, -1) for document in order.split(documents)], dim=1)
    assert torch.equal(torch.stack(shards(cu_seqlens=cu_seqlens)), by_rank)


def test_a_packed_batch_is_shifted_and_numbered_before_sharding(backend, on_each_rank):
    ids, pixels = torch.arange(10, 18)[None], torch.ones(8, 8)
    batch = {"input_ids": ids, "labels": ids.int(), "pixel_values": pixels, "marks": ids[..., None], "note": "a"}
    shardings = on_each_rank(8, 2, order="zigzag", cu_seqlens=torch.tensor([0, 5, 8], dtype=torch.int32))
    first, second = (shard_batch(batch, each, pad_token_id=1, dims={"marks": 1}) for each in shardings)
    assert shardings[0].padded_cu_seqlens.tolist() == [0, 8, 12]
    assert [part["input_ids"].tolist() for part in (first, second)] == [
        [[10, 11, 1, 1, 15, 1]],
        [[12, 13, 14, 1, 16, 17]],
    ]
    assert [part["shift_labels"].tolist() for part in (first, second)] == [
        [[11, 12, X, X, 16, X]],
        [[13, 14, X, X, 17, X]],
    ]
    assert [part["position_ids"].tolist() for part in (first, second)] == [[[0, 1, 0, 0, 0, 0]], [[2, 3, 4, 0, 1, 2]]]
    assert first["marks"].flatten().tolist() == [10, 11, 0, 0, 15, 0]
    assert first["pixel_values"] is pixels and first["note"] == "a" and "labels" not in first
    assert batch["input_ids"] is ids and "shift_labels" not in batch


def test_embeddings_and_given_positions_are_split_on_their_own_dims(on_each_rank):
    embeddings, positions = torch.randn(2, 5, 3, requires_grad=True), torch.randint(9, (3, 2, 5))
    labels, last = torch.arange(10).view(2, 5), on_each_rank(5, 2)[1]
    shard = shard_batch({"inputs_embeds": embeddings, "labels": labels}, last, ignore_index=-1)
    assert torch.equal(shard["inputs_embeds"], embeddings[:, 3:]) and shard["inputs_embeds"].requires_grad
    assert shard["shift_labels"].tolist() == [[4, -1], [9, -1]] and shard["position_ids"].tolist() == [[3, 4]] * 2
    shard = shard_batch({"position_ids": positions, "labels": labels, "shift_labels": labels}, last)
    assert torch.equal(shard["position_ids"], positions[..., 3:]) and torch.equal(shard["shift_labels"], labels[:, 3:])


@pytest.mark.parametrize(
    "heads, key_heads, ranks, expected",
    [(8, 4, 2, [2, 2]), (28, 4, 8, [1] * 8), (14, 2, 4, [1] * 4), (12, 3, 2, [3, 3]), (9, 3, 2, [4, 5])],
)
def test_key_heads_are_repeated_only_where_groups_are_split(heads, key_heads, ranks, expected):
    assert divide_heads(heads, key_heads, ranks)[1].sizes.tolist() == expected


def test_a_padded_split_and_a_gather_have_second_derivatives():
    sharding, x = SequenceSharding(3, None, pad_multiple=4), torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: sharding.gather(sharding.split(x, fill=2).sin().cumsum(1)).sin(), x)


def test_one_process_needs_no_group():
    sharding, x = SequenceSharding(5, None, order="zigzag"), torch.randn(1, 5, 2, requires_grad=True)
    whole = sharding.gather(sharding.split(x)).mul_(3)
    assert torch.equal(whole, 3 * x) and torch.equal(*torch.autograd.grad(whole.sum(), x), torch.full_like(x, 3))
    assert copy.deepcopy(sharding).group is sharding.group


@pytest.mark.parametrize(
    "options, kind, pattern",
    [
        ({"cu_seqlens": [1, 8]}, ValueError, r"cu_seqlens must start at 0, got \[1, 8\]"),
        ({"cu_seqlens": []}, ValueError, "cu_seqlens must start at 0"),
        ({"cu_seqlens": [0, 5, 3, 8]}, ValueError, r"cu_seqlens\[2\] = 3 follows 5"),
        ({"cu_seqlens": [0, 5, 7]}, ValueError, "cu_seqlens ends at 7, but the sequence has 8"),
        ({"cu_seqlens": torch.tensor([0.0, 8.0])}, TypeError, "cu_seqlens must hold integers"),
        ({"cu_seqlens": [[0, 8]]}, ValueError, "cu_seqlens must be 1-dimensional"),
        ({"order": "ring"}, ValueError, "order must be .* got 'ring'"),
        ({"order": "hybrid"}, ValueError, "ulysses_size=None"),
        ({"ulysses_size": 2}, ValueError, "order='contiguous' and ulysses_size=2"),
        ({"order": "hybrid", "ulysses_size": 3}, ValueError, "ulysses_size=3 does not divide the group's 4"),
        ({"sizes": [4, 4]}, ValueError, "sizes has 2 entries, but the group has 4"),
        ({"sizes": [4, 4, 1, 0]}, ValueError, "sizes add up to 9, but the sequence has 8"),
        ({"sizes": [9, -1, 0, 0]}, ValueError, r"sizes\[1\] must not be negative"),
        ({"sizes": [2] * 4, "order": "zigzag"}, ValueError, "sizes needs order='contiguous'"),
        ({"pad_multiple": 0}, ValueError, "pad_multiple must be at least 1"),
    ],
)
def test_bad_shardings(on_each_rank, options, kind, pattern):
    with pytest.raises(kind, match=pattern):
        on_each_rank(8, 4, **options)


def attention_on(sharding, *heads, tokens=2, **options):
    return ulysses_attention(max, *(torch.zeros(1, count, tokens, 3) for count in heads), sharding, **options)


@pytest.mark.parametrize(
    "call, kind, pattern",
    [
        (lambda s: s.split(torch.zeros(2, 7)), ValueError, "x has length 7 along dim 1, but the sequence has 8"),
        (lambda s: s.split(torch.zeros(8)), IndexError, "dim 1 is out of range"),
        (lambda s: s.split(torch.zeros(1, 8).byte(), fill=-100), ValueError, "fill=-100 cannot be stored"),
        (lambda s: s.split(torch.zeros(1, 8), gradient_scale="up"), TypeError, "gradient_scale .* 'up'"),
        (lambda s: s.gather(torch.zeros(2, 3)), ValueError, "x has length 3 along dim 1, but this rank's shard has 2"),
        (lambda s: shard_batch({"input_ids": torch.zeros(1, 9)}, s), ValueError, "input_ids has length 9"),
        (lambda s: shard_batch({"labels": torch.zeros(1, 8)}, s), TypeError, "labels must be int64"),
        (lambda s: shard_batch({"tokens": torch.zeros(1, 8)}, s), ValueError, r"no field to shard among \['tokens'\]"),
        (lambda s: shard_batch({}, s, dims={"mask": 1}), ValueError, "dims names 'mask'"),
        (lambda s: shard_batch({}, s.group), TypeError, "sharding must be a SequenceSharding"),
        (lambda s: attention_on(s, 4, 4, 4, tokens=8), ValueError, "query has length 8 .* shard has 2"),
        (lambda s: attention_on(s, 6, 4, 4), ValueError, "6 heads, which is not a multiple of key's 4"),
        (lambda s: attention_on(s, 4, 2, 1), ValueError, "key has 2 heads, but value has 1"),
        (lambda s: attention_on(s, 2, 2, 2), ValueError, "2 heads, fewer than the group's 4 ranks"),
        (lambda s: attention_on(s, 4, 4, 4, head_dim=-2), ValueError, "sequence_dim and head_dim must differ"),
    ],
)
def test_bad_calls(on_each_rank, call, kind, pattern):
    with pytest.raises(kind, match=pattern):
        call(on_each_rank(8, 4)[0])


def test_a_transposed_result_of_attention_is_refused():
    x = torch.zeros(1, 2, 5, 3)
    with pytest.raises(ValueError, match=r"attend returned shape \[1, 5, 2, 3\]"):
        ulysses_attention(lambda query, *_: query.transpose(1, 2), x, x, x, SequenceSharding(5, None))


def test_a_batch_must_bring_what_cannot_be_made_after_sharding():
    batch, sharding = {"input_ids": torch.ones(1, 7).long()}, SequenceSharding(7, None, pad_multiple=4)
    for extra, pattern in (
        ({"image_grid_thw": torch.ones(1, 3)}, "get_rope_index"),
        ({"cu_seq_lens_q": [0, 3, 7]}, "at 3"),
    ):
        with pytest.raises(ValueError, match=pattern):
            shard_batch(batch | extra, sharding)
    assert (
        shard_batch({"aux_labels": batch["input_ids"]}, sharding, dims={"aux_labels": 1})["aux_labels"][0, -1] == -100
    )
