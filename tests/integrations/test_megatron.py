"""Layouts with real megatron-core: its parallel state and its tensor-parallel layers, on gloo."""

import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from pymmperf import ModuleLayouts, bind_megatron
from pymmperf.compat import mindspeed
from pymmperf.compat.mindspeed import hetero_parallel
from tests.support.hosts import configured
from tests.support.megatron_core import ColumnParallelLinear, ModelParallelConfig, RowParallelLinear, mpu
from tests.support.ranks import on_ranks
from tests.support.toy_layouts import average_gradients, laid_out, modules_and_layouts
from tests.support.toy_model import WIDTH, one_process_model, random_steps


def own_part(name, tensor, layout):
    dim = {"up.weight": 0, "up.bias": 0, "down.weight": 1}.get(name.removeprefix("block."))
    return tensor if dim is None else tensor.chunk(layout.tp, dim)[layout.rank("tp")]


class MegatronBlock(torch.nn.Module):
    """Built from the live state, and checkpointed, so that it reads that state again in the backward pass."""

    def __init__(self, stock, layout):
        super().__init__()
        config = ModelParallelConfig(
            use_cpu_initialization=True, perform_initialization=False, params_dtype=torch.float64
        )
        options = {"config": config, "init_method": None, "bias": True, "skip_bias_add": False}
        self.up = ColumnParallelLinear(WIDTH, 2 * WIDTH, **options)
        self.down = RowParallelLinear(2 * WIDTH, WIDTH, input_is_parallel=True, **options)
        self.layout = layout
        for name, parameter in self.named_parameters():
            parameter.data.copy_(own_part(name, stock.get_parameter(name), layout))

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False)

    def compute(self, x):
        sizes = mpu.get_tensor_model_parallel_world_size(), mpu.get_data_parallel_world_size()
        assert sizes == (self.layout.tp, self.layout.dp)
        return x + self.down(self.up(x[:, None])[0].tanh())[0][:, 0]


@on_ranks(4)
def test_training_with_a_state_for_each_module():
    for sizes, exists in ((({}, {}, {"tp": 2}), True), (({"tp": 2}, {"tp": 4}, {}), False)):
        if exists:
            mpu.initialize_model_parallel(tensor_model_parallel_size=2)
            earlier = mpu.get_data_parallel_group_gloo()
        model, layouts = laid_out(*sizes)
        bind_megatron(layouts, create_gloo_process_groups=False)
        bind_megatron(layouts)
        if exists:
            assert mpu.get_data_parallel_group_gloo() is earlier
            dist.barrier(earlier)
        for module, layout in modules_and_layouts(model, layouts):
            with layouts.use(layout.name):
                module.block = MegatronBlock(module.block, layout)

        for batches in random_steps(layouts.decoder.dp, 5, seed=3):
            reference = one_process_model()
            losses = torch.stack([reference(**batch) for batch in batches])
            losses.mean().backward()
            loss = model(**batches[mpu.get_data_parallel_rank()])
            loss.backward()
            torch.testing.assert_close(loss, losses[mpu.get_data_parallel_rank()])
            for (module, layout), (stock, _) in zip(
                *(modules_and_layouts(each, layouts) for each in (model, reference)), strict=True
            ):
                with layouts.use(layout.name):
                    average_gradients(module, mpu.get_data_parallel_group())
                for name, parameter in stock.named_parameters():
                    expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    torch.testing.assert_close(module.get_parameter(name).grad, own_part(name, expected, layout))
            model.zero_grad()
        mpu.destroy_model_parallel()


@on_ranks(4)
def test_states_keep_their_changes_and_survive_errors():
    mpu.initialize_model_parallel(pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2)
    with pytest.raises(ValueError, match=r"Megatron's tp group is \[0\], but that of Layout\('text_decoder', tp=2"):
        bind_megatron(ModuleLayouts({"text_decoder": {"tp": 2}}))
    layouts = ModuleLayouts({"image_encoder": {"cp": 2}, "text_decoder": {"pp": 2}})
    with pytest.raises(TypeError, match="unknown"):
        bind_megatron(layouts, unknown=1)
    bind_megatron(layouts)
    mpu.set_pipeline_model_parallel_rank(7)
    with pytest.raises(ZeroDivisionError), layouts.use("image_encoder"):
        assert (mpu.get_context_parallel_world_size(), mpu.get_pipeline_model_parallel_rank()) == (2, 0)
        assert mpu.get_virtual_pipeline_model_parallel_world_size() is None
        raise ZeroDivisionError
    assert (mpu.get_context_parallel_world_size(), mpu.get_pipeline_model_parallel_rank()) == (1, 7)
    assert mpu.get_virtual_pipeline_model_parallel_world_size() == 2
    mpu.destroy_model_parallel()


@on_ranks(4)
def test_options_that_differ_or_are_misspelt_raise_on_all_ranks():
    layouts, is_odd = ModuleLayouts({"text_decoder": {}, "image_encoder": {}}), dist.get_rank() == 2
    for name in ("create_gloo_process_groups", "create_glue_process_groups"):
        with pytest.raises(ValueError, match=f"{name} is None on rank 0 of the group, but False on rank 2"):
            bind_megatron(layouts, **{name: False} if is_odd else {})
    with (
        layouts.use("image_encoder" if is_odd else "text_decoder"),
        pytest.raises(RuntimeError, match=r"rank 2 .* outside layouts\.use"),
    ):
        bind_megatron(layouts)


@contextmanager
def with_mindspeed():
    """Like MindSpeed, keeps a ring in a module of its own, and refuses a hybrid one with nothing to divide."""
    module, stock = ModuleType("mindspeed.core.context_parallel.model_parallel_utils"), mpu.initialize_model_parallel
    args = SimpleNamespace(context_parallel_algo="hybrid_cp_algo")
    module.get_args, module._CONTEXT_PARALLEL_RANKS_FOR_HYBRID_RING = lambda: args, None

    def initialize(**options):
        stock(**options)
        ranks = mpu.get_context_parallel_global_ranks()
        assert len(ranks) > 1 or args.context_parallel_algo != "hybrid_cp_algo"
        if len(ranks) > 1:
            module._CONTEXT_PARALLEL_RANKS_FOR_HYBRID_RING = ranks

    with pytest.MonkeyPatch.context() as patch, configured():
        patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(mpu, "initialize_model_parallel", initialize)
        yield lambda: module._CONTEXT_PARALLEL_RANKS_FOR_HYBRID_RING
    assert args.context_parallel_algo == "hybrid_cp_algo"
    mpu.destroy_model_parallel()


CP = {"text_decoder": 4, "image_encoder": 2, "audio_encoder": 1}


def by_layouts():
    layouts = ModuleLayouts({name: {"cp": cp} for name, cp in CP.items()})
    bind_megatron(layouts)
    return layouts.use


@contextmanager
def changed_state(name):
    hetero_parallel.change_parallel_state(name)
    yield
    hetero_parallel.change_parallel_state("text_decoder")


def by_our_function():
    hetero_parallel.initial_modules_mpu("text_decoder", {name: {"tp": 1, "cp": cp, "pp": 1} for name, cp in CP.items()})
    return changed_state


def by_the_hosts_later_function():
    """That one stores the variables of Megatron's module alone, and ends with the decoder."""
    host = ModuleType("mindspeed_mm.utils.hetero_parallel")

    def initial_modules_mpu(config, kwargs):
        for name in reversed(config):
            mpu.destroy_model_parallel()
            host.initialize_model_parallel(context_parallel_size=config[name], **kwargs)
            host._ParallelStatesDict[name] = {key: x for key, x in vars(mpu).items() if key.isupper()}

    host.mpu, host.initialize_model_parallel = mpu, mpu.initialize_model_parallel
    host._ParallelStatesDict, host.initial_modules_mpu = {}, initial_modules_mpu
    host.change_parallel_state = lambda module: None
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, host.__name__, host)
        installation = mindspeed.install()
        host.initial_modules_mpu(CP, {"create_gloo_process_groups": False})
        installation.remove()
    return changed_state


@pytest.mark.parametrize("build", [by_layouts, by_our_function, by_the_hosts_later_function])
@on_ranks(4)
def test_mindspeeds_groups_are_switched_too(build):
    first = dist.get_rank() // 2 * 2
    rings = {"image_encoder": [first, first + 1], "audio_encoder": None, "text_decoder": [0, 1, 2, 3]}
    with with_mindspeed() as ring:
        mpu.initialize_model_parallel(context_parallel_size=4)
        use = build()
        for name, expected in rings.items():
            assert ring() == [0, 1, 2, 3]
            with use(name):
                assert ring() == expected and mpu.get_context_parallel_world_size() == CP[name]


@on_ranks(4)
def test_each_state_has_its_own_hierarchical_groups():
    rank, sizes = dist.get_rank(), {"text_decoder": {"cp": 4}, "image_encoder": {"cp": 4}}
    mpu.initialize_model_parallel(context_parallel_size=4, hierarchical_context_parallel_sizes=[4, 1])
    bind_megatron(layouts := ModuleLayouts(sizes), hierarchical_context_parallel_sizes=[2, 2])
    for name, expected in {
        "image_encoder": [[rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2]],
        "text_decoder": [[0, 1, 2, 3], [rank]],
    }.items():
        with layouts.use(name):
            assert list(map(dist.get_process_group_ranks, mpu.get_hierarchical_context_parallel_groups())) == expected
    mpu.destroy_model_parallel()
