"""VILA's training utilities."""

import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pymmperf.compat import vila, vila_nvlabs
from tests.support.grid import mixed_backends
from tests.support.hosts import configured
from tests.support.ranks import on_ranks

X = -100


def managed():
    manager = SimpleNamespace(sp_degree=dist.get_world_size(), sp_rank=dist.get_rank(), ulysses_pg=dist.group.WORLD)
    return mock.patch.dict(
        sys.modules, {"llava.train.sequence_parallel.globals": SimpleNamespace(get_pg_manager=lambda: manager)}
    )


@on_ranks(2)
def test_moved_rows_get_their_gradient():
    rank, hidden = dist.get_rank(), torch.randn(1, 5, 1, requires_grad=True)
    with managed():
        rows, labels = vila.reshard_hiddne_states_and_labels(
            hidden, torch.tensor([[X, 1, 2, 3, 4] if rank else [X] * 5])
        )
    (rows.sum() * (rank + 1)).backward()
    assert (
        labels.tolist() == [[1, 2], [3, 4]][rank] and hidden.grad.flatten().tolist() == [[0] * 5, [1, 1, 2, 2, 0]][rank]
    )


@pytest.mark.filterwarnings("ignore:.*are repeated")
@on_ranks(2, 4)
def test_pairs_are_dealt_batch_major_with_the_rest_on_the_last_rank():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sizes = [3, 5, 0, 2][:ranks]
    for count in (0, 1, 2, 3, 7, 12):
        hidden, labels = torch.randn(2, sum(sizes), 3), torch.full((2, sum(sizes)), X)
        labels[:, 1:] = torch.where(
            torch.randperm(2 * sum(sizes) - 2) < count, torch.arange(2 * sum(sizes) - 2), X
        ).view(2, -1)
        shard = hidden.split(sizes, 1)[rank].requires_grad_()
        with configured(sp_group=dist.group.WORLD), mixed_backends():
            found = vila.reshard_hiddne_states_and_labels(shard, labels.split(sizes, 1)[rank])
        found[0].sum().backward()
        chosen, copies = labels[:, 1:] != X, ranks // count + 1 if 0 < count < ranks else 1
        pairs, each = (
            [torch.cat([x[chosen]] * copies) for x in (hidden[:, :-1], labels[:, 1:])],
            count * copies // ranks,
        )
        torch.testing.assert_close(
            found, [x[rank * each : None if rank == ranks - 1 else (rank + 1) * each] for x in pairs]
        )
        assert torch.equal(
            shard.grad[..., 0], torch.nn.functional.pad(chosen * float(copies), (0, 1)).split(sizes, 1)[rank]
        )


@on_ranks(3)
def test_losses_are_weighted_by_counts_and_an_unlabelled_shard_adds_nothing():
    rank = dist.get_rank()
    labels, loss = (
        torch.tensor([[X, X, X], [1, X, X], [1, 2, 3]][rank]),
        torch.tensor([torch.nan, 2, 6][rank] * 1.0, requires_grad=True),
    )
    with managed():
        whole = vila.sp_loss_rescale(labels, loss)
        assert whole == 5 and torch.autograd.grad(whole, loss)[0] == [0, 0.25, 0.75][rank]
        assert vila.calculate_loss_weight(labels) == [0, 0.75, 2.25][rank]
        assert vila.calculate_loss_weight(torch.tensor([X])) == 0
    assert vila.sp_loss_rescale(labels, loss) is loss and vila.calculate_loss_weight(labels) == 1.0


@on_ranks(2)
def test_the_loss_weight_is_that_of_the_host():
    rank, host = dist.get_rank(), ModuleType("llava.train.utils")
    labels = torch.tensor([[[1, 2, X, X]], [[X, 3, 4, 5]]][rank])
    for theirs, weights in (
        (lambda labels, ignore_index=-100: None, [0.5, 1.5]),
        (lambda shift_labels, ignore_index=-100: None, [0.8, 1.2]),
    ):
        host.calculate_loss_weight = theirs
        with managed(), mock.patch.dict(sys.modules, {host.__name__: host}):
            installation = vila.install()
            weight = host.calculate_loss_weight(labels)
            installation.remove()
        assert weight == weights[rank] and host.calculate_loss_weight is theirs


@on_ranks(3)
def test_nvlabs_weights_turn_the_ranks_means_into_one_mean_over_all_ranks():
    labels, logits = torch.randint(3, (3, 2, 9)), torch.randn(3, 2, 9, 3)

    def mean_loss(logits, labels):
        return F.cross_entropy(logits[..., :-1, :].reshape(-1, 3), labels[..., 1:].flatten(), ignore_index=0)

    own = labels[dist.get_rank()]
    with configured(sp_group=dist.new_subgroups(1)[0]):  # Which the weight must not depend on.
        loss = mean_loss(logits[dist.get_rank()], own) * vila_nvlabs.calculate_loss_weight(own, 0)
    dist.all_reduce(loss)
    torch.testing.assert_close(loss / 3, mean_loss(logits, labels))
    assert vila_nvlabs.calculate_loss_weight(torch.tensor([[1, X]])) == 0


def test_preparing_a_config_from_nvlabs_arguments():
    given = {"model_name_or_path": "llm", "vision_tower": "siglip", "mm_projector": "mlp", "chat_template": None}
    model_args = SimpleNamespace(**given, video_encoder='{"pool": [2, 1]}', s2_scales="336,672", s2=True, size="14")
    tuned = {f"tune_{part}": True for part in ("language_model", "vision_tower", "mm_projector")}
    training_args = SimpleNamespace(**tuned, bf16=False, ps3_grad_checkpointing=True, deepspeed="zero3.json")
    config, data_args = SimpleNamespace(llm_cfg="kept", image_aspect_ratio="pad", s2=False), SimpleNamespace()
    vila.prepare_config_for_training(config, model_args, training_args, data_args)
    assert vars(config) == {
        **{"llm_cfg": "kept", "vision_tower_cfg": "siglip", "mm_projector_cfg": "mlp", "image_aspect_ratio": "pad"},
        **{"video_encoder": {"pool": [2, 1]}, "s2_scales": "336,672", "s2": True, "size": 14},
        **{"model_dtype": "torch.float16", "ps3_grad_checkpointing": True, **given, **tuned},
    }
    assert data_args.image_aspect_ratio == "pad"


def test_the_latest_whole_checkpoint(tmp_path):
    run = tmp_path / "checkpoint-500"
    assert vila.get_checkpoint_path(run) == (None, True)
    for name in ("checkpoint-9", "checkpoint-10", "checkpoint-11-tmp", "checkpoint-best", "a+b-3", "aab-4"):
        (run / name).mkdir(parents=True)
    assert vila.get_checkpoint_path(run) == (str(run / "checkpoint-10"), True)
    assert vila.get_checkpoint_path(run, "a+b") == (str(run / "a+b-3"), True)
    (run / "checkpoint-9" / "trainer_state.json").touch()
    assert vila.get_checkpoint_path(run) == (str(run / "checkpoint-9"), True)
    (run / "config.json").touch()
    assert vila.get_checkpoint_path(run) == (str(run), False) and vila.is_local(run) and not vila.is_local(run / "x")


def test_printing_by_rank(monkeypatch, capsys):
    for rank, world_size in ((0, 1), (0, 2), (1, 2)):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        vila.rprint("r", end=";")
        vila.mprint("m", end=";")
    assert capsys.readouterr().out == "r;m;[dist-0-of-2] r;[dist-0-of-2] m;[dist-1-of-2] r;"


def test_preparing_a_config():
    model_args, training_args = mock.Mock(), mock.Mock(bf16=True, deepspeed="zero3_mics.json")
    config, data_args = SimpleNamespace(llm_cfg="kept", s2="old"), SimpleNamespace(image_aspect_ratio="pad")
    vila.prepare_config_for_training(config, model_args, training_args, data_args)
    assert (config.llm_cfg, config.mm_projector_cfg, config.s2) == ("kept", model_args.mm_projector, model_args.s2)
    assert (config.model_dtype, config.deepspeed, config.image_aspect_ratio) == (
        "torch.bfloat16",
        "zero3_mics.json",
        "pad",
    )
    assert config.tune_vision_tower is training_args.tune_vision_tower and len(vars(config)) == 21
    with pytest.raises(ValueError, match="image_aspect_ratio"):
        vila.prepare_config_for_training(SimpleNamespace(), model_args, training_args, SimpleNamespace())

    tower = mock.Mock()
    vila.vision_resolution_elevation(
        SimpleNamespace(get_vision_tower=lambda: tower), SimpleNamespace(vision_resolution=448)
    )
    tower._maybe_resize_pos_embeds.assert_called_once_with(
        model=tower.vision_tower, image_processor=tower.image_processor, resolution=448, interpolate_mode="linear"
    )
    for name in ("RADIOTower", "PS3VisionTower"):
        vila.vision_resolution_elevation(SimpleNamespace(get_vision_tower=type(name, (), {})), None)
    assert vila.unit_test_rope_scaling(None, None, None) is False
