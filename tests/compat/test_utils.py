"""Row balancing, context parallelism and the small utilities."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pymmperf.compat.mindspeed import communications, utils
from tests.support.grid import mixed_backends
from tests.support.helpers import golden
from tests.support.hosts import configured
from tests.support.ranks import counted_collectives, on_ranks

balance_rows = utils.EncoderBalanceComm.apply


def test_the_recorded_transfers_and_split_sizes(backend):
    for case in golden("dist_sort"):
        for counts in (np.array(case["counts"]), case["counts"]):
            transfer, target = utils.dist_sort(counts)
            assert (transfer.tolist(), target, list(counts)) == (case["transfer"], case["target"], case["counts"])
    with pytest.raises(ValueError, match="an entry for each rank"):
        utils.dist_sort([])
    assert utils.dist_sort([1] * 39 + [0] * 2)[1] == [1] * 39 + [0] * 2
    for case in golden("cal_split_sizes"):
        assert communications.cal_split_sizes(case["dim_size"], case["world_size"]) == case["sizes"]


@on_ranks(2)
def test_rows_even_out_and_return_at_any_count_with_gradients():
    rank = dist.get_rank()
    for counts, shape in (([128, 2], (3,)), ([100, 60], ()), ([0, 5], (1, 2))):
        rows = [torch.randn(count, *shape) for count in counts]
        x = rows[rank].requires_grad_()
        with mixed_backends():
            even, plan = balance_rows(x, None)
        giver, kept = int(counts[1] > counts[0]), -(-sum(counts) // 2)
        assert torch.equal(even, rows[rank][:kept] if rank == giver else torch.cat([rows[rank], rows[giver][kept:]]))
        assert plan[0][1 - giver, giver] == counts[giver] - kept and plan[1][giver] == kept
        padded = torch.cat([even * 3, even[:1]])
        back = balance_rows(padded, None, plan)
        assert torch.equal(back, x * 3)
        of_input, of_padded = torch.autograd.grad(back.sum() * (rank + 1), (x, padded))
        assert (of_input == 3 * (rank + 1)).all() and not of_padded[-1].any()
        unmoved, same_plan = balance_rows(x, None, skip=True)
        assert unmoved is x and same_plan[1] == plan[1]


@on_ranks(2)
def test_a_plan_that_would_lose_rows_is_refused():
    x = torch.arange([3, 1][dist.get_rank()])
    with pytest.raises(ValueError, match="rank 1 has 1 rows, but the plan is for 2"):
        balance_rows(x, None, utils.dist_sort([3, 1]))
    assert balance_rows(x, None, utils.dist_sort([3, 1]), True).tolist() == [[0, 1], [0, 2]][dist.get_rank()]


def test_a_float_plan_that_moves_nothing_needs_no_real_group():
    with mock.patch.multiple(dist, get_rank=lambda _: 1, get_world_size=lambda _: 2):
        assert len(balance_rows(torch.ones(5, 2), mock.Mock(), [np.zeros((2, 2)), [4, 4]])) == 4


@on_ranks(2, 3, 4)
def test_the_recorded_zigzag_shards_and_their_gradient_scales():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for case in (case for case in golden("zigzag") if case["cp_size"] == ranks):
        for dim, turn in ((1, 0), (-1, 1)):
            x = torch.arange(float(case["seq_len"])).repeat(2, 1).requires_grad_()
            with mixed_backends(turn):
                shard = utils.split_forward_gather_backward_with_megatron_cp(x, None, dim)
                whole = utils.gather_forward_split_backward_with_megatron_cp(shard, None, dim)
            assert shard[0].tolist() == case["indices"][rank] and torch.equal(whole, x)
            outside, inside = torch.autograd.grad(whole, (x, shard), x)
            torch.testing.assert_close((outside, inside), (x, shard * ranks))
    with pytest.raises(ValueError, match="gather needs a multiple of 2 along dim 0, got the length 5"):
        utils.gather_forward_split_backward_with_megatron_cp(torch.ones(5), None)
    with pytest.raises(ValueError, match=f"split needs a multiple of {2 * ranks} along dim 0, got the length 10"):
        utils.split_forward_gather_backward_with_megatron_cp(torch.ones(10), None)
    assert utils.split_forward_gather_backward_with_megatron_cp(torch.ones(0, 2 * ranks), None, 1).shape == (0, 2)


def test_reordering_is_local_at_any_size(backend):
    joined = torch.tensor([block for rank in range(65) for block in (rank, 129 - rank)])
    assert utils.reorder_output(joined[None], 0, 65, None, dim=-1).tolist() == [list(range(130))]


@on_ranks(2)
def test_packed_zigzag_pads_each_document_and_does_not_scale():
    x, ends = torch.arange(8.0).requires_grad_(), torch.tensor([5, 8])
    expected = [[0, 1, -1, -1, 5, -1], [2, 3, 4, -1, 6, 7]][dist.get_rank()]
    with counted_collectives() as counts:
        shard = utils.split_forward_gather_backward_with_megatron_cp_tnd(x, None, 0, ends, pad_val=-1)
        assert torch.autograd.grad(shard.sum(), x)[0].tolist() == [float(n in expected) for n in range(8)]
    assert shard.tolist() == expected and not counts
    host = {"mindspeed.utils": SimpleNamespace(get_actual_seq_len=lambda: ends)}
    with (
        mock.patch.dict(sys.modules, host),
        configured(cp_group=dist.group.WORLD, args={"context_parallel_algo": "megatron_cp_algo"}),
    ):
        assert communications.split_forward_gather_backward_with_cp(torch.arange(10), 0, -1).tolist() == expected
        whole = utils.gather_forward_split_backward_with_megatron_cp(shard, None)
    assert torch.equal(whole, x) and torch.equal(torch.autograd.grad(whole.sum(), shard)[0], (shard >= 0).float())
    with mock.patch.dict(sys.modules, host), configured(cp_group=dist.group.WORLD):  # Ulysses gathers the gradient.
        half = communications.split_forward_gather_backward_with_cp(x, 0)
    assert torch.autograd.grad(half.sum(), x)[0].tolist() == [0.5] * 8

    raw, padded = utils.build_padded_lens_from_cu_seqlens(ends, 2)
    assert (raw.tolist(), padded.tolist(), utils.get_packed_seq_len(ends, 2)) == ([5, 3], [8, 4], 12)
    filled = utils.pad_input(x, raw, padded, pad_val=-1)
    assert filled[utils.get_index(padded.cumsum(0), dist.get_rank(), 2)].tolist() == expected
    assert torch.equal(utils.unpad_input(filled, raw, padded), x)
    params, shapes = utils.get_packed_seq_params(ends, 2)
    assert (params.cu_seqlens_kv_padded.tolist(), params.max_seqlen_q, shapes) == ([8, 12], 5, [6, 6])


@on_ranks(4)
def test_ulysses_ring_and_hybrid_shards():
    expected = {
        "ulysses_cp_algo": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "megatron_cp_algo": [[0, 7], [1, 6], [2, 5], [3, 4]],
        "hybrid_cp_algo": [[0, 1], [6, 7], [2, 3], [4, 5]],
    }
    for algorithm, shards in expected.items():
        with configured(
            cp_group=dist.group.WORLD, args={"context_parallel_algo": algorithm, "ulysses_degree_in_cp": 2}
        ):
            assert (
                communications.split_forward_gather_backward_with_cp(torch.arange(8), -1).tolist()
                == shards[dist.get_rank()]
            )


@on_ranks(2)
def test_contiguous_split_and_gather_scale_as_they_are_told():
    rank, x = dist.get_rank(), torch.arange(5.0).requires_grad_()
    split, gather = communications.split_forward_gather_backward, communications.gather_forward_split_backward
    for scales, expected in ((("down", "up"), (1, 2)), (("down", None), (0.5, 1)), ((None, "down"), (0.5, 0.5))):
        shard = split(x, None, 0, scales[0], [3, 2])
        whole = gather(shard, None, -1, scales[1])
        assert shard.tolist() == [[0, 1, 2], [3, 4]][rank] and torch.equal(whole, x)
        assert tuple(each[0] for each in torch.autograd.grad(whole.sum(), (x, shard))) == expected
    assert split(torch.tensor([2, 5, 9, 10]), None, 0, shift=True).tolist() == [[2, 5], [4, 5]][rank]
    assert utils._gather(torch.tensor([[rank]]), None).tolist() == [[0, 1]]
    on_a_device = [torch.tensor(n).as_subclass(type("Remote", (torch.Tensor,), {"__array__": None})) for n in (3, 2)]
    assert len(split(x, None, 0, split_sizes=on_a_device)) == 3 - rank
    with pytest.raises(AssertionError, match="pass split_sizes"):
        split(x, None, 0)
    with pytest.raises(ValueError, match="grad_scale must be 'up', 'down' or None, got 'dwon'"):
        split(x[:4], None, 0, "dwon")


@on_ranks(2)
def test_all_to_all_infers_the_sizes_that_it_is_not_given():
    rank, whole = dist.get_rank(), torch.randn(2, 5, 3, 2)
    x = whole.split([2, 3], 1)[rank].requires_grad_()
    for sizes in ({}, {"scatter_sizes": [2, 1]}, {"gather_sizes": [2, 3]}):
        heads = communications.all_to_all(x, None, **sizes)
        assert torch.equal(heads, whole.split([2, 1], 2)[rank]) and torch.equal(
            torch.autograd.grad(heads, x, heads)[0], x
        )
    with pytest.raises(ValueError, match="may differ only along dim 1"):
        communications.all_to_all(x[: rank + 1], None)
    with configured(check_sizes=False), counted_collectives() as counts:
        assert communications.all_to_all(torch.ones(1, 3, 4), None).shape == (1, 6, 2) and counts == {"all_to_all": 1}


@on_ranks(4)
def test_every_rank_creates_every_context_parallel_group():
    rank = dist.get_rank()
    with pytest.raises(AssertionError, match="not initialised"):
        utils.get_context_parallel_rank()
    with pytest.raises(ValueError, match="3 does not divide the 4 ranks"):
        utils.initialize_context_parallel(3)
    utils.initialize_context_parallel(2)
    dist.barrier(dist.new_group())
    assert dist.get_process_group_ranks(utils.get_context_parallel_group()) == [rank // 2 * 2, rank // 2 * 2 + 1]
    assert (utils.get_context_parallel_group_rank(), utils.get_context_parallel_rank()) == divmod(rank, 2)
    with pytest.raises(AssertionError, match="already"):
        utils.initialize_context_parallel(2)
    utils.set_context_parallel_group(None, None)


@on_ranks(2)
def test_token_level_losses_keep_counts_exact_and_ignore_masked_infinities():
    loss = torch.tensor([[1.0, torch.inf, 2.0 + dist.get_rank()]], requires_grad=True)
    pair, tokens, reported = utils.compute_token_level_loss(
        {"loss": loss, "loss_mask": torch.tensor([[True, False, True]])}
    )
    assert (pair.tolist(), reported.tolist(), tokens.dtype) == ([3 + dist.get_rank(), 2], [7, 4], torch.int32)
    assert torch.autograd.grad(pair[0], loss)[0].tolist() == [[1, 0, 1]] and not reported.requires_grad
    with configured(args={"context_parallel_size": 2}):
        pair, tokens, _ = utils.compute_token_level_loss(
            {"loss": torch.tensor(6.0).bfloat16(), "token_nums": torch.tensor(257)}
        )
        assert pair.tolist() == [3, 257] and tokens == 257
        with pytest.raises(ValueError, match="needs 'token_nums'"):
            utils.compute_token_level_loss({"loss": loss, "loss_mask": loss > 0})


def test_each_registry_has_its_own_table():
    first, second = (type(name, (utils.Registry,), {}) for name in "AB")
    assert first.register(int) is int and first.get_class("int") is int
    with pytest.raises(ValueError, match="B has no class named 'int'"):
        second.get_class("int")
    assert second.register(int) is int
    with pytest.raises(ValueError, match="already has"):
        first.register(int)


def test_layouts_keep_their_order():
    x = torch.randn(3, 2, 4, 5)
    forms = {"sbnd": x, "bsnd": x.transpose(0, 1), "bnsd": x.permute(1, 2, 0, 3), "tnd": x.flatten(0, 1)}
    forms |= {"sbh": x.flatten(2), "bsh": x.flatten(2).transpose(0, 1)}
    for source, target in ((a, b) for a in forms for b in forms if "h" in b or "h" not in a):
        assert torch.equal(utils.change_tensor_layout(forms[source], source.upper(), target, 2), forms[target])
    (found,) = utils.change_tensor_layout((x,), "sbnd", "tnd", batch_major=True)
    assert torch.equal(found, forms["bsnd"].flatten(0, 1))
    for source, target, pattern in (("tnd", "sbh", "needs batch_size"), ("sbh", "tnd", "no conversion")):
        with pytest.raises(ValueError, match=pattern):
            utils.change_tensor_layout(forms[source], source, target)


def test_devices_and_dtypes():
    assert [str(utils.get_device(name)) for name in (" CPU ", "cpu:0", torch.device("meta"))] == [
        "cpu",
        "cpu:0",
        "meta",
    ]
    with mock.patch("torch.cuda.is_available", lambda: True):
        assert utils.get_device("cuda:1") == torch.device("cuda:1")
    with (
        mock.patch("pymmperf.compat.mindspeed._small_utilities.is_npu_available", bool),
        pytest.raises(RuntimeError, match="no NPU"),
    ):
        utils.get_device()
    names = ("bfloat16", "bf16", "int64", "half", "fp32", torch.int8)
    assert list(map(utils.get_dtype, names)) == [
        torch.bfloat16,
        torch.bfloat16,
        torch.int64,
        torch.half,
        torch.float,
        torch.int8,
    ]
    for function in (utils.get_device, utils.get_dtype):
        with pytest.raises(ValueError, match="got 'tensor'"):
            function("tensor")


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path):
    path = utils.save_ae_checkpoint(1, 2, {}, {"w": torch.ones(1)}, None, 3, tmp_path / "run")
    with pytest.raises(Exception, match="pickle"):
        utils.save_ae_checkpoint(9, 9, lambda: 0, {}, None, None, tmp_path / "run")
    saved = torch.load(path)
    assert (saved["epoch"], saved["current_step"], saved["sampler_state"], len(saved)) == (1, 2, 3, 7)
    assert [child.name for child in (tmp_path / "run").iterdir()] == ["checkpoint.ckpt"]


def test_the_other_helpers():
    x, layer = torch.randn(2, 3, 4, 5, 6), torch.nn.Linear(1, 1)
    assert torch.equal(utils.video_to_image(lambda _, frames: frames.cumsum(1))(None, x), x.cumsum(1))
    torch.testing.assert_close(utils.quick_gelu(x), x / (1 + (-1.702 * x).exp()))
    torch.testing.assert_close(utils.gelu_tanh(x), x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()))
    assert (utils.cast_tuple(1, 2), utils.cast_tuple([1], 2), utils.unwrap_single([[[1, 2]]])) == ((1, 1), [1], [1, 2])
    utils.set_modules_requires_grad([layer], False)
    assert not layer.weight.requires_grad
    with pytest.raises(utils.IsNotValidError, match="why") as caught:
        utils.ensure_valid([], "why")
    assert caught.value.error_message == "why"
