"""Every private or version-dependent access to torch and transformers. Each has a test that fails when it moves."""

import importlib.util
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

from pymmperf._utils.overrides import Override

FSDP2_MAY_MISS_DATACLASSES = torch.__version__ < "2.13"  # 2.7.1 and 2.11 do.
TORCH_CXX_STANDARD = 20 if torch.__version__ >= "2.12" else 17
ATTENTION_NAME = "_attn_implementation"
"""Where a transformers config names its attention."""
LOSS_FUNCTION = "_loss_function"
"""Where a transformers model keeps a `loss_function` that has been set on it."""
ORIGINAL_FORWARD = "_original_forward"
"""Where accelerate keeps a model's `forward` once it has wrapped that for mixed precision."""
ACCUMULATION_STEPS = "current_gradient_accumulation_steps"
"""The attribute of a Trainer that holds the number of micro-batches in the running step."""


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def host_work_tags() -> list[torch.Tag]:
    """Return the tags of an operator that works on the host too. Older releases cannot keep it out of CUDA graphs."""
    return [getattr(torch.Tag, name) for name in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, name)]


def check_at_run_time(condition: Any) -> bool:
    """Make a compiled graph assert a condition on sizes, unless it is known to be false. Return whether it did."""
    from torch.fx.experimental import symbolic_shapes

    # torch 2.7 cannot tell whether it depends on data, so there every check is torch's own.
    if not hasattr(symbolic_shapes, "guard_or_true") or symbolic_shapes.guard_or_true(condition):
        torch._check(condition)
        return True
    return False


def cpu_capabilities() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}


def call_after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass that is in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def all_gather_single(output: Tensor, x: Tensor, group: dist.ProcessGroup) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, x, group=group)  # torch 2.13 renamed it.


def hccl_options(buffer_mb: int) -> Any:
    options = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": buffer_mb}
    return options


def timeout_of(group: Any) -> timedelta | None:
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


def leaves_that_fsdp2_finds(output: Any) -> list[Any]:
    return _pytree.tree_leaves(output)


def is_zero3_parameter(parameter: Tensor) -> bool:
    """DeepSpeed numbers the parameters that it has partitioned."""
    return hasattr(parameter, "ds_id")


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    return hasattr(module, "_fsdp_wrapped_module")


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def output_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that see the module's output or its gradient."""
    return [*module._forward_hooks.values(), *module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def may_have_changed_in_place(x: torch.Tensor) -> bool:
    """Inference tensors keep no count of such changes."""
    return x.is_inference() or x._version > 0


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def is_zero3_hook(hook: Any) -> bool:
    """Some are wrapped for the profiler, by a function that does not take over their names."""
    return str(getattr(hook, "__module__", "")).startswith(("deepspeed.runtime.zero.", "deepspeed.utils.nvtx"))


def has_peft_hook(module: nn.Module) -> bool:
    """peft hands `adapter_names` to its layers in a hook that lasts for one call."""
    functions = (getattr(hook, "func", hook) for hook in forward_pre_hooks(module))
    return any(str(getattr(each, "__module__", "")).startswith("peft.") for each in functions)


def has_activated_lora(model: nn.Module) -> bool:
    """Such an adapter starts at a token that peft finds in the whole row."""
    return any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values())


def has_adapters_by_place(decoder: nn.Module) -> bool:
    """Whether peft's layers know this call's rows from a hook, or read the positions as an adaption prompt does."""
    if (prompts := sys.modules.get("peft.tuners.adaption_prompt.layer")) is None:  # Importing peft imports it.
        return False
    return any(isinstance(each, prompts.AdaptedAttention) or has_peft_hook(each) for each in decoder.modules())


def peft_kind(module: nn.Module) -> str | None:
    """Return "lora" or "copy" for peft's own LoRA layer and its wrapper for `modules_to_save`, without importing it."""
    kinds = {"peft.tuners.lora.layer.Linear": "lora", "peft.utils.other.ModulesToSaveWrapper": "copy"}
    own = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
    return kinds.get(f"{own.__module__}.{own.__name__}")


def without_columnwise_hooks(module: nn.Module) -> AbstractContextManager[None]:
    hooks = OrderedDict((key, hook) for key, hook in module._forward_hooks.items() if not is_columnwise_hook(hook))
    return Override(module, "_forward_hooks", hooks)


def is_inside_ddp_join() -> bool:
    """Whether the running DDP module has been given to `join`."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and ddp._join_config.enable


def has_tensor_parallel_mark(module: nn.Module) -> bool:
    """Whether torch's `parallelize_module` or a `tp_plan` of transformers has been applied to the module."""
    return "_distribute_module_applied" in vars(module) or is_tp_plan_forward(vars(module).get("forward"))


def is_tp_plan_forward(forward: Any) -> bool:
    return getattr(forward, "__module__", None) == "transformers.distributed.tensor_parallel"


def stock_loss_function() -> Any:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss


def attention_name(config: Any) -> Any:
    return getattr(config, ATTENTION_NAME)


def attention_function(module: nn.Module, config: Any) -> Any:
    """Return the function that a transformers attention module calls under `config`."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    # Each model's file has its own eager attention.
    eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    name = attention_name(config)
    if hasattr(ALL_ATTENTION_FUNCTIONS, "get_interface"):
        return ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)
    return eager if name in (None, "eager") else ALL_ATTENTION_FUNCTIONS[name]


def aligns_causal_masks_top_left() -> bool:
    """Whether transformers' FlashAttention takes fewer queries than keys for the first tokens, and not the last."""
    from transformers.modeling_flash_attention_utils import flash_attn_supports_top_left_mask

    return bool(flash_attn_supports_top_left_mask())


def _captured(function: Any, name: str) -> Any:
    return inspect.getclosurevars(function).nonlocals.get(name) if inspect.isfunction(function) else None


def is_columnwise_hook(hook: Any) -> bool:
    """Whether it only lays out the logits of torch's `ColwiseParallel`."""
    if getattr(hook, "__module__", None) != "torch.distributed.tensor._api":
        return False
    lay_out = getattr(_captured(hook, "output_fn"), "func", None)
    return getattr(lay_out, "__qualname__", None) == "ColwiseParallel._prepare_output_fn"


def is_columnwise_forward(forward: Any) -> bool:
    """Whether it is transformers' column-wise wrapper, straight around a linear layer that gets whole rows."""
    if not is_tp_plan_forward(forward):
        return False
    style, wrapped = _captured(forward, "self"), _captured(forward, "original_forward")
    is_linear = getattr(wrapped, "__func__", None) is nn.Linear.forward
    return is_linear and type(style).__name__ == "ColwiseParallel" and style.input_layouts.is_replicate()


def build_without_weights(model_class: Any, config: Any) -> Any:
    """Return a transformers model whose modules a later `init_weights` does not skip."""
    model = model_class._from_config(config)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    return model


def load_image_text_processor(name: str) -> Any:
    """Return a model's processor. Without torchvision it lacks its part for videos, which nothing else needs."""
    import transformers

    try:
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except ImportError:
        stock = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(name))]
        if not hasattr(stock, "get_attributes"):
            raise
    lenient: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient.from_pretrained(name, video_processor=False)


def image_token_counts(processor: Any, height: int, width: int) -> tuple[int, int] | None:
    """Return an image's numbers of tokens and of patches or tiles, if the processor can tell them from its size."""
    if not hasattr(processor, "_get_num_multimodal_tokens"):
        return None
    counts = processor._get_num_multimodal_tokens(image_sizes=[(height, width)])
    return int(counts.num_image_tokens[0]), int(counts.num_image_patches[0])


def set_pixel_limits(image_processor: Any, min_pixels: int, max_pixels: int) -> None:
    """Older releases keep a second copy of these."""
    image_processor.size = type(image_processor.size)(shortest_edge=min_pixels, longest_edge=max_pixels)
    if getattr(image_processor, "max_pixels", None) is not None:
        image_processor.min_pixels, image_processor.max_pixels = min_pixels, max_pixels


def audio_length_rule(module: nn.Module) -> Callable[[Tensor], Any] | None:
    """Return the function from an audio encoder's input lengths to its output lengths, if the module has one."""
    return getattr(module, "_get_feat_extract_output_lengths", None)


def lower_right_causal_bias(queries: int, keys: int) -> Tensor:
    """Return torch's `causal_lower_right`, without the unused [2, queries, keys] floats that its constructor takes."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # This imports the compiler, which is slow.

    bias: Any = torch.empty(0).as_subclass(CausalBias)
    bias.variant, bias.seq_len_q, bias.seq_len_kv = CausalVariant.LOWER_RIGHT, queries, keys
    return bias


def transformers_release() -> str:
    import transformers

    return f"transformers {transformers.__version__}"


def base_model_of(model: Any) -> Any:
    """In 4.57, some multimodal models name themselves as their base model, though they have one."""
    inner = getattr(model, "model", None)
    return inner if model.base_model_prefix == "" and hasattr(inner, "base_model_prefix") else model.base_model


def makes_loss_in_forward(stock_class: Any) -> bool:
    """Whether it is the multimodal Gemma 3 of a release whose `forward` has the cross-entropy written out."""
    forward = inspect.unwrap(stock_class.forward)
    is_gemma3 = getattr(forward, "__qualname__", None) == "Gemma3ForConditionalGeneration.forward"
    return is_gemma3 and "loss_function" not in forward.__code__.co_names


def takes_return_dict(method: Callable[..., Any]) -> bool:
    """In 4.57, a stock `get_*_features` hands unknown keywords to its encoder, which the model's own call does not."""
    is_bare = getattr(method, "__module__", "").startswith("transformers.") and not hasattr(method, "__wrapped__")
    if is_bare and not names_its_outputs(method):
        return False
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == "return_dict" or each.kind is each.VAR_KEYWORD for each in parameters)


def names_its_outputs(method: Any) -> bool:
    """Whether a model's `get_*_features`, and so its encoder, returns a `ModelOutput`. In 4.57 they return tensors."""
    name = getattr(method, "__name__", "")  # A family may name a module.
    stocks = (vars(kind).get(name) for kind in type(getattr(method, "__self__", None)).__mro__)
    stock: Any = next((each for each in stocks if getattr(each, "__module__", "").startswith("transformers.")), method)
    return "Output" in str(inspect.signature(stock).return_annotation)


_source_of: Callable[[Any], str] = cache(inspect.getsource)


def _stock_source(module: nn.Module) -> str:
    """Return the source of the module's nearest class in transformers, for what no signature shows."""
    stock = next((each for each in type(module).__mro__ if each.__module__.startswith("transformers.models.")), None)
    return "" if stock is None else _source_of(stock)


def omni3_attends_across_clips(audio_config: Any) -> bool:
    """Older releases of Qwen3-Omni's audio encoder never call the method that makes their mask."""
    from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeAudioEncoder

    is_unused = _source_of(Qwen3OmniMoeAudioEncoder).count("_prepare_attention_mask") == 1
    return is_unused and "flash" not in (attention_name(audio_config) or "")


def makes_no_cache_in_training(decoder: nn.Module) -> bool:
    """Gemma's decoders ignore `use_cache` in 4.57, and so they always keep packed documents apart."""
    return decoder.training and "past_key_values is None and not self.training" in _stock_source(decoder)


def takes_time_for_text_positions(decoder: nn.Module) -> bool:
    """Whether attention looks for documents in M-RoPE's first axis, as Qwen3's does up to 5.2."""
    return _stock_source(decoder).count("text_position_ids = position_ids[0]") > 1


def records_layers_from_outside(model: nn.Module, decoder: nn.Module) -> bool:
    """Whether the model reads `hidden_states` off the decoder's layers, as Qwen3-VL does in 4.57."""
    outer = {model, base_model_of(model)} - {decoder}
    return any("@check_model_inputs" in _stock_source(each) for each in outer)


def rope_parameters(config: Any) -> dict[str, Any]:
    """Return them in the form of 5.x."""
    if (given := getattr(config, "rope_parameters", None)) or not (given := getattr(config, "rope_scaling", None)):
        return given or {}
    original = getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return {"rope_type": given.get("type", "default"), **given, "original_max_position_embeddings": original}


@cache
def rope_reads_token_types() -> bool:
    """Whether M-RoPE finds the images by `mm_token_type_ids`. Up to 5.2 it reads `input_ids`."""
    spec: Any = importlib.util.find_spec("transformers.models.qwen2_vl.modeling_qwen2_vl")
    return "mm_token_type_ids" in (spec.loader.get_source(spec.name) or "")


def hook_before_checkpointing(layer: Any, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Register a forward pre-hook with keywords whose results, and not the hook itself, are used in recomputation.

    Older releases checkpoint a layer's whole `__call__`, which would run again after the hook has been removed.
    """
    stock: Any = vars(layer).get("_gradient_checkpointing_func")
    wraps_call = stock is not None and type(layer).__call__ is not nn.Module.__call__
    if not (wraps_call and layer.gradient_checkpointing and layer.training):
        return layer.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def checkpoint(call: "partial[Any]", *args: Any) -> Any:
        args, kwargs = hook(layer, args, call.keywords)
        return stock(partial(call.func, **kwargs), *args)

    return Override(layer, "_gradient_checkpointing_func", checkpoint)


def fixed_loss_divisor(trainer: Any) -> str | None:
    """The attribute by which the trainer divides each loss whatever `loss_is_scaled_for_ga` says, if there is one.

    This reads the method, since a subclass may bring an older release's `training_step` to a newer one.
    """
    steps = (inspect.unwrap(vars(kind).get("training_step", len)) for kind in type(trainer).__mro__)
    names = (step.__code__.co_names for step in steps if inspect.isfunction(step))
    read = next((each for each in names if "compute_loss" in each), ())
    divisors = (name for name in (ACCUMULATION_STEPS, "gradient_accumulation_steps") if name in read)
    return None if "loss_is_scaled_for_ga" in read else next(divisors, None)


@cache
def trainer_counts_first_labels() -> bool:
    """Whether Trainer's count includes each row's first label, which no token predicts, and ignores `shift_labels`.

    This reads the source, because importing Trainer takes seconds and the caller may never use one.
    """
    spec: Any = importlib.util.find_spec("transformers.trainer")
    source = spec.loader.get_source(spec.name)
    return source is None or "_loss_shifts_labels" not in source
