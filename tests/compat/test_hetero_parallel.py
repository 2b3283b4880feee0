"""The hetero-parallel hooks and their helpers, against one process."""

import runpy
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pymmperf.compat import _host
from pymmperf.compat.mindspeed import hetero_parallel as hetero
from tests.support.compat_encoders import Images, clips, images, model, sizes
from tests.support.grid import grid, mixed_backends
from tests.support.helpers import golden
from tests.support.hosts import configured
from tests.support.megatron_core import mpu
from tests.support.ranks import on_ranks


@contextmanager
def states(decoder_tp, encoder_tp=1):
    """Without Megatron. Gives this rank's decoder replica, and their number."""
    mesh = grid(decoder_tp)
    with configured(dp_group=mesh["outer"], tp_group=mesh["inner"]):
        hetero.initial_modules_mpu("text_decoder", dict.fromkeys(("image_encoder", "audio_encoder"), sizes(encoder_tp)))
        yield mesh["outer"].get_local_rank(), mesh["outer"].size()


def assert_like_one_process(hooked, replica, counts):
    stock = model()
    hooked.zero_grad()
    for name, make in (("image_encoder", images), ("audio_encoder", clips)):
        features = hooked[name](*make(replica, counts[replica]) if counts[replica] else (None, None))
        (features.square().sum() * (replica + 1)).backward()
        assert _host.group("dp").size() == len(counts) and (counts[replica] or len(features) == 0)
        for other in (other for other, count in enumerate(counts) if count):
            expected = stock[name](*make(other, counts[other]))
            (expected.square().sum() * (other + 1) / len(counts)).backward()
            if other == replica:
                torch.testing.assert_close(features, expected)
        group = _host.group("dp", hetero._ParallelStatesDict[name])
        dist.all_reduce(gradient := hooked[name].weight.grad / group.size(), group=group)
        torch.testing.assert_close(gradient, stock[name].weight.grad, rtol=1e-4, atol=1e-4)


@on_ranks(4)
def test_each_replica_gets_its_own_features_and_a_trainable_encoder_exact_gradients():
    with states(decoder_tp=2) as (replica, _), mixed_backends():
        hetero.apply_hetero_parallel_hooks(hooked := model())
        hetero.apply_hetero_parallel_hooks(hooked)
        for counts in ((4, 4), (5, 5), (7, 7), (1, 1), (3, 3), (1, 3), (0, 2), (1, 0)):
            assert_like_one_process(hooked, replica, counts)


@on_ranks(4)
def test_fewer_encoder_replicas_than_decoder_replicas():
    for decoder_tp, encoder_tp in ((2, 4), (1, 2)):
        with states(decoder_tp, encoder_tp) as (replica, replicas):
            hetero.apply_hetero_parallel_hooks(hooked := model())
            assert_like_one_process(hooked, replica, (3, 2, 0, 1)[:replicas])


@on_ranks(4)
def test_the_bare_hooks_cut_runs_switch_states_and_take_a_third_input():
    with states(decoder_tp=2) as (replica, _):
        pooled = torch.cat([images(each, 5)[1] for each in range(2)])
        for extra in ((), (torch.tensor([2, 3]),)):
            pixels, grids = hetero.image_encoder_forward_pre_hook(None, (*images(replica, 5), *extra))
            assert (
                torch.equal(grids, pooled.split([3, 2, 3, 2] if extra else 3)[dist.get_rank()])
                and _host.group("dp").size() == 4
            )
            assert torch.equal(hetero.image_encoder_forward_hook(None, None, pixels), images(replica, 5)[0])
            assert _host.group("dp").size() == 2
        features, _ = hetero.audio_encoder_forward_pre_hook(None, clips(replica, 4))
        assert torch.equal(features[..., : 5 + 2 * replica], clips(replica, 4)[0].chunk(2)[dist.get_rank() % 2])
        assert hetero.audio_encoder_forward_hook(None, None, features).shape == (4, 3, 7)


@on_ranks(4)
def test_a_missing_encoder_keywords_tuples_and_an_encoder_that_raises():
    class Both(Images):
        def forward(self, pixels, grid, fails=False):
            if fails:
                raise KeyError("inside")
            return super().forward(pixels, grid), [pixels * 2, None]

    with states(decoder_tp=2) as (replica, _):
        encoder, (pixels, grids) = Both(12, 2), images(replica, 3 - 2 * replica)
        expected = encoder(pixels, grids)
        hetero.apply_hetero_parallel_hooks(SimpleNamespace(image_encoder=encoder, audio_encoder=None))
        with pytest.raises(KeyError, match="inside"):
            encoder(pixels, grids, fails=True)
        assert _host.group("dp").size() == 2
        with pytest.raises(ValueError, match=r"rank 2 .* pixels has shape"):
            encoder(pixels[replica:], grids)
        torch.testing.assert_close(encoder(grid=grids, pixels=pixels), expected)


@on_ranks(4)
def test_an_encoder_on_the_first_pipeline_stage_only():
    mesh = grid(2)
    with configured(pp_group=mesh["outer"], dp_group=mesh["inner"]):
        hetero.initial_modules_mpu("text_decoder", dict.fromkeys(("image_encoder", "audio_encoder"), sizes(tp=2, pp=2)))
        hetero.apply_hetero_parallel_hooks(hooked := model() if dist.get_rank() < 2 else None)
        if hooked is not None:
            assert_like_one_process(hooked, dist.get_rank(), (3, 1))


@on_ranks(4)
def test_an_encoder_that_all_stages_of_the_decoder_call():
    mesh, stock = grid(2), model()["image_encoder"]
    with configured(pp_group=mesh["outer"], dp_group=mesh["inner"]):
        hetero.initial_modules_mpu("text_decoder", {"image_encoder": sizes(), "audio_encoder": sizes(pp=4)})
        hetero.apply_hetero_parallel_hooks(hooked := model())
        features = hooked["image_encoder"](*images(dist.get_rank() % 2, 3))
        (features.sum() * (dist.get_rank() < 2)).backward()
        with pytest.raises(ValueError, match="same pipeline stages as text_decoder, but they have pp 4 and 2"):
            hetero.audio_encoder_forward_pre_hook(None, clips(0, 1))
    expected = [stock(*images(replica, 3)) for replica in range(2)]
    (torch.cat(expected).sum() / 2).backward()
    dist.all_reduce(gradient := hooked["image_encoder"].weight.grad / 4)
    torch.testing.assert_close((features, gradient), (expected[dist.get_rank() % 2], stock.weight.grad))


@on_ranks(2)
def test_output_rows_are_divided_by_a_rule_that_fits_every_rank():
    patches = torch.tensor([[4], [12, 4, 4]][dist.get_rank()])
    arguments = patches.repeat_interleave(patches)[:, None].float(), torch.stack([patches * 0 + 1] * 2 + [patches], 1)
    with states(decoder_tp=1):
        _, grids = hetero.image_encoder_forward_pre_hook(None, arguments)
        two_each = hetero.image_encoder_forward_hook(None, None, grids[:, 2].repeat_interleave(2))
        assert torch.equal(two_each, patches.repeat_interleave(2))
        pixels, _ = hetero.image_encoder_forward_pre_hook(None, arguments)
        with pytest.raises(ValueError, match=r"has \[15, 7\] rows .* no known rule"):
            hetero.image_encoder_forward_hook(None, None, pixels[1:])


def test_importing_the_module_wraps_the_hosts_initialisation(monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspeed_mm.training", training := SimpleNamespace(initialize_megatron=len))
    for is_set in (False, True):
        with configured(args={"hetero_parallel": is_set}):
            runpy.run_path(hetero.__file__)
        assert hasattr(training.initialize_megatron, "__wrapped__") == is_set


@on_ranks(4)
def test_megatrons_state_is_reused_and_stays_live():
    config, configured_modules = {"image_encoder": sizes(), "text_decoder": sizes(tp=2)}, []
    script = ModuleType("pretrain_vlm")
    script._configure_modules = lambda model, names: configured_modules.extend(names)
    with configured(args={"mm": {"model": config}}), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "pretrain_vlm", script)
        with pytest.raises(RuntimeError, match="call initialize_model_parallel first"):
            hetero.initial_modules_mpu("text_decoder", config)
        assert hetero.initial_megatron_hetero_parallel_wrapper(mpu.initialize_model_parallel)(2) is None
        assert mpu.get_tensor_model_parallel_world_size() == 2
        assert configured_modules == ["image_encoder", "audio_encoder", "text_decoder"]
        for name, replicas in (("image_encoder", 4), ("text_decoder", 2)):
            hetero.change_parallel_state(name)
            assert mpu.get_data_parallel_world_size() == replicas
        with pytest.raises(KeyError, match="'audio_encoder' has no parallel state"):
            hetero.change_parallel_state("audio_encoder")
    mpu.destroy_model_parallel()


@on_ranks(4)
def test_the_example_matches_one_process():
    from examples.train_mindspeed_api import train

    with configured():
        steps = list(train())
    mpu.destroy_model_parallel()
    assert len(steps) == 4 and all(loss == pytest.approx(one, rel=1e-5) and error < 1e-5 for loss, one, error in steps)


@on_ranks(2)
def test_the_gathers_gradient_is_a_slice_or_a_sum_over_the_given_group():
    rank, upstream = dist.get_rank(), torch.tensor([1.0, 2.0]) * 10 ** dist.get_rank()
    x = torch.tensor([float(rank)], requires_grad=True)
    with configured(dp_group=grid(1)["inner"]):
        state = {"_DATA_PARALLEL_GROUP": dist.group.WORLD}
        for options, expected in (({}, [1, 20]), ({"sum_gradient": True}, [11, 22])):
            joined, lengths = hetero.all_gather_dp_group(x, parallel_state=state, **options)
            assert joined.tolist() == [0, 1] and lengths is None
            assert torch.autograd.grad(joined, x, upstream)[0] == expected[rank]
    assert torch.autograd.grad(hetero._AllGatherDp.apply(x), x, upstream)[0] == [1, 20][rank]


@on_ranks(2)
def test_the_gather_pads_and_trims_along_pad_dim():
    x = torch.full((3, dist.get_rank() + 1), dist.get_rank() + 1)
    for pad_dim in (1, -1):
        joined, lengths = hetero.all_gather_dp_group(x, cat_dim=1, pad_dim=pad_dim, remove_padding=True)
        assert joined.tolist() == [[1, 2, 2]] * 3 and lengths == [1, 2]
        assert hetero.all_gather_dp_group(x, 9, pad_dim=pad_dim)[0].tolist() == [[1, 9]] * 3 + [[2, 2]] * 3
    with pytest.raises(ValueError, match=r"pad_dim = cat_dim, since the ranks have \[1, 2\]"):
        hetero.all_gather_dp_group(x, remove_padding=True)
    assert hetero.all_gather_dp_group(None) == (None, None) and hetero.split_tensor_dp_group(None) is None


@on_ranks(4)
def test_the_split_gives_empty_pieces_and_matches_lengths_to_rows():
    rank = dist.get_rank()
    assert hetero.split_tensor_dp_group(torch.arange(5)).tolist() == [[0, 1], [2, 3], [4], []][rank]
    assert (
        hetero.split_tensor_dp_group(torch.arange(3), chunk_seq_lens=list(torch.tensor([0, 2, 0, 1]))).tolist()
        == [[], [0, 1], [], [2]][rank]
    )
    with configured(dp_group=grid(2)["inner"]):
        assert hetero.split_tensor_dp_group(torch.ones(3, 6), all_lens=[1, 5, 2]).shape == [(2, 5), (1, 2)][rank % 2]
        assert hetero.split_tensor_dp_group(torch.ones(8, 6), all_lens=[1, 3, 4, 2]).shape == [(4, 3), (4, 4)][rank % 2]


@pytest.mark.parametrize("case", golden("parallel_config_extract"))
def test_the_recorded_config_walks(case):
    assert hetero.parallel_config_extract(case["input"]) == case["output"]


def test_aligning_a_config():
    hetero.hetero_align_config(inner := SimpleNamespace(), SimpleNamespace(**sizes(2, 3, 4)))
    assert vars(inner) == {
        "tensor_model_parallel_size": 2,
        "context_parallel_size": 3,
        "pipeline_model_parallel_size": 4,
    }
