"""Parameters of a tower that get no gradient are found, so default DDP does not wait for them."""

import dataclasses
from unittest import mock

import pytest

from pymmperf import patch_model, register_family
from pymmperf.integrations.transformers import registry
from pymmperf.integrations.transformers.models import qwen, tiled
from tests.support.ranks import on_ranks
from tests.support.stock_models import tiny
from tests.support.stock_reference import MIXED, assert_follows, batches_of, ddp


@pytest.mark.parametrize(
    "name, describe, reentrant", [("omni", qwen.omni_thinker, False), ("llava_siglip", tiled.llava, True)]
)
@on_ranks(2)
def test_unused_parameters_need_no_list(name, describe, reentrant):
    family = describe((model := tiny(name)).config)
    towers = [dataclasses.replace(tower, unused=()) for tower in family.towers]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with mock.patch.dict(registry._registered):
        register_family(type(model), dataclasses.replace(family, towers=towers))
        patch_model(model)
    assert_follows(model, ddp(model), tiny(name), batches_of(name, [MIXED[0], MIXED[2], MIXED[4], MIXED[0]]))
