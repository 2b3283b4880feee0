"""Ranks that call an adapter with different or invalid options all raise, wherever it exchanges metadata."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pymmperf.compat.mindspeed import communications, data_balance, hetero_parallel, utils
from tests.support.compat_balancers import GLOBAL, MICRO, OURS, global_balancer, one_step, with_one_image_each
from tests.support.ranks import on_ranks

PLAN = [np.array([[0, 1], [0, 0]]), [2, 2]]


def gather(dim=0, **options):
    communications.gather_forward_split_backward(torch.ones(2, 2, 2), None, dim, **options)


def all_to_all(**options):
    communications.all_to_all(torch.ones(2, 2, 2), None, **options)


def gather_over_dp(**options):
    hetero_parallel.all_gather_dp_group(torch.ones(2, 2), **{"pad_token_id": 0} | options)


def even_out(**options):
    utils.EncoderBalanceComm.apply(torch.ones(2, 2), None, **options)


def send_back(transfer=PLAN, **options):
    even_out(transfer=transfer, **options)


def move_images(sorting_algo_name=MICRO, **options):
    balancer = data_balance.MBSImageDataBalance(sorting_algo_name, **options)
    balancer.get_image_balance_data({"pixel_values": torch.ones(4, 2), "image_grid_thw": torch.tensor([[1, 2, 2]])})


def move_samples(algorithm=GLOBAL, size=1, count=2):
    one_step(global_balancer(iter([with_one_image_each([5, 9])]), algorithm), size, count)


CASES = [
    (move_samples, {"algorithm": OURS}, f"sorting_algo={GLOBAL} .* sorting_algo={OURS}"),
    (move_samples, {"size": 2}, "micro_batch_size=1.* but micro_batch_size=2"),
    (move_samples, {"size": -1}, "rank 1 .* micro_batch_size must be at least 1"),
    (move_samples, {"count": 1}, "num_microbatches=2 .* num_microbatches=1"),
    (gather, {"dim": 1}, "dim is 0 on rank 0 of the group, but 1 on rank 1"),
    (gather, {"grad_scale": "up"}, "grad_scale is none .* but up"),
    (gather, {"grad_scale": "upp"}, "rank 1 .* got 'upp'"),
    (all_to_all, {"scatter_dim": 0}, "scatter_dim is 2 .* but 0"),
    (all_to_all, {"scatter_dim": 1}, "rank 1 .* must differ"),
    (all_to_all, {"scatter_sizes": [2, 0]}, r"scatter_sizes is None .* but \[2, 0\]"),
    (all_to_all, {"scatter_sizes": [2, 1]}, "rank 1 .* add up to 3"),
    (gather_over_dp, {"pad_token_id": 7}, "fill is 0 .* but 7"),
    (gather_over_dp, {"remove_padding": True}, "remove_padding is False .* but True"),
    (gather_over_dp, {"sum_gradient": True}, "gradient is slice .* but sum"),
    (even_out, {"skip": True}, "skip is False .* but True"),
    (even_out, {"transfer": PLAN}, "transfer is None is True .* but False"),
    (send_back, {"nopadding": True}, "nopadding is False .* but True"),
    (send_back, {"transfer": [PLAN[0].T, PLAN[1]]}, "the same transfer"),
    (send_back, {"transfer": [PLAN[0], [2]]}, "rank 1 .* transfer must be"),
    (move_images, {"sorting_algo_name": GLOBAL}, f"the sorting algorithm is {MICRO} .* but {GLOBAL}"),
    (move_images, {"spatial_merge_size": 2}, "spatial_merge_size is 1 .* but 2"),
    (move_images, {"blank_when_idle": True}, "blank_when_idle is False .* but True"),
]


@on_ranks(2)
def test_both_ranks_raise_and_can_go_on():
    for call, options, pattern in CASES:
        with pytest.raises(ValueError, match=pattern):
            call(**options if dist.get_rank() else {})
        call()
