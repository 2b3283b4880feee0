"""What MindSpeed-MM's switched losses ask of an NPU."""

import pytest
import torch

from pymmperf.compat import configure
from pymmperf.compat.mindspeed import chunkloss
from pymmperf.compat.mindspeed._model_losses import Losses
from pymmperf.compat.mindspeed._token_loss import compute_token_level_loss
from pymmperf.compat.mindspeed.fsdp import loss_func
from tests.ascend.record import on_npu, outside_the_ai_core, recorded, syncs
from tests.support.loss_reference import problem


@pytest.fixture(autouse=True)
def reset():
    yield
    configure()


def record_beside_the_cpu(losses_of, *tensors):
    expected = losses_of(*tensors)
    losses_of(*(tensors := on_npu(*tensors)))  # The first call tries the wide product.
    with recorded() as calls:
        found = losses_of(*tensors)
        torch.stack(found).sum().backward()
    torch.testing.assert_close([x.cpu() for x in found], expected, rtol=1e-5, atol=0)
    return calls


@pytest.mark.parametrize("kind", ["default", "per_sample_loss", "per_token_loss", "packed"])
def test_the_fsdp_losses_stay_on_the_ai_core_and_sync_once_each(backend, kind):
    hidden, weight, _, labels = problem((1 if kind == "packed" else 3, 20), 16, 301, torch.float32)

    def losses_of(hidden, weight, logits, labels, bounds, count):
        batch = {"labels": labels, "cu_seqlens": bounds if kind == "packed" else None, "avg_per_step_token_num": count}
        loss_type = "per_sample_loss" if kind == "packed" else kind
        chunks = loss_func.get_loss_func_params(loss_type=loss_type, chunk_size=8, **batch)
        return [
            loss_func.build_loss_func(loss_type, chunk_size=8, **batch)(hidden, weight, None),
            loss_func.build_loss_func(loss_type, chunk_size=None, **batch)(logits),
            chunkloss.chunk_loss(hidden, weight, None, chunkloss.calculate_lm_loss, chunks, 8),
        ]

    others = torch.tensor([[0, 7, 7, 12, 18]]), torch.tensor(11.0)
    calls = record_beside_the_cpu(losses_of, hidden, weight, hidden @ weight.T, labels, *others)
    assert outside_the_ai_core(calls) == set() and syncs(calls) == 3


@pytest.mark.parametrize("loss_type", ["default", "per_sample_loss", "per_token_loss", "token_loss", "square_loss"])
def test_the_megatron_losses_stay_on_the_ai_core_and_sync_once_each(backend, loss_type):
    hidden, weight, _, labels = problem((3, 20), 16, 301, torch.float32)
    configure(args={"mm": {"model": {"loss_cfg": {"loss_type": loss_type}}}}, check_sizes=False)

    def losses_of(hidden, weight, logits, labels, count):
        fused, mask = Losses().build_loss_ctx(labels, avg_per_step_token_num=count)
        of_logits, _ = Losses().compute_language_model_loss(logits, labels, avg_per_step_token_num=count)
        with_count, *_ = compute_token_level_loss({"loss": of_logits, "loss_mask": mask})
        return [fused(hidden, weight), with_count.sum()]

    calls = record_beside_the_cpu(losses_of, hidden, weight, hidden @ weight.T, labels, torch.tensor(11.0))
    assert outside_the_ai_core(calls) == set() and syncs(calls) == 2
