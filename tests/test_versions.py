"""Each private or version-dependent access to torch and transformers, tried against the real library."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from pymmperf._utils import versions
from tests.support.helpers import ROOT
from tests.support.older_torch import IS_2_7
from tests.support.ranks import GROUP_TIMEOUT, on_ranks
from tests.support.stock_models import tiny

PACKAGE = ROOT / "pymmperf"
PRIVATE = re.compile(r"_[a-z]\w*")
NOT_TORCHS = {
    *("_asdict", "_replace", "_fields", "_getframe"),  # Python's
    *("_grid_thw", "_with_cp", "_file", "_url", "_model_losses", "_default_mode"),  # Ends of names, and own modules
    "_peak_memory",  # A module of 0.1.0
    *("_configure_modules", "_maybe_resize_pos_embeds", "_pre", "_tnd", "_deepstack_process"),  # The hosts'
    *("_fused_forward", "_use_triton", "_compute_loss", "_get_per_token_logps_and_entropies"),  # TRL's: tests/stacks
    *("_post_encode", "_get_inputs_embeds_hf"),  # ms-swift's: tests/stacks
}
ALSO_TORCHS = {*vars(nn.Module()), versions.LOSS_FUNCTION}


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, (ast.Name, ast.keyword)) and not isinstance(getattr(node, "ctx", None), ast.Load):
            yield node.id if isinstance(node, ast.Name) else node.arg
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def fragile_accesses(tree, own_names):
    """Private names that the package does not define, tests of a library's version, and probes for its features."""
    texts = {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Attribute, ast.Constant)) and id(node) not in texts:
            name = node.attr if isinstance(node, ast.Attribute) else str(node.value)
            is_own = name in own_names and (
                name not in ALSO_TORCHS or ast.unparse(node) in (f"self.{name}", f"super().{name}")
            )
            is_own |= name.startswith("_pymmperf") or name in ("_native", "_bounds", "_division")
            is_fragile = (PRIVATE.fullmatch(name) and not is_own) or re.match(r"(torch|transformers)[\w.]*\._", name)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            is_fragile = re.match(r"\w+ (torch|transformers)\b.*([ .]_|experimental)", ast.unparse(node))
        elif isinstance(node, ast.Compare):
            is_fragile = re.search(r"(torch|transformers)\.__version__", ast.unparse(node))
        else:
            is_fragile = isinstance(node, ast.Call) and re.match(
                r"(has|get)attr\((torch|dist)\b[\w.]*, '(?!npu')", ast.unparse(node)
            )
        if is_fragile:
            yield ast.unparse(node)


def test_no_other_module_has_such_an_access():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path != Path(versions.__file__)}
    own_names = NOT_TORCHS.union(*map(names_defined_in, trees.values()))
    assert not [(path.name, found) for path, tree in trees.items() for found in fragile_accesses(tree, own_names)]
    for example in (
        *("head._parameters", "getattr(model, '_from_config')", "from torch.utils._pytree import tree_map"),
        *("torch.__version__ < '2.9'", "hasattr(torch.cpu, 'x')", "'torch._dynamo' in sys.modules"),
    ):
        assert list(fragile_accesses(ast.parse(example), own_names)), example


def test_the_compilers_module_and_its_checks_of_sizes():
    def halve(x):
        kept = x[x > 0]
        assert versions.check_at_run_time(kept.shape[0] % 2 == 0)
        return kept / 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(halve, backend="eager", fullgraph=True)
        assert compiled(torch.tensor([2.0, 0, 4])).tolist() == [1, 2]
        with pytest.raises(RuntimeError):
            compiled(torch.tensor([2.0, 0, 0]))
    assert versions.is_compiler_imported()


def test_tags_capabilities_and_the_language_standard():
    assert len(versions.host_work_tags()) == 2 or IS_2_7
    if torch.__version__ >= "2.13" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert {"amx_bf16", "avx512_bf16", "amx_fp16"} <= versions.cpu_capabilities().keys()
    config = Path(torch.utils.cmake_prefix_path, "Torch", "TorchConfig.cmake").read_text()
    assert int(re.search(r"CXX_STANDARD (\d+)", config)[1]) <= versions.TORCH_CXX_STANDARD


def test_a_callback_runs_when_the_backward_pass_ends():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := x * 3).register_hook(lambda _: versions.call_after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [3]


def test_a_modules_hooks_are_found():
    module, hooks = nn.Linear(1, 1), [lambda *_: None for _ in range(4)]
    module.register_forward_pre_hook(hooks[0])
    module.register_forward_hook(hooks[1])
    module.register_full_backward_hook(hooks[2])
    module.register_full_backward_pre_hook(hooks[3])
    assert (versions.forward_pre_hooks(module), versions.output_hooks(module)) == (hooks[:1], hooks[1:])


@on_ranks(2)
def test_groups_and_ddps_join():
    gathered, seen = torch.zeros(2), []
    versions.all_gather_single(gathered, torch.tensor([dist.get_rank() + 1.0]), dist.group.WORLD)
    assert gathered.tolist() == [1, 2] and versions.timeout_of(dist.group.WORLD) == GROUP_TIMEOUT
    ddp = DistributedDataParallel(nn.Linear(2, 1))
    ddp.module.register_forward_hook(lambda *_: seen.append(versions.is_inside_ddp_join()))
    ddp(gathered).backward()
    with ddp.join():
        ddp(gathered).backward()
    assert seen == [False, True]


@dataclasses.dataclass
class Boxed:
    tensor: torch.Tensor


class Boxing(nn.Linear):
    def forward(self, x):
        return Boxed(super().forward(x))


@on_ranks(2)
def test_what_fsdp_leaves_on_a_module():
    module = fully_shard(Boxing(2, 2), mesh=init_device_mesh("cpu", (2,)))
    assert [versions.is_fsdp_hook(hook) for hook in versions.output_hooks(module)] == [True]
    output = module(torch.ones(2))
    assert versions.leaves_that_fsdp2_finds([{"a": output}, 3]) == [output, 3]
    assert output.tensor._backward_hooks or versions.FSDP2_MAY_MISS_DATACLASSES
    older = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    assert versions.is_fsdp1_wrapper(older) and not versions.is_fsdp1_wrapper(module)


@on_ranks(2)
def test_what_tensor_parallelism_leaves_on_a_module():
    mesh = init_device_mesh("cpu", (2,))
    by_column, by_row = (parallelize_module(nn.Linear(2, 2), mesh, way()) for way in (ColwiseParallel, RowwiseParallel))
    assert [list(map(versions.is_columnwise_hook, versions.output_hooks(x))) for x in (by_column, by_row)] == [[1], [0]]
    with versions.without_columnwise_hooks(by_column):
        assert hasattr(by_column(torch.ones(2)), "placements")
    assert not hasattr(by_column(torch.ones(2)), "placements")
    assert IS_2_7 or versions.has_tensor_parallel_mark(by_row)

    for name in ("colwise", "rowwise"):
        style, module = transformers.distributed.tensor_parallel.ALL_PARALLEL_STYLES[name], nn.Linear(2, 2)
        assert not versions.has_tensor_parallel_mark(module)
        style.shard_param(module, "weight", mesh)
        style.install_forward(module, mesh)
        assert versions.has_tensor_parallel_mark(module) and versions.is_tp_plan_forward(module.forward)
        assert versions.is_columnwise_forward(module.forward) == (name == "colwise")


def test_accelerate_keeps_the_forward_that_it_wraps(request):
    AcceleratorState._reset_state(reset_partial_state=True)  # An earlier Trainer may have left its own.
    accelerator, module = Accelerator(mixed_precision="bf16", cpu=True), nn.Linear(1, 1)
    request.addfinalizer(lambda: accelerator.state._reset_state(reset_partial_state=True))
    assert vars(accelerator.prepare(module))[versions.ORIGINAL_FORWARD].__func__ is nn.Linear.forward


def test_a_transformers_models_loss_and_attention():
    model = tiny("llama")
    assert model.loss_function is versions.stock_loss_function()
    vars(model)[versions.LOSS_FUNCTION] = max
    assert model.loss_function is max
    attention, llama = model.model.layers[0].self_attn, transformers.models.llama.modeling_llama
    for name, expected in (
        ("eager", llama.eager_attention_forward),
        ("sdpa", transformers.AttentionInterface()["sdpa"]),
    ):
        model.set_attn_implementation(name)
        assert versions.attention_name(model.config) == name
        assert versions.attention_function(attention, model.config) is expected
    assert versions.aligns_causal_masks_top_left() is False


def test_a_model_that_was_built_without_weights_can_be_initialised():
    model = versions.build_without_weights(transformers.LlamaForCausalLM, tiny("llama").config)
    nn.init.zeros_(weight := model.model.norm.weight)
    model.init_weights()
    assert weight.eq(1).all()


def test_an_audio_encoder_tells_its_output_lengths():
    (rule,) = filter(None, map(versions.audio_length_rule, tiny("omni").modules()))
    assert rule(torch.tensor([16]))[-1].tolist() == [4]
