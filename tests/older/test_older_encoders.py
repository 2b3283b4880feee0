"""The encoders under `balance_tokens`, whose stock index math differs from release to release."""

import pytest

from tests.support.cut_images import CUTTABLE, assert_cuts_change_nothing, assert_same_indices
from tests.support.padded_batches import free_exchanges
from tests.support.ranks import on_ranks
from tests.support.stock_models import IS_4

# The stock Qwen3-Omni of 4.57 cannot make its routers' loss, nor take images and videos together.
NAMES = [name for name in CUTTABLE if not (IS_4 and name == "omni3")]


@pytest.mark.parametrize("name", NAMES)
def test_the_stock_indices(name):
    assert_same_indices(name)


@on_ranks(2)
@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("moe")])
@free_exchanges()
def test_a_cut_image(name):
    assert_cuts_change_nothing(name)
