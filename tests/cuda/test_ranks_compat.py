"""MindSpeed-MM's and VILA's calls on GPUs over NCCL, else on the CPU over gloo, against one process on the host."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from pymmperf.compat import vila
from pymmperf.compat.mindspeed import chunkloss, data_balance, hetero_parallel, utils
from pymmperf.compat.mindspeed._model_losses import Losses
from tests.cuda.on_device import from_device, moved, neighbours
from tests.support import compat_encoders as encoders
from tests.support.compat_balancers import MICRO, global_balancer, one_step, own_images, with_one_image_each
from tests.support.helpers import golden
from tests.support.hosts import configured
from tests.support.loss_reference import problem
from tests.support.parallel_reference import assert_close, averaged, shard_positions
from tests.support.ranks import on_ranks
from tests.support.toy_samples import assert_same


@on_ranks(4, device=True)
def test_the_image_and_audio_hooks_with_an_empty_replica(device):
    replica, across = dist.get_rank() // 2, dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    hooked, stock = encoders.model().to(device), encoders.model()
    with configured(dp_group=across, tp_group=neighbours()):
        hetero_parallel.initial_modules_mpu("text_decoder", dict.fromkeys(hooked, encoders.sizes()))
        hetero_parallel.apply_hetero_parallel_hooks(hooked)
        for counts in ((5, 3), (0, 2), (1, 4)):
            for name, make in (("image_encoder", encoders.images), ("audio_encoder", encoders.clips)):
                inputs = moved(make(replica, counts[replica]), device) if counts[replica] else (None, None)
                features = hooked[name](*inputs)
                features.square().sum().backward()
                expected = [stock[name](*make(i, n)) if n else torch.empty(0, 2) for i, n in enumerate(counts)]
                (torch.cat(expected).square().sum() / 2).backward()
                found = from_device([features, *averaged([hooked[name].weight.grad])], device)
                assert_close(found, [expected[replica], stock[name].weight.grad], 1e-4, (name, counts))


@on_ranks(2, device=True)
def test_the_micro_batch_balancer_with_a_rank_that_has_no_images(device):
    rank, balancer = dist.get_rank(), data_balance.MBSImageDataBalance(MICRO, 2)
    batch = own_images([[], [8, 4, 12]][rank], width=3)
    own = moved(batch, device)
    pixels, grid = balancer.get_image_balance_data(own)
    assert len(pixels) == 12 == from_device(grid, device)[:, 2].sum()
    features = pixels.view(-1, 4, 3).sum(1)
    hidden, deepstack = balancer.reverse_img_balance_data(features, [features * 2])
    found = hidden, *deepstack, *torch.autograd.grad((hidden + deepstack[0]).sum(), own["pixel_values"])
    expected = batch["pixel_values"].view(-1, 4, 3).sum(1)
    torch.testing.assert_close(
        from_device(found, device), (expected, 2 * expected, torch.full_like(batch["pixel_values"], 3))
    )


@on_ranks(2, device=True)
def test_the_global_balancer_moves_samples_in_the_recorded_order(device):
    case, rank = golden("sort_global")[2], dist.get_rank()
    expected = with_one_image_each([row[2] for row in case["out"][rank]])
    for loaded_on in ("cpu", device):
        batches = one_step(global_balancer(iter([moved(with_one_image_each(case["lengths"][rank]), loaded_on)])), 2, 2)
        assert_same({key: torch.cat([batch[key].cpu() for batch in batches]) for key in expected}, expected)


@on_ranks(2, device=True)
def test_rows_even_out_and_return_with_their_gradient(device):
    rank, whole = dist.get_rank(), torch.randn(6, 3)
    own = whole[: 0 if rank else None]
    x = own.to(device).requires_grad_()
    even, plan = utils.EncoderBalanceComm.apply(x, None)
    back = utils.EncoderBalanceComm.apply(even.sin(), None, plan)
    found = even, back, *torch.autograd.grad(back.sum(), x)
    torch.testing.assert_close(from_device(found, device), (whole.chunk(2)[rank], own.sin(), own.cos()))


@on_ranks(2, device=True)
def test_zigzag_split_and_gather_whole_and_packed(device):
    rank, whole = dist.get_rank(), torch.randn(2, 8, 3)
    x = whole.to(device).requires_grad_()
    shard = utils.split_forward_gather_backward_with_megatron_cp(x, None, 1)
    joined = utils.gather_forward_split_backward_with_megatron_cp(shard, None, 1)
    own = whole[:, shard_positions(8, 2, "zigzag")[rank]]
    found = shard, joined, *torch.autograd.grad(joined, (x, shard), x.detach())
    torch.testing.assert_close(from_device(found, device), (own, whole, whole, 2 * own))

    tokens, ends = torch.arange(8, device=device), torch.tensor([5, 8], device=device)
    packed = utils.split_forward_gather_backward_with_megatron_cp_tnd(tokens, None, 0, ends, pad_val=-1)
    assert from_device(packed, device).tolist() == shard_positions(8, 2, "zigzag", [0, 5, 8])[rank]


@on_ranks(2, device=True)
def test_the_chunk_loss_alone_and_over_all_ranks_tokens(device):
    rank, (hidden, weight, _, labels) = dist.get_rank(), problem((2, 7))
    by_token = F.cross_entropy(F.linear(hidden, weight)[:, :-1].mT, labels[:, 1:], reduction="none")
    *own, own_labels = moved((hidden, weight, labels), device)

    def assert_loss(found, expected):
        ours, theirs = torch.autograd.grad(found, own), torch.autograd.grad(expected, (hidden, weight), None, True)
        assert_close(from_device(averaged([found, *ours]), device), [expected, *theirs], 1e-5)

    chunks = [{"shift_labels": part, "alpha": 2.5, "reduction": "sum"} for part in own_labels[:, 1:].split(2, 1)]
    alone = chunkloss.chunk_loss(own[0][:, :-1], own[1], None, chunkloss.calculate_lm_loss, chunks, 2)
    assert_loss(alone, by_token.sum() / 2.5)
    with configured(args={"calculate_token_loss": True}):
        shared = Losses().build_loss_ctx(own_labels[rank, None], chunk_size=2)[0](own[0][rank, None], own[1], None)
    assert_loss(shared, by_token.sum() / (labels[:, 1:] >= 0).sum())


@on_ranks(2, device=True)
def test_vilas_resharding_and_rescaled_loss(device):
    rank, (hidden, weight, _, labels) = dist.get_rank(), problem((1, 12), ignored=0)
    labels[:, :7] = -100  # All five labels are on the second rank.
    shard, own_labels = moved((hidden.chunk(2, 1)[rank], labels.chunk(2, 1)[rank]), device)
    with configured(sp_group=dist.group.WORLD):
        rows, targets = vila.reshard_hiddne_states_and_labels(shard, own_labels)
        loss = vila.sp_loss_rescale(targets, F.cross_entropy(rows @ weight.detach().to(device).T, targets))
    expected = F.cross_entropy(hidden[0, :-1] @ weight.T, labels[0, 1:])
    assert from_device(targets, device).tolist() == labels[0, 7:].split([2, 3])[rank].tolist()
    torch.testing.assert_close(
        from_device((loss, *torch.autograd.grad(loss, shard)), device),
        (expected, torch.autograd.grad(expected, hidden)[0].chunk(2, 1)[rank]),
    )
