"""What a step of a patched model asks of an NPU. The stock model's own operators are not judged."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist

import pymmperf
from tests.ascend.record import on_npu, outside_the_ai_core, recorded
from tests.support.padded_batches import free_exchanges, uneven_steps
from tests.support.ranks import on_ranks
from tests.support.stock_models import tiny

# Gloo stages every collective through the host. With HCCL, only the metadata would be read back.
_STAGING = "pymmperf.distributed.collectives"
# By module: the batch's small fields, the grids of a dummy encoder call, and the label counts of the head's two passes.
_MAX_SYNCS = {"batch": 1, "checks": 2, "tokens": 2}


def recorded_step(model, batch, **keywords):
    batch = dict(zip(batch, on_npu(*batch.values()), strict=True), **keywords)
    model(**batch).loss.backward()  # The first call also tries the wide product.
    with recorded() as calls:
        model(**batch).loss.backward()
    return calls


@on_ranks(2)
@pytest.mark.parametrize("backend_name", ["native", "python"])
@free_exchanges()
def test_a_balanced_step_stays_on_the_ai_core_and_syncs_as_stated(backend_name):
    batches = uneven_steps("qwen2_5_vl", 2)[0]
    stock, model = (tiny("qwen2_5_vl").float().npu() for _ in range(2))
    batches = [{name: x.float() if x.is_floating_point() else x for name, x in batch.items()} for batch in batches]
    for each in (stock, model):
        each.set_attn_implementation("eager")
    handle = pymmperf.patch_model(model, balance_tokens=True)
    with pymmperf.use_backend(backend_name):
        calls = recorded_step(model, batches[dist.get_rank()])
    assert handle.tokens.total.cuts and handle.calls["balance_encoder"]
    ours = [call for call in calls if call.caller.startswith("pymmperf")]
    of_autograd = [call for call in calls if not call.caller]
    stock_calls = [call for batch in batches for call in recorded_step(stock, batch)]
    assert outside_the_ai_core(ours) == set() and outside_the_ai_core(of_autograd) <= outside_the_ai_core(stock_calls)
    found = Counter(call.caller.split(".")[-2] for call in ours if call.is_sync and _STAGING not in call.caller)
    assert found["batch"] == 1 and all(count <= _MAX_SYNCS.get(name, 0) for name, count in found.items()), found
    assert max(call.size + call.staged_bytes for call in ours) <= max(call.size for call in stock_calls)


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({}, {}),
        ({"loss_mode": "sample_mean"}, {}),
        ({}, {"return_metrics": True}),
        ({"share_prefixes": True}, {"return_entropy": True}),
    ],
    ids=str,
)
def test_the_other_features_stay_on_the_ai_core(backend, options, keywords):
    batch = {name: torch.cat([x, x]) for name, x in uneven_steps("qwen2_5_vl", 2)[0][1].items()}
    model = tiny("qwen2_5_vl").float().npu()
    model.set_attn_implementation("eager")
    handle = pymmperf.patch_model(model, **options)
    calls = recorded_step(
        model, {name: x.float() if x.is_floating_point() else x for name, x in batch.items()}, **keywords
    )
    assert set(handle.calls.values()) == {2}
    assert outside_the_ai_core([call for call in calls if call.caller.startswith("pymmperf")]) == set()
