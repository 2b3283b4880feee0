"""`mindspeed_mm.utils.data_balance`: both balancers, their sorting algorithms and their iterator."""

from pymmperf.compat.mindspeed._balancer import BaseDataBalance
from pymmperf.compat.mindspeed._global_balancer import TXT_ELEM_LIST, TXT_ELEM_SET, GBSImageDataBalance
from pymmperf.compat.mindspeed._image_balancer import MBSImageDataBalance
from pymmperf.compat.mindspeed._micro_batches import PrefetchMicroBatchIterator, move_to_cpu
from pymmperf.compat.mindspeed._sorting import (
    SORTING_ALGO_FUNC,
    owner_aware_balancing,
    post_global_balancing_greedy_without_pad,
    post_mbs_balancing_greedy_without_pad,
)

__all__ = [
    "SORTING_ALGO_FUNC",
    "TXT_ELEM_LIST",
    "TXT_ELEM_SET",
    "BaseDataBalance",
    "GBSImageDataBalance",
    "MBSImageDataBalance",
    "PrefetchMicroBatchIterator",
    "move_to_cpu",
    "owner_aware_balancing",
    "post_global_balancing_greedy_without_pad",
    "post_mbs_balancing_greedy_without_pad",
]
