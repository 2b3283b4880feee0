"""The adapters for MindSpeed-MM's FSDP2 back end, behind its signatures, against plain indexing and torch's loss."""

# ruff: noqa: B023

import itertools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from pymmperf.compat.mindspeed.fsdp import communication, loss_func
from tests.support.grid import grid, mixed_backends
from tests.support.hosts import calls, configured, stubs, switched
from tests.support.ranks import counted_collectives, on_ranks

COMMUNICATION = (
    "all_to_all(input_, process_group, scatter_dim=2, gather_dim=1, gather_size=None)",
    "split_forward_gather_backward(input_, process_group, dim, split_sizes=None, grad_scale='down')",
    "gather_forward_split_backward(input_, process_group, dim, gather_sizes=None, grad_scale='up')",
    "load_balanced_split_forward_gather_backward(input_, process_group, dim=0)",
    "load_balanced_gather_forward_split_backward(input_, process_group, dim=0)",
    "split_forward_gather_backward_with_cp(input_, dim)",
    "gather_forward_split_backward_with_cp(input_, dim, gather_size)",
    "packed_data_split_forward_gather_backward(hidden_states, process_group, sequence_lengths, dim=0)",
    "packed_data_gather_forward_split_backward(local_hidden_states, all_split_sizes, process_group, dim=0)",
    "packed_data_split_forward_gather_backward_with_cp(x, dim, seq_lens)",
    "packed_data_gather_forward_split_backward_with_cp(x, dim, seq_lens)",
    "reorder_output(attn_output, cp_rank, cp_size, cp_group, dim=0)",
)
LOSSES = (
    "get_loss_func_params(labels, loss_type, ignore_index=-100, chunk_size=1024, **kwargs)",
    "build_loss_func(loss_type, ignore_index=-100, chunk_size=1024, **kwargs)",
)
CHUNKS = (
    "chunk_loss(hidden_states, head_weight, head_bias, loss_forward, loss_kwargs_chunks, chunk_size)",
    "calculate_lm_loss(hidden_states, head_weight, head_bias=None, *, shift_labels, alpha=None, ignore_index=-100, "
    "reduction=None, **kwargs)",
)


@contextmanager
def host(rings):
    """As in the host's mesh, a ring's ranks are consecutive, and Ulysses spans the rings."""
    ring, ulysses = grid(rings).get_group("inner"), grid(rings).get_group("outer")
    state = SimpleNamespace(get_ring_group=lambda: ring, get_ulysses_group=lambda: ulysses)
    functions = stubs(*COMMUNICATION)
    modules = {
        "fsdp.distributed.context_parallel.communication": functions,
        "fsdp.loss.loss_func": stubs(*LOSSES),
        "fsdp.features.memory.chunkloss.chunkloss": stubs(*CHUNKS),
        "fsdp.distributed.context_parallel.utils": {"reorder_output": functions["reorder_output"]},
        "fsdp.distributed.parallel_state": {
            "get_parallel_state": lambda: state,
            "is_parallel_state_initialized": lambda: True,
        },
    }
    with switched(modules) as (installation, cp, losses, chunks, *_), mixed_backends():
        yield SimpleNamespace(installation=installation, cp=cp, losses=losses, chunks=chunks)


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def zigzag(length, rings, ring):
    blocks = torch.arange(length).chunk(2 * rings)
    return torch.cat([blocks[ring], blocks[-1 - ring]])


def own_tokens(length, rings, documents=None):
    ulysses, ring = divmod(dist.get_rank(), rings)
    if documents is not None:
        tokens = torch.cat([each.tensor_split(rings)[ring] for each in torch.arange(length).split(documents)])
    else:
        tokens = zigzag(length, rings, ring) if rings > 1 else torch.arange(length)
    return tokens.tensor_split(dist.get_world_size() // rings)[ulysses]


def assert_split_and_gather(split, gather, whole, dim, tokens, scale, collectives):
    """The split's gradient is the whole one over `scale`, and the gather's is this rank's part times `scale`."""
    x, upstream = whole.clone().requires_grad_(), whole.cos()
    shard = whole.index_select(dim, tokens).requires_grad_()
    with counted_collectives() as counts:
        piece = split(x)
        assert torch.equal(piece, shard) and piece.is_contiguous() and not counts
        piece.backward(upstream.index_select(dim, tokens))
        joined = gather(shard)
        assert torch.equal(joined, whole)
        joined.backward(upstream)
    assert_close(x.grad, upstream / scale)
    assert_close(shard.grad, upstream.index_select(dim, tokens) * scale)
    assert counts == {"all_gather": 2 * collectives}


@on_ranks(4)
def test_plain_balanced_and_packed_sequences_under_ulysses_ring_and_both():
    for rings, dim in ((1, 1), (2, 0), (2, -1), (4, 1)):
        length, documents, levels = {1: 13, 2: 20, 4: 24}[rings], [5, 1, 0, 9, 2], 1 + (rings == 2)
        with host(rings) as on:
            assert_split_and_gather(
                lambda x: on.cp.split_forward_gather_backward_with_cp(x, dim),
                lambda x: on.cp.gather_forward_split_backward_with_cp(x, dim, length),
                *(seeded(length, 2, 3).movedim(0, dim), dim, own_tokens(length, rings), 4, levels),
            )
            for lengths in (documents, torch.tensor(documents), list(torch.tensor(documents))):
                assert_split_and_gather(
                    lambda x: on.cp.packed_data_split_forward_gather_backward_with_cp(x, dim, lengths),
                    lambda x: on.cp.packed_data_gather_forward_split_backward_with_cp(x, dim, lengths),
                    *(seeded(17, 2, 3).movedim(0, dim), dim, own_tokens(17, rings, documents), 4, levels),
                )


@on_ranks(2)
def test_calls_that_are_given_a_group_and_sizes():
    rank, world = dist.get_rank(), dist.group.WORLD
    with host(1) as on:
        for sizes, (down, up, scale) in itertools.product(
            (None, [1, 5], [torch.tensor(6), torch.tensor(0)]),
            (("down", "up", 2), (None, None, 1), ("up", "down", 0.5)),
        ):
            assert_split_and_gather(
                lambda x: on.cp.split_forward_gather_backward(x, world, 1, sizes, down),
                lambda x: on.cp.gather_forward_split_backward(x, world, 1, sizes, up),
                *(seeded(2, 6), 1, torch.arange(6).split(sizes or 3)[rank], scale, 1),
            )
        pieces, tokens = torch.tensor([[2, 1], [1, 1]]), torch.tensor([[0, 1, 3], [2, 4]][rank])
        assert_split_and_gather(
            lambda x: on.cp.packed_data_split_forward_gather_backward(torch.cat([x, x]), world, [3, 2]),
            lambda x: on.cp.packed_data_gather_forward_split_backward(x, pieces, world),
            *(seeded(5, 2), 0, tokens, 2, 1),
        )
        shuffled = torch.cat([zigzag(8, 2, 0), zigzag(8, 2, 1)])
        assert on.cp.reorder_output(shuffled, rank, 2, world).tolist() == list(range(8))

        for tokens, heads, (sequence_dim, head_dim) in itertools.product((6, 7), (4, 3), ((1, 2), (2, 1), (0, 3))):
            whole = seeded(tokens, heads, 2, 3).movedim((0, 1), (sequence_dim, head_dim))
            x = whole.tensor_split(2, sequence_dim)[rank].clone().requires_grad_()
            with counted_collectives() as counts:
                y = on.cp.all_to_all(x, world, head_dim, sequence_dim, None if tokens == 6 else torch.tensor(7))
                y.backward(2 * y.detach())
            assert torch.equal(y, whole.tensor_split(2, head_dim)[rank]) and torch.equal(x.grad, 2 * x)
            assert counts == {"all_to_all": 2}
            if tokens == 6:  # A recomputed encoder layer passes the length that the merger has left.
                assert torch.equal(on.cp.all_to_all(x, world, head_dim, sequence_dim, 2), y)


@on_ranks(2)
def test_sizes_that_do_not_fit_are_refused():
    x = torch.ones(5, 4)
    with host(2) as on:
        for call, message in (
            (lambda: on.cp.all_to_all(x, None, 1, 0, 5), "has 5 rows along dim 0, but gather_size gives this rank"),
            (lambda: on.cp.all_to_all(x, None, 1, -1), "must differ"),
            (lambda: on.cp.split_forward_gather_backward(x, None, 0, [2, 2]), "add up to 4"),
            (lambda: on.cp.split_forward_gather_backward(x, None, 0, None, "Down"), "grad_scale"),
            (lambda: on.cp.gather_forward_split_backward(x, None, 0, [5]), "has 1 entries"),
            (lambda: on.cp.split_forward_gather_backward_with_cp(x, 0), "multiple of 4"),
            (lambda: on.cp.gather_forward_split_backward_with_cp(x, 0, 10), "multiple of 4"),
            (lambda: on.cp.packed_data_split_forward_gather_backward_with_cp(x, 0, [3, 3]), "sequences have 6"),
            (lambda: on.cp.packed_data_split_forward_gather_backward_with_cp(x, 0, [6, -1]), "negative"),
            (lambda: on.cp.packed_data_gather_forward_split_backward(x, torch.ones(3, 1).long(), None), "2 ranks"),
        ):
            with pytest.raises(ValueError, match=message):
                call()


@on_ranks(2)
def test_without_the_host_the_group_comes_from_configure():
    for algorithm, rings in (("ulysses_cp_algo", 1), ("megatron_cp_algo", 2)):
        with configured(args={"context_parallel_algo": algorithm}, cp_group=dist.group.WORLD):
            assert torch.equal(
                communication.split_forward_gather_backward_with_cp(torch.arange(8), 0), own_tokens(8, rings)
            )


def expected_losses(kind, hidden, weight, labels):
    """Each token's part of the loss."""
    shifted = torch.cat([labels[:, 1:], torch.full_like(labels[:, :1], -100)], 1)
    losses, mask = F.cross_entropy((hidden @ weight.T).mT, shifted, reduction="none"), shifted >= 0
    if kind == "packed":
        parts = zip(losses.split([5, 4, 3, 4], 1), mask.split([5, 4, 3, 4], 1), strict=True)
        return torch.cat([part / max(own.sum(), 1) / 3 for part, own in parts], 1)
    divisors = {"default": mask.sum(), "per_sample_loss": mask.sum(1, keepdim=True) * 2, "per_token_loss": 11.5}
    return losses / divisors[kind]


@on_ranks(4)
def test_every_loss_type_chunked_or_not_and_under_each_context_parallelism():
    weight = seeded(11, 4).requires_grad_()
    for rings, kind in itertools.product((1, 2, 4), ("default", "per_sample_loss", "per_token_loss", "packed")):
        rows, tokens = 1 if kind == "packed" else 2, own_tokens(16, rings)
        hidden = seeded(rows, 16, 4).requires_grad_()
        labels = torch.arange(rows * 16).view(rows, 16) % 11
        labels[0, 6:10] = labels[0, 13:] = labels[-1, :3] = -100  # The second document has no labels.
        batch = {"avg_per_step_token_num": torch.tensor(10.0 + dist.get_rank())}
        batch["cu_seqlens"] = torch.tensor([[0, 5, 9, 12]]) if kind == "packed" else None
        loss_type = "per_sample_loss" if kind == "packed" else kind
        expected = expected_losses(kind, hidden, weight, labels)[:, tokens].sum()
        expected = expected, torch.autograd.grad(expected, (hidden, weight))
        with host(rings) as on, counted_collectives() as counts:
            build, own = on.losses.build_loss_func, hidden[:, tokens]
            chunks = on.losses.get_loss_func_params(labels, loss_type, chunk_size=3, **batch)
            for loss in (
                build(loss_type, chunk_size=3, labels=labels, **batch)(own, weight, None),
                build(loss_type, chunk_size=None, total_chunk_size=4, **batch)(own, weight, None, labels),
                build(loss_type, chunk_size=None, **batch)(logits=own @ weight.T, labels=labels, vocab_size=11),
                on.chunks.chunk_loss(own, weight, None, on.chunks.calculate_lm_loss, chunks, 3),
            ):
                found = loss, torch.autograd.grad(loss, (hidden, weight), retain_graph=True)
                assert_close(found, expected, rtol=1e-6, atol=1e-7)
            assert counts == ({"all_gather": 4} if kind == "per_token_loss" else {})
            assert {"fused_loss": 2, "logits_loss": 1, "chunk_loss": 1}.items() <= calls(on.installation).items()


def test_the_loss_function_keeps_no_images_and_names_what_is_missing():
    hidden, weight, labels, pixels = seeded(1, 3, 4), seeded(5, 4), torch.full((1, 3), -100), torch.ones(3)
    loss, held = loss_func.build_loss_func("default", labels=labels, pixel_values=pixels), weakref.ref(pixels)
    del pixels
    assert held() is None and loss(hidden, weight, None) == 0
    for loss_type, batch, error, message in (
        ("default", {}, ValueError, "labels must be given"),
        ("default", {"labels": labels[:, :2]}, ValueError, "labels"),
        ("per_token_loss", {"labels": labels}, KeyError, "avg_per_step_token_num"),
        ("square_loss", {"labels": labels}, NotImplementedError, "square_loss"),
        ("per_sample_loss", {"labels": labels, "cu_seqlens": torch.tensor([0, 3])}, ValueError, "one row each"),
    ):
        with pytest.raises(error, match=message):
            loss_func.build_loss_func(loss_type, **batch)(hidden, weight, None)
