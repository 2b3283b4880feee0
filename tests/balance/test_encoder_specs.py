"""The kinds of encoder that an `EncoderSpec` describes: each balanced call against the stock call on the same rank."""

import copy
import dataclasses
from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import pymmperf
from pymmperf import CostModel, EncoderSpec, Rows
from pymmperf._utils.tree import tensors_in
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.toy_model import IMAGE_SPEC, ImageEncoder, make_batch, merged

Pair = namedtuple("Pair", ["first", "second"])


def assert_matches_stock(encoder, spec, make_arguments, items_by_rank, used=lambda output: output):
    """Outputs on this rank, and gradients summed over the ranks."""
    stock, items = copy.deepcopy(encoder), items_by_rank[dist.get_rank()]
    balancer = pymmperf.balance_encoder(encoder, spec)
    with torch.random.fork_rng():
        torch.manual_seed(dist.get_rank())
        arguments = make_arguments(items)
    found = [x for _, x in tensors_in(used(encoder(**arguments)))]
    assert found and balancer.last.items_moved > 0
    sum(x.double().sin().sum() for x in found).backward()
    if items:
        expected = [x for _, x in tensors_in(used(stock(**arguments)))]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        sum(x.double().sin().sum() for x in expected).backward()
    else:
        assert not any(x.numel() for x in found)
    sums = [
        torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in each.parameters()])
        for each in (encoder, stock)
    ]
    for each in sums:
        dist.all_reduce(each)
    assert sums[1].norm() > 0 and (sums[0] - sums[1]).norm() < 1e-5 * sums[1].norm()
    return arguments


class Tiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2, stride=2)

    def forward(self, *, tiles, mask, unused):
        x = self.conv(tiles) * mask[:, None]
        return {
            "rows": x.flatten(2).transpose(1, 2).flatten(0, 1),
            "more": Pair(x.float().sum(2), (None, x.argmax(1))),
            "note": "kept",
            "lengths": [6] * len(x),
        }


@on_ranks(3)
def test_tiles_with_keywords_and_several_dtypes():
    spec = EncoderSpec(
        inputs={"tiles": Rows(), "mask": Rows(), "unused": Rows()}, outputs={"rows": Rows(6), "more": Rows()}
    )
    encoder = Tiles().double()

    def make(count):
        return {"tiles": torch.randn(count, 3, 4, 6).double(), "mask": torch.rand(count, 2, 3) > 0.3, "unused": None}

    arguments = assert_matches_stock(encoder, spec, make, [7, 0, 1])
    with counted_collectives() as counts:
        output = encoder(**arguments)
    assert counts == {"all_gather": 1, "all_to_all": 2}
    assert output["lengths"] is None
    assert output["note"] == "kept" and output["more"].second[0] is None and not output["more"].second[1].requires_grad


class PaddedAudio(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 2, stride=2)

    def forward(self, features, mask):
        x = (self.conv(features * mask[:, None]) * mask[:, None, 1::2]).transpose(1, 2).contiguous()
        return x, x[mask[:, 1::2].bool()]


@on_ranks(3)
def test_audio_padded_to_a_different_length_on_each_rank():
    spec = EncoderSpec(
        inputs={0: Rows(1, pad_dim=-1), 1: Rows(1, pad_dim=1)},
        sizes=lambda arguments: arguments["mask"].sum(1),
        outputs={0: Rows(1, pad_dim=1, width=lambda frames: frames // 2), -1: Rows(lambda frames: frames // 2)},
        blank=2,
    )

    def make(lengths):
        width = max(lengths, default=0)
        mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
        return {"features": torch.randn(len(lengths), 3, width), "mask": mask}

    for lengths in ([[9, 6, 0, 7, 8], [3], []], [[], [4, 4], []], [[5], [12, 11, 2], [2, 3]]):
        assert_matches_stock(PaddedAudio(), spec, make, lengths)


@on_ranks(2)
def test_qwen3_vl_with_its_deepstack():
    config = transformers.Qwen3VLVisionConfig(
        depth=2,
        hidden_size=16,
        intermediate_size=24,
        num_heads=2,
        patch_size=2,
        out_hidden_size=8,
        num_position_embeddings=16,
        deepstack_visual_indexes=[0, 1],
    )
    spec = EncoderSpec(
        inputs={"hidden_states": Rows()},
        sizes="grid_thw",
        outputs={"last_hidden_state": Rows(), "pooler_output": Rows(merged), "deepstack_features": Rows(merged)},
        cost=CostModel.from_config(config),
        multiple_of=(1, 2, 2),
        split_slices=True,
    )

    def make(grids):
        grid = torch.tensor(grids, dtype=torch.int64).view(-1, 3)
        return {"hidden_states": torch.randn(int(grid.prod(1).sum()), 24), "grid_thw": grid}

    for grids in ([[(1, 4, 6), (3, 4, 4), (1, 2, 2)], [(1, 2, 4)]], [[], [(4, 2, 4)]]):
        assert_matches_stock(transformers.Qwen3VLVisionModel(config), spec, make, grids)


@on_ranks(2)
def test_clip_with_one_of_its_hidden_states():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    encoder = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=4, patch_size=2, **sizes))
    spec = EncoderSpec(inputs={"pixel_values": Rows()}, outputs={"hidden_states.-2": Rows()})

    def make(count):
        return {"pixel_values": torch.randn(count, 3, 4, 4), "output_hidden_states": True}

    arguments = assert_matches_stock(encoder, spec, make, [5, 1], lambda output: output.hidden_states[-2])
    output = encoder(**arguments)
    assert output.last_hidden_state is None and [x is None for x in output.hidden_states] == [True, True, False, True]


@on_ranks(2)
def test_the_omni_audio_tower():
    from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as omni

    config = omni.Qwen2_5OmniAudioEncoderConfig(
        num_mel_bins=4,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=8,
        d_model=8,
        n_window=4,
        output_dim=6,
    )
    spec = EncoderSpec(
        inputs={"input_features": Rows(dim=1)},
        sizes="feature_lens",
        derived={"aftercnn_lens": lambda frames: (frames - 1) // 2 + 1},
        outputs={"last_hidden_state": Rows(lambda frames: ((frames - 1) // 2 + 1) // 2)},
        cost=CostModel.from_config(config),
        blank=4,
    )

    def make(lengths):
        frames = torch.tensor(lengths, dtype=torch.int64)
        return {
            "input_features": torch.randn(4, sum(lengths)),
            "feature_lens": frames,
            "aftercnn_lens": (frames + 1) // 2,
        }

    assert_matches_stock(
        omni.Qwen2_5OmniAudioEncoder(config), spec, make, [[21, 8, 13, 6], []], lambda output: output.last_hidden_state
    )


@on_ranks(2)
def test_a_spec_that_is_wrong_for_one_ranks_items_raises_on_all():
    batch = make_batch(0, [(1, 4, 4)] if dist.get_rank() else [])
    changes = [
        (
            {"outputs": {"pooled": Rows()}},
            r"rank 1 .* the output\['pooled'\] has shape \[4, 8\], but its items have 16",
        ),
        (
            {"outputs": {"pooler": Rows()}},
            r"no field 'pooler'.* has \['pooled', 'deepstack', 'patches', 'attentions'\]",
        ),
        ({"outputs": {"attentions": Rows()}}, "has no tensor in"),
        ({"cost": lambda grid: -grid[:, 0]}, r"rank 1 .* cost gave -1.0 for the size \[1, 4, 4\]"),
        ({"cost": lambda grid: 3}, "rank 1 .* one number for each of 1 items"),
    ]
    for change, pattern in changes:
        encoder = ImageEncoder().double()
        pymmperf.balance_encoder(encoder, dataclasses.replace(IMAGE_SPEC, **change))
        with pytest.raises(ValueError, match=pattern):
            encoder(batch["pixels"], batch["grid"])


class Standardised(nn.Linear):
    def forward(self, x, lengths):
        return torch.cat([(clip - clip.mean(0)) / clip.std(0) for clip in super().forward(x).split(lengths)])


def test_a_blank_item_must_not_spoil_the_gradients():
    encoder, spec = Standardised(3, 2), EncoderSpec(inputs={"x": Rows()}, sizes="lengths")
    pymmperf.balance_encoder(encoder, spec)
    encoder(torch.randn(4, 3), [4])
    with pytest.raises(ValueError, match="not finite for a dummy item of size 1"), pytest.warns(UserWarning):
        encoder(None, None)
    pymmperf.balance_encoder(encoder, dataclasses.replace(spec, blank=3))
    encoder(torch.randn(4, 3), [4])
    encoder(None, None).sum().backward()
    assert not encoder.weight.grad.any()


def test_sizes_may_be_a_list_of_tensors_on_an_accelerator():
    class OnDevice(torch.Tensor):
        __array__ = None

    encoder, lengths = Standardised(3, 2), [torch.tensor(n).as_subclass(OnDevice) for n in (2, 3)]
    balancer = pymmperf.balance_encoder(encoder, EncoderSpec(inputs={"x": Rows()}, sizes="lengths"))
    encoder(torch.randn(5, 3), lengths)
    assert balancer.last.items == 2 and CostModel()(lengths).tolist() == [2, 3]


def test_without_torch_distributed_empty_calls_still_work():
    encoder, batch = ImageEncoder().double(), make_batch(0, [(2, 2, 4)])
    expected = encoder(batch["pixels"], batch["grid"]).pooled
    balancer = pymmperf.balance_encoder(encoder, IMAGE_SPEC)
    assert torch.equal(encoder(batch["pixels"], batch["grid"]).pooled, expected)
    encoder(None, None).pooled.sum().backward()
    assert all(not parameter.grad.any() for parameter in encoder.parameters()) and balancer.total.items == 2


@pytest.mark.parametrize(
    "options, kind, pattern",
    [
        ({"inputs": {}}, TypeError, "at least one argument"),
        ({"inputs": {"pixels": 0}}, TypeError, r"inputs\['pixels'\] must be Rows"),
        ({"inputs": {"pixel": Rows()}}, ValueError, r"no argument 'pixel'; it takes \['pixels', 'grid', 'gain'\]"),
        ({"sizes": "pixels"}, ValueError, "only one of"),
        ({"sizes": None}, ValueError, "split_slices needs sizes"),
        ({"outputs": Rows(pad_dim=1)}, ValueError, "needs an input with one"),
        ({"multiple_of": 0}, ValueError, "multiple_of must be positive"),
        ({"cost": 2}, TypeError, "cost must be"),
    ],
)
def test_bad_specs(options, kind, pattern):
    with pytest.raises(kind, match=pattern):
        pymmperf.balance_encoder(ImageEncoder(), dataclasses.replace(IMAGE_SPEC, **options))


@on_ranks(2)
def test_images_that_are_padded_on_two_dims():
    torch.manual_seed(0)
    config = transformers.PixtralVisionConfig(
        hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=2, image_size=16
    )
    spec = EncoderSpec(
        inputs={"pixel_values": Rows(1)},
        sizes="image_sizes",
        sized_dims=(2, 3),
        outputs={"last_hidden_state": Rows(lambda sizes: (sizes // 2).prod(1), dim=1)},
        blank=(2, 2),
    )

    def arguments(sizes):
        pixels = torch.randn(len(sizes), 3, 12 + dist.get_rank(), 10) if sizes else None
        return {"pixel_values": pixels, "image_sizes": torch.tensor(sizes)}

    for sizes in ([[(12, 4), (2, 10), (7, 6)], []], [[(2, 2)], [(4, 10), (12, 6), (10, 8)]]):
        encoder = transformers.PixtralVisionModel(config)
        assert_matches_stock(encoder, spec, arguments, sizes, lambda output: output.last_hidden_state)
    with pytest.raises((ValueError, RuntimeError), match=r"item 0 has the size \[4, 12\], but pixel_values has shape"):
        encoder(**arguments([(4, 12)] if dist.get_rank() else []))
    with pytest.raises(ValueError, match="sized_dims must be distinct dims of a first input Rows"):
        dataclasses.replace(spec, inputs={"pixel_values": Rows()})
