"""The head sharded along the vocabulary."""

from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import pymmperf
from pymmperf import SequenceSharding, causal_lm_loss, linear_cross_entropy
from pymmperf.loss import vocabulary
from tests.support.grid import grid, mixed_backends
from tests.support.loss_reference import EVERY_OPTION, problem
from tests.support.parallel_reference import MODES, assert_close, averaged, samples_of, step_loss
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.sharded_head import assert_equals_the_whole_head, own_rows


@on_ranks(2, 4)
def test_uneven_vocabulary_shards_with_every_option():
    only_last = own_rows([0] * (dist.get_world_size() - 1) + [53])
    option_sets = [{}, EVERY_OPTION | {"token_weights": torch.randint(3, (3, 7)), "ignore_index": 45}]
    for backend, reduction, options in product(("native", "python"), ("mean", "sum", "none"), option_sets):
        *operands, labels = problem(dtype=torch.float64)
        labels[labels == -100] = options.get("ignore_index", -100)
        upstream = torch.randn(3, 7).double() if reduction == "none" else 0.5
        for rows in (own_rows(), only_last):
            with pymmperf.use_backend(backend):
                assert_equals_the_whole_head(
                    operands, labels, rows, 1e-10, 28_000, upstream, reduction=reduction, **options
                )


@on_ranks(2, 4)
def test_vocabulary_shards_in_low_precision_and_with_different_budgets():
    for turn, (dtype, tolerance) in enumerate([(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)]):
        *operands, labels = problem(dtype=dtype)
        with mixed_backends(turn):
            assert_equals_the_whole_head(operands, labels, own_rows(), tolerance, 28_000 << 3 * dist.get_rank())


@on_ranks(2, 4)
def test_a_vocabulary_shard_that_is_all_masked_and_a_batch_with_no_labels():
    for turn in range(2):
        hidden, weight, bias, labels = problem(dtype=torch.float64)
        bias.data[30:], labels[labels >= 30] = -torch.inf, -100
        with mixed_backends(turn):
            assert_equals_the_whole_head((hidden, weight, bias), labels, own_rows(), 1e-10)
            assert_equals_the_whole_head((hidden, weight, bias), labels.fill_(-100), own_rows(), 0, reduction="sum")


@on_ranks(2, 4)
def test_each_chunk_takes_one_small_collective():
    hidden, weight, _, labels = problem((40,), ignored=0)

    def run():
        options = {"vocab_group": dist.group.WORLD, "workspace_bytes": 28_000}
        linear_cross_entropy(hidden, weight[own_rows()], labels, **options).backward()

    run()  # The first call also teaches the ranks its options.
    with (
        mock.patch.object(vocabulary, "all_gather_equal", wraps=vocabulary.all_gather_equal) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as add_up,
        counted_collectives() as counts,
    ):
        run()
    chunks = [call.args[0] for call in gather.call_args_list]
    assert len(chunks) > 2 and counts == {"all_gather": 1 + len(chunks), "all_reduce": 1}
    assert sum(x.nbytes for x in chunks) == 40 * 4 * 4 and add_up.call_args.args[0].shape == hidden.shape


@on_ranks(2, 4)
def test_a_sharded_head_with_context_parallelism():
    mesh = grid(2)
    rows = [slice(0, 20), slice(20, 53)][mesh.get_local_rank("inner")]
    sharding = SequenceSharding(9, mesh["outer"], order="zigzag", cu_seqlens=[0, 4, 9])
    for turn, (mode, fused) in enumerate(product(MODES, (True, False))):
        hidden, weight, bias, labels = problem((2, 9), dtype=torch.float64)
        expected = step_loss(mode, [[samples_of(hidden, weight, labels, [0, 4, 9], bias=bias, **EVERY_OPTION)]])
        of_hidden, of_weight = torch.autograd.grad(expected, (hidden, weight))
        options = {"mode": mode, "sharding": sharding, "vocab_group": mesh["inner"], **EVERY_OPTION}
        with mixed_backends(turn // 2):
            shard = sharding.split(hidden)
            if fused:
                loss, logged = causal_lm_loss(shard, weight[rows], labels, bias=bias[rows], **options)
            else:
                loss, logged = causal_lm_loss(F.linear(shard, weight[rows], bias[rows]), None, labels, **options)
        ours = averaged(torch.autograd.grad(loss, (hidden, weight)), sharding.group)
        if not fused:  # The layer that made the logits would sum this.
            dist.all_reduce(ours[0], group=mesh.get_group("inner"))
        assert_close([logged, ours[0], ours[1][rows]], [expected, of_hidden, of_weight[rows]], note=(mode, fused))


@on_ranks(2, 4)
def test_errors_of_a_sharded_head_are_raised_on_all_ranks():
    hidden, weight, _, labels = problem(ignored=0)
    good = {"hidden": hidden, "weight": weight[own_rows()], "labels": labels, "vocab_group": dist.group.WORLD}
    mistakes = [
        ({"labels": labels[:2]}, ValueError, r"rank 1 .* labels has shape \[2, 7\]"),
        ({"labels": labels.flip(0)}, ValueError, "need the same labels, but ranks 0 and 1 differ"),
        ({"z_loss": 0.1}, ValueError, "z_loss is 0.0 on rank 0 of the group, but 0.1 on rank 1"),
        ({"hidden": hidden.detach()}, ValueError, r"requires_grad of .* but \[False, True, False\] on rank 1"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
    ]
    for changes, kind, pattern in mistakes:
        with pytest.raises(kind, match=pattern):
            linear_cross_entropy(**good | (changes if dist.get_rank() == 1 else {}))
    with pytest.raises(IndexError, match=r"= 53 is outside the vocabulary \[0, 53\)"):
        linear_cross_entropy(**good | {"labels": torch.full_like(labels, 53)})
