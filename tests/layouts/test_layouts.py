"""Encoders and a decoder in different layouts, against one process."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from pymmperf import EncoderSpec, ModuleLayouts, Rows
from pymmperf._utils.versions import timeout_of
from tests.support.older_torch import IS_2_7
from tests.support.ranks import GROUP_TIMEOUT, counted_collectives, on_ranks
from tests.support.toy_layouts import average_gradients, laid_out, modules_and_layouts
from tests.support.toy_model import (
    AUDIO_SPEC,
    LARGE,
    WIDTH,
    Model,
    assert_follows_one_process,
    forward_and_backward,
    make_batch,
    one_process_model,
    random_steps,
)


def split_tensors(module, layout):
    if layout.tp > 1:
        parallelize_module(module.block, layout.mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})


def train(model, layouts, run, count=6):
    steps = random_steps(layouts.decoder.dp, count, seed=3)
    assert_follows_one_process(model, run, steps, layouts.decoder.rank("dp"))


@on_ranks(4)
def test_tensor_parallelism_with_fsdp2():
    for sizes in (({}, {}, {"tp": 2}), ({"tp": 2}, {"tp": 4}, {})):
        model, layouts = laid_out(*sizes)
        for module, layout in modules_and_layouts(model, layouts):
            split_tensors(module, layout)
            fully_shard(module, mesh=layout.mesh["dp"])
        train(model, layouts, forward_and_backward(model))
        assert model.images.total.busiest_after < model.images.total.busiest_before


@on_ranks(4)
def test_tensor_parallelism_with_ddp():
    for sizes in (({}, {}, {"tp": 2}), ({"tp": 2}, {}, {})):
        model, layouts = laid_out(*sizes)
        by_hand = []
        for name, (module, layout) in zip(
            ("image_encoder", "audio_encoder", "decoder"), modules_and_layouts(model, layouts), strict=True
        ):
            split_tensors(module, layout)
            if layout.tp > 1:  # DDP refuses DTensors.
                by_hand.append((module, layout.group("dp")))
            else:
                setattr(
                    model, name, DistributedDataParallel(module, process_group=layout.group("dp"), bucket_cap_mb=0.0005)
                )

        def run(batch, model=model, by_hand=by_hand):
            loss = forward_and_backward(model)(batch)
            for module, group in by_hand:
                average_gradients(module, group)
            return loss

        train(model, layouts, run)


class ContextParallel(torch.nn.Module):
    """Each rank works on its share of the rows. The gather sums gradients, so they are cp times too large inside."""

    def __init__(self, inner, group):
        super().__init__()
        self.inner, self.group = inner, group

    def forward(self, x):
        is_own = torch.arange(len(x))[:, None] % self.group.size() == self.group.rank()
        return differentiable.all_reduce(self.inner(x) * is_own, group=self.group)


@on_ranks(2, 3, 4)
def test_any_ratio_of_data_parallel_sizes_with_context_parallelism():
    ranks = dist.get_world_size()
    choices = {2: [{}, {"cp": 2}], 3: [{}, {"tp": 3}, {"cp": 3}], 4: [{"cp": 2}, {"tp": 2, "cp": 2}, {"tp": 2}]}[ranks]
    for index, decoder in enumerate(choices):
        order = ["tp-cp-dp-pp", "dp-cp-tp-pp"][index % 2]
        model, layouts = laid_out(choices[index - 1], choices[index - 2], decoder, order=order)
        for module, layout in list(modules_and_layouts(model, layouts))[:2]:
            module.block = ContextParallel(module.block, layout.group("cp"))

        def run(batch, model=model, layouts=layouts):
            cp = layouts.decoder.cp
            share = model(**batch, part=slice(layouts.decoder.rank("cp"), None, cp))
            (share * cp).backward()
            for module, layout in modules_and_layouts(model, layouts):
                average_gradients(module, layout.group("dp_cp"))
            dist.all_reduce(share := share.detach(), group=layouts.decoder.group("cp"))
            return share

        train(model, layouts, run, count=5)


@pytest.mark.skipif(IS_2_7, reason="its hybrid sharding does not run on CPUs")
@on_ranks(4)
def test_fsdp2_over_data_and_context_parallel_ranks():
    model, layouts = laid_out({"cp": 2}, {}, {})
    model.image_encoder.block = ContextParallel(model.image_encoder.block, layouts["image_encoder"].group("cp"))
    for module, layout in modules_and_layouts(model, layouts):
        fully_shard(module, mesh=layout.mesh["dp", "cp"] if layout.cp > 1 else layout.mesh["dp"])
    train(model, layouts, forward_and_backward(model), count=4)


@on_ranks(4)
def test_input_gradients_across_layouts():
    for encoder, decoder in itertools.permutations(({}, {"tp": 2}, {"tp": 4}), 2):
        model, layouts = laid_out({}, encoder, decoder)
        batch = make_batch(layouts.decoder.rank("dp"), lengths=[9, 4, 6, 3][layouts.decoder.rank("dp") :])
        frames = batch["frames"].requires_grad_()
        found = torch.autograd.grad(model(**batch), frames)
        torch.testing.assert_close(found, torch.autograd.grad(one_process_model()(**batch), frames))
        assert layouts.active is layouts.decoder


class Stage(torch.nn.Module):
    """Half of the audio encoder. Its two stages hand over activations, and gradients back."""

    def __init__(self, whole, group):
        super().__init__()
        self.whole, self.group = whole, group

    def forward(self, frames, lengths, halves):
        if self.group.rank() == 0:
            return {"sent": differentiable.all_reduce(self.whole.embed(frames.T), group=self.group)}
        zeros = torch.zeros(int(lengths.sum()), WIDTH, dtype=torch.float64, requires_grad=True)
        embedded = differentiable.all_reduce(zeros, group=self.group)
        return self.whole.after_embedding(embedded, lengths, halves)


@on_ranks(4)
def test_pipelined_encoders_and_decoders():
    for encoder, decoder in (({"pp": 2}, {}), ({}, {"pp": 2}), ({"pp": 2}, {"pp": 2, "tp": 2})):
        layouts = ModuleLayouts({"audio_encoder": encoder, "text_decoder": decoder})
        layout, whole, reference = layouts["audio_encoder"], Model().audio_encoder, Model().audio_encoder
        module = Stage(whole, layout.group("pp")) if layout.pp > 1 else whole
        layouts.attach("audio_encoder", module, AUDIO_SPEC)
        for batches in random_steps(layouts.decoder.dp, 5, seed=4):
            own = batches[layouts.decoder.rank("dp")]
            is_first_stage = layouts.decoder.rank("pp") == 0
            features = module(own["frames"], own["lengths"], None) if is_first_stage else module(None, None, None)
            features.sin().sum().backward()
            for batch in (batch for batch in batches if len(batch["lengths"])):
                expected = reference(batch["frames"], batch["lengths"], batch["lengths"] // 2)
                (expected.sin().sum() / len(batches)).backward()
                if batch is own:
                    torch.testing.assert_close(features, expected if is_first_stage else expected[:0])
        for part in ("embed", "block") if layout.pp == 1 else [("embed", "block")[layout.rank("pp")]]:
            average_gradients(getattr(whole, part), layout.group("dp"))
            torch.testing.assert_close(
                *([p.grad for p in getattr(each, part).parameters()] for each in (whole, reference))
            )


@on_ranks(4)
def test_the_collectives_and_the_loads_of_a_call():
    model, layouts = laid_out({}, {}, {"tp": 2})
    batch, seen = make_batch(0, [LARGE] * [3, 1][layouts.decoder.rank("dp")]), []
    model.image_encoder.embed.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    for _ in range(2):
        with counted_collectives() as counts:
            features = model.image_encoder(batch["pixels"], batch["grid"])
    assert counts == {"all_gather": 1, "all_to_all": 2} and seen == [32, 32]
    assert (model.images.last.imbalance_before, model.images.last.imbalance_after) == (2, 1)
    torch.testing.assert_close(features.pooled, Model().image_encoder(batch["pixels"], batch["grid"]).pooled)

    with pytest.raises(ValueError, match="ranks 2 and 3 are one replica of the decoder"):
        model.image_encoder(*([None, None] if dist.get_rank() == 3 else [batch["pixels"], batch["grid"]]))


@on_ranks(2)
def test_the_layout_is_active_forward_and_backward_and_restored_after_an_exception():
    model, layouts = laid_out({"tp": 2}, {}, {})
    model, log, failing = copy.deepcopy(model), [], None

    def watch(place):
        def record(*_):
            log.append(layouts.active.name)
            if failing == place:
                raise KeyError(place)

        return record

    for name in ("image_encoder", "audio_encoder", "decoder"):
        module = getattr(model, name)
        module.block.register_forward_hook(watch(f"{name} forward"))
        module.embed.weight.register_hook(watch(f"{name} backward"))
    before = torch.ones((), dtype=torch.float64, requires_grad=True)
    before.register_hook(watch("before"))
    batch = make_batch(0, [LARGE], [4])
    model(**batch | {"frames": batch["frames"] * before}).backward()
    forward = ["audio_encoder", "image_encoder", "text_decoder"]
    assert log == [*forward, *forward[::-1], "text_decoder"] and layouts.active is layouts.decoder

    for failing in ("image_encoder forward", "image_encoder backward"):
        with pytest.raises(KeyError, match=failing):
            model(**batch).backward()
        assert layouts.active is layouts.decoder
    with (
        pytest.raises(KeyError, match="no module is named 'vision'"),
        layouts.use("audio_encoder"),
        layouts.use("vision"),
    ):
        pass
    assert layouts.active is layouts.decoder


@on_ranks(4)
def test_groups_orders_and_meshes():
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))
    layouts = ModuleLayouts(
        {"a": {"tp": 2, "pp": 2}, "b": mesh, "c": {"context_parallel_size": 2, "dp": 2}}, decoder="a"
    )
    near, far = [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2]
    expected = {
        "a": {"tp": near, "pp": far, "dp": [rank]},
        "b": {"tp": far, "dp": near},
        "c": {"cp": near, "dp": far, "dp_cp": [0, 1, 2, 3]},
    }
    for name, groups in expected.items():
        assert {dim: dist.get_process_group_ranks(layouts[name].group(dim)) for dim in groups} == groups
    assert layouts["b"].mesh is mesh and layouts["c"].mesh["dp"].mesh.tolist() == far
    assert timeout_of(layouts["a"].group("tp")) == GROUP_TIMEOUT


@on_ranks(3)
def test_bad_layouts_raise_on_all_ranks():
    for sizes, pattern in [
        ({"tp": 2}, "rank 2 .* text_decoder has tp 2 × cp 1 × pp 1, which does not fit 3 ranks"),
        ({"tp": 3, "dp": 3}, "dp 3, which does not fit"),
        ({"tp": 0}, "text_decoder.tp must be a positive whole number, got 0"),
        ({"ep": 3}, "has the key 'ep'"),
        ({"tp": 3}, "the set of layouts is .* on rank 0 .* on rank 2"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            ModuleLayouts({"text_decoder": sizes if dist.get_rank() == 2 else {}})
    for order, pattern in (
        ("dp-tp-cp-pp", "order is tp-cp-dp-pp on rank 0"),
        ("tp-cp-pd-pp", "rank 2 .* order must name"),
    ):
        with pytest.raises(ValueError, match=pattern):
            ModuleLayouts({"text_decoder": {}}, order=order if dist.get_rank() == 2 else "tp-cp-dp-pp")
    layouts, spec = ModuleLayouts({"text_decoder": {}, "a": {}}), EncoderSpec(inputs={0: Rows()})
    for changes, kind, pattern in (
        ({"name": "text_decoder"}, ValueError, "the layout's name is a on rank 0"),
        ({"name": "b"}, KeyError, "rank 2 .*no module is named"),
        ({"tolerance": 0.5}, ValueError, "tolerance is .* on rank 2"),
    ):
        with pytest.raises(kind, match=pattern):
            layouts.attach(**{"name": "a", "encoder": None, "spec": spec} | (changes if dist.get_rank() == 2 else {}))
    with pytest.raises(FileNotFoundError, match=r"absent\.json" if dist.get_rank() else r"rank 1 .*absent\.json"):
        ModuleLayouts.from_config("absent.json" if dist.get_rank() else {"text_decoder": {}})
    assert ModuleLayouts.from_config({"model": {"image_encoder": {"tp": 3}}})["image_encoder"].dp == 1
