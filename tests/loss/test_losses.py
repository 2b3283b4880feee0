"""The causal-LM loss under data and context parallelism."""

from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import pymmperf
from pymmperf import SequenceSharding, causal_lm_loss, loss_denominator
from pymmperf.loss.reshard import reshard_tokens
from pymmperf.loss.vocabulary import Head
from tests.support.grid import grid, mixed_backends, orders
from tests.support.loss_reference import problem
from tests.support.parallel_reference import MODES, assert_close, averaged, samples_of, shard_positions, step_loss
from tests.support.ranks import counted_collectives, on_ranks

LENGTH, VOCABULARY = 13, 11
PACKINGS = [0, 5, 9, 13], [0, 3, 4, 10, 13], [0, 13], [0, 2, 4, 9, 13]
# Replica 0's labels: samples with none and with unequal counts, and none for the first of two shards in any order.
SPARSE_PADDED, SPARSE_PACKED = [[0, 9, 10, 11], [], [8, 9]], [[5, 8, 9, 11, 12]]


def micro_batch(replica, packed):
    """Inputs, labels and bounds."""
    generator = torch.Generator().manual_seed(replica)
    shape = 1 if packed else 3 - replica % 2, LENGTH
    labelled = torch.rand(shape, generator=generator) < 0.7
    if replica == 0:
        for row, positions in zip(labelled.fill_(False), SPARSE_PACKED if packed else SPARSE_PADDED, strict=True):
            row[positions] = True
    labels = torch.randint(VOCABULARY, shape, generator=generator).masked_fill(~labelled, -100)
    return torch.randn(*shape, 4, generator=generator), labels, PACKINGS[replica] if packed else None


def parameters(dtype):
    generator = torch.Generator().manual_seed(9)
    shapes = (4, 4), (4, 4), (VOCABULARY, 4), (VOCABULARY,)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def one_process(mode, batches):
    before, inside, weight, bias = wide = parameters(torch.float64)
    replicas = [[samples_of((x.double() @ before @ inside).tanh(), weight, y, c, bias=bias)] for x, y, c in batches]
    loss = step_loss(mode, replicas)
    return [loss, loss, *torch.autograd.grad(loss, wide)]


def check_the_matrix(cp_size):
    mesh = grid(cp_size)
    for mode, packed in product(MODES, (False, True)):
        batches = [micro_batch(replica, packed) for replica in range(mesh.size(0))]
        expected, (x, labels, cu_seqlens) = one_process(mode, batches), batches[mesh.get_local_rank("outer")]
        heads = ("resharded", "fused", "logits") if cp_size > 1 else ("fused", "logits")
        for order, head, backend in product(orders(cp_size) if cp_size > 1 else [None], heads, ("native", "python")):
            before, inside, weight, bias = own = parameters(torch.float32)
            options = {"mode": mode, "dp_group": mesh["outer"], "reshard": head == "resharded"}
            with pymmperf.use_backend(backend):
                if order is None:
                    states, options["cu_seqlens"] = x @ before, cu_seqlens
                else:
                    options["sharding"] = SequenceSharding(LENGTH, mesh["inner"], cu_seqlens=cu_seqlens, **order)
                    states = options["sharding"].split(x @ before)
                hidden = (states @ inside).tanh()
                if head == "logits":
                    loss, logged = causal_lm_loss(F.linear(hidden, weight, bias), None, labels, **options)
                else:
                    loss, logged = causal_lm_loss(hidden, weight, labels, bias=bias, **options)
            actual = averaged([loss, logged, *torch.autograd.grad(loss, own)])
            assert_close(actual, expected, 5e-6, (mode, packed, order, head, backend))


@on_ranks(2, 4)
def test_the_matrix_without_context_parallelism():
    check_the_matrix(1)


@on_ranks(2, 4)
def test_the_matrix_with_two_context_parallel_ranks():
    for packed, order in product((False, True), orders(2)):
        _, labels, cu_seqlens = micro_batch(0, packed)
        first_shard = shard_positions(LENGTH, 2, cu_seqlens=cu_seqlens, **order)[0]
        inside = [at + 1 for at in first_shard if at >= 0 and at + 1 not in (cu_seqlens or [LENGTH])]
        assert (labels[:, inside] == -100).all()
    check_the_matrix(2)


@on_ranks(4)
def test_the_matrix_with_four_context_parallel_ranks():
    check_the_matrix(4)


@on_ranks(2, 4)
def test_labels_are_assigned_evenly_and_only_the_surplus_moves():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    sharding = SequenceSharding(8 * ranks, dist.group.WORLD)
    for counts in ([0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 3], [0, 8, 0, 8], [3, 3, 3, 3], [7, 0, 2, 4], [2, 3, 3, 2]):
        counts = counts[-ranks:]
        hidden, weight, _, labels = problem((1, 8 * ranks), dtype=torch.float64, ignored=0)
        labels[0, (torch.arange(8) >= torch.tensor(counts)[:, None]).flatten()] = -100
        watch = mock.patch.object(Head, "results", autospec=True, side_effect=Head.results)
        watch_exchange = mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
        with mixed_backends(), watch as fused, watch_exchange as exchange:
            loss, logged = causal_lm_loss(sharding.split(hidden), weight, labels, sharding=sharding, shifted=True)
        expected = F.cross_entropy(hidden[0] @ weight.T, labels[0], reduction="sum") / max(1, sum(counts))
        gradients = averaged(torch.autograd.grad(loss, (hidden, weight)))
        assert_close([logged, *gradients], [expected, *torch.autograd.grad(expected, (hidden, weight))])

        assigned = len(fused.call_args.args[1])
        sent = sum(call.args[1].nbytes for call in exchange.call_args_list) // hidden[0, 0].nbytes
        assert sum(counts) // ranks <= assigned <= -(-sum(counts) // ranks) and sent == max(0, counts[rank] - assigned)


@on_ranks(2, 4)
def test_tokens_go_where_they_are_sent_and_their_gradients_come_back():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    sharding, whole = (
        SequenceSharding(7, dist.group.WORLD, order="zigzag"),
        torch.arange(14.0).view(2, 7, 1).requires_grad_(),
    )
    tokens = np.array([0, 2, 3, 6, 7, 11, 12])
    destinations = np.minimum(np.arange(7) // (7 // ranks), ranks - 1)
    rows, arrived = reshard_tokens(sharding.split(whole), tokens, sharding, destinations)
    assert rows.flatten().tolist() == arrived.tolist() and sorted(arrived) == tokens[destinations == rank].tolist()
    (gradient,) = averaged(torch.autograd.grad(rows.sum() * (rank + 1) * ranks, whole))
    assert gradient.flatten()[tokens].tolist() == (destinations + 1).tolist() and gradient.count_nonzero() == 7


@on_ranks(2, 4)
def test_shares_add_up_when_gradients_are_summed():
    hidden, weight, _, labels = problem((2, 9), dtype=torch.float64)
    sharding = SequenceSharding(9, dist.group.WORLD, order="zigzag")
    with torch.no_grad():
        share, logged = causal_lm_loss(sharding.split(hidden), weight, labels, sharding=sharding, gradient_scale=1)
    dist.all_reduce(share)
    assert_close([share, logged], [step_loss("micro_batch_mean", [[samples_of(hidden, weight, labels)]])] * 2)


@on_ranks(2, 4)
def test_a_step_may_have_more_micro_batches_on_one_rank():
    ranks, labels = dist.get_world_size(), torch.zeros(2, 5, dtype=torch.long)
    batches = [labels] * dist.get_rank()
    mean_batches = (ranks - 1) / 2
    for mode, each in {"micro_batch_mean": 1, "sample_mean": 2, "token_mean": 8, "sqrt_weighted": 8 / 5**0.5}.items():
        assert loss_denominator(batches, mode=mode) == pytest.approx(each * mean_batches, rel=1e-14)
    assert loss_denominator(batches, mode="token_sum") == 1
    assert loss_denominator(batches, mode="token_mean", shifted=bool(batches)) == 10 * mean_batches


@on_ranks(2, 4)
def test_a_local_mode_needs_no_other_rank():
    hidden, weight, _, labels = problem()
    with counted_collectives() as seen:
        causal_lm_loss(hidden, weight, labels, mode="sample_mean")
        causal_lm_loss(hidden, weight, labels, mode="token_mean", denominator=5)
    assert not seen


@on_ranks(2, 4)
def test_one_ranks_error_is_raised_on_the_whole_grid():
    mesh, is_last = grid(2), dist.get_rank() == dist.get_world_size() - 1
    hidden, weight, _, labels = problem((1, 8), ignored=0)
    sharding = SequenceSharding(8, mesh["inner"])
    good = {"hidden": sharding.split(hidden), "weight": weight, "labels": labels, "sharding": sharding}
    good |= {"mode": "token_mean", "dp_group": mesh["outer"]}
    mistakes = [
        ({"hidden": hidden}, ValueError, r"hidden has shape \[1, 8, 16\]"),
        ({"hidden": good["hidden"].detach()}, ValueError, "requires_grad of hidden is True on rank 0"),
        ({"labels": labels + 53}, IndexError, "outside the vocabulary"),
        ({"labels": labels.flip(1)}, ValueError, "need the same whole labels"),
        ({"cu_seqlens": [0, 9]}, ValueError, "cu_seqlens ends at 9"),
        ({"mode": "sqrt_weighted"}, ValueError, "mode is token_mean on rank 0 of the group, but sqrt_weighted on"),
        ({"sharding": SequenceSharding(8, mesh["inner"], order="zigzag")}, ValueError, "need the same sharding"),
        ({"workspace_bytes": 8}, ValueError, "workspace_bytes=8"),
    ]
    for changes, kind, pattern in mistakes:
        with pytest.raises(kind, match=pattern):
            causal_lm_loss(**good | (changes if is_last else {}))
    with pytest.raises(TypeError, match="labels must be a tensor"):
        loss_denominator([None if is_last else labels], mode="token_mean")
    assert causal_lm_loss(**good)[1] > 0


@on_ranks(2)
def test_data_parallel_ranks_with_different_or_misspelt_options_all_raise():
    hidden, weight, _, labels = problem(ignored=0)
    differing = {"mode": "sqrt_weighted", "ignore_index": 3, "shifted": True}
    of_the_loss = {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 5, "gradient_scale": 2}
    for call, cases in (
        (partial(causal_lm_loss, hidden, weight, labels), differing | of_the_loss),
        (partial(loss_denominator, [labels]), differing),
    ):
        for name, value in cases.items():
            with pytest.raises(ValueError, match=f"within dp_group, {name} is .* on rank 0 .* but {value}"):
                call(**{"mode": "token_mean"} | ({name: value} if dist.get_rank() else {}))
        for mode, group in (("token_maen", None), ("Token-Mean", None), ("global", dist.group.WORLD)):
            with pytest.raises(ValueError, match=f"on rank 1 .* got '{mode}'"):
                call(mode=mode if dist.get_rank() else "token_mean", dp_group=group)
    for name in ("sharding", "vocab_group"):
        with pytest.raises(TypeError, match=f"on rank 1 .* {name} must be a"):
            causal_lm_loss(hidden, weight, labels, mode="token_mean", **{name: "x" if dist.get_rank() else None})
    with counted_collectives() as seen, pytest.raises(ValueError, match="got 'sample_maen'"):
        causal_lm_loss(hidden, weight, labels, mode="sample_maen")
    assert not seen


@on_ranks(2)
def test_ranks_of_one_sequence_that_differ_on_a_global_denominator_all_raise():
    hidden, weight, _, labels = problem((1, 8), ignored=0)
    sharding = SequenceSharding(8, dist.group.WORLD)
    for states, options in (
        (sharding.split(hidden), {"sharding": sharding}),
        (hidden, {"vocab_group": sharding.group}),
    ):
        for name, value in (("mode", "sample_mean"), ("denominator", 4)):
            own = {"mode": "token_mean"} | ({name: value} if dist.get_rank() else {})
            with pytest.raises(ValueError, match=name):
                causal_lm_loss(states, weight, labels, **options, **own)
        assert causal_lm_loss(states, weight, labels, mode="token_mean", **options)[1] > 0
