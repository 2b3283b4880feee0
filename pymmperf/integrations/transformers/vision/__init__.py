"""The encoders' part of `balance_tokens`: stock encoders run on pieces of images, with planned attention."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pymmperf._utils.eager import profiled, run_eagerly
from pymmperf._utils.overrides import Override, forward_like
from pymmperf._utils.tree import map_tensors
from pymmperf._utils.upload import upload
from pymmperf._utils.versions import base_model_of
from pymmperf.balance.encoder.arguments import Arguments, Parameters, innermost_module
from pymmperf.balance.encoder.piece_call import KEYWORD, Cutting, Pieces
from pymmperf.balance.encoder.pieces import Runs, Share
from pymmperf.integrations.transformers.family import ModelFamily, Tower, resolve
from pymmperf.integrations.transformers.tokens import WORK_PER_BYTE, kernel_of
from pymmperf.integrations.transformers.vision import attention
from pymmperf.integrations.transformers.vision.adapter import Adapter
from pymmperf.integrations.transformers.vision.embedding import embed_in_two_parts, use_products
from pymmperf.integrations.transformers.vision.host import HostBatch
from pymmperf.integrations.transformers.vision.indices import Permutation
from pymmperf.integrations.transformers.vision.pixtral import PixtralAdapter
from pymmperf.integrations.transformers.vision.qwen import QwenAdapter

_ADAPTERS: dict[str, type[Adapter]] = {
    "PixtralVisionModel": PixtralAdapter,
    **dict.fromkeys(
        [
            *("Qwen2VisionTransformerPretrainedModel", "Qwen2_5_VisionTransformerPretrainedModel"),
            *("Qwen3VLVisionModel", "Qwen3VLMoeVisionModel", "Qwen3_5VisionModel", "Qwen3_5MoeVisionModel"),
            *("Qwen2_5OmniVisionEncoder", "Qwen3OmniMoeVisionEncoder", "Glm4vVisionModel", "Glm4vMoeVisionModel"),
        ],
        QwenAdapter,
    ),
}


def _stock_name(module: nn.Module) -> str | None:
    """FSDP2 and users make subclasses."""
    return next(
        (each.__name__ for each in type(module).__mro__ if each.__module__.startswith("transformers.models.")), None
    )


def _stock_encoders(wrapped: nn.Module) -> list[nn.Module]:
    """Look through wrappers. peft's for `modules_to_save` holds two copies."""
    if (name := _stock_name(wrapped)) is not None:
        return [wrapped] if name in _ADAPTERS else []
    return [found for child in wrapped.children() for found in _stock_encoders(child)]


def _adapter(encoder: nn.Module) -> Adapter:
    return _ADAPTERS[_stock_name(encoder) or ""](encoder)


class PackedEncoders:
    """The towers of a model that can run on pieces. It lasts as long as the patch, and can be pickled with it."""

    def __init__(self, model: Any, family: ModelFamily) -> None:
        self.cuttings: dict[str, Cutting] = {}
        """By the encoder's path."""
        self.skipped: str | None = None
        """Why an encoder of a known class runs as the stock one does."""
        for tower in family.towers:
            for adapter in map(_adapter, _stock_encoders(resolve(model, tower.encoder))[:1]):
                if (reason := _why_not_packed(adapter, tower)) is None:
                    self.cuttings[tower.encoder] = Cutting(adapter.geometry(), adapter.feature_width(), WORK_PER_BYTE)
                else:
                    self.skipped = f"{tower.encoder} {reason}"

    def route(self, model: Any) -> list[Override]:
        """Install what must stay between calls, because checkpointing repeats blocks and encoders in backward."""
        overrides = []
        for encoder in (each for path in self.cuttings for each in _stock_encoders(resolve(model, path))):
            forward = forward_like(partial(_forward, encoder, vars(encoder).get("forward")), encoder.forward)
            overrides += [Override(encoder, "forward", forward), *attention.route(_adapter(encoder).attentions())]
        return overrides

    def enter(self, stack: ExitStack, model: Any, batch: HostBatch) -> None:
        """For one training call: an encoder whose items are not shared gets all of its own as pieces."""
        for path in self.cuttings:
            wrapped = resolve(model, path)
            stack.enter_context(Override(wrapped, "forward", partial(_forward_alone, wrapped, wrapped.forward)))
        for owner in {model, innermost_module(base_model_of(model))} if self.cuttings else ():
            batch.enter(stack, owner)


def _why_not_packed(adapter: Adapter, tower: Tower) -> str | None:
    if kernel_of(adapter.encoder.config) is None:
        return "uses attention other than SDPA, eager or FlashAttention"
    if not adapter.fits(tower.spec):
        return "is described to have other inputs or outputs than in the built-in families"
    if not adapter.is_known() or not all(attention.is_routable(each) for each, _ in adapter.attentions()):
        return "has a forward that pymmperf does not know, from this release of transformers or from another patch"
    return None


def _forward(encoder: nn.Module, earlier: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """The class's `forward` is looked up at each call, since kernel libraries replace it after the model is made."""
    stock = earlier or partial(type(encoder).forward, encoder)
    if (pieces := kwargs.pop(KEYWORD, None)) is None:
        return stock(*args, **kwargs)
    with ExitStack() as stack:
        arguments, plan = _prepare(stack, encoder, pieces, args, kwargs, torch.compiler.is_compiling())
        output = stock(*arguments.args, **arguments.kwargs)
    if not plan.was_used:  # The blocks would have attended across images.
        raise RuntimeError(
            f"a block of {type(encoder).__name__} drops its keywords; call patch_model without balance_tokens"
        )
    return output


@run_eagerly
def _prepare(
    stack: ExitStack, encoder: nn.Module, pieces: Pieces, args: Any, kwargs: dict[str, Any], is_compiled: bool
) -> tuple[Arguments, attention.AttentionPlan]:
    adapter, arguments = _adapter(encoder), _arguments(encoder, args, kwargs)
    with profiled("encoder.indices"):
        plan = attention.AttentionPlan(pieces, encoder.config)
        use_products(stack, adapter.convolutions())
        embed_in_two_parts(stack, adapter.embedding(), pieces.arriving)
        order = (torch.from_numpy if is_compiled else Permutation.of)(plan.attention.order)
        adapter.prepare(stack, arguments, pieces.share, order)
    adapter.give_to_blocks(stack, arguments, attention.KEYWORD, plan)
    pieces.is_taken = True
    return arguments, plan


def _arguments(encoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments:
    return Arguments(Parameters(_adapter(encoder).arguments, {}), args, kwargs)


def _forward_alone(wrapped: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (is_shared := KEYWORD in kwargs):
        arguments = _as_pieces(wrapped, args, kwargs)
        args, kwargs = tuple(arguments.args), arguments.kwargs
    output, pieces = forward(*args, **kwargs), kwargs.get(KEYWORD)
    if pieces is not None and not pieces.is_taken:
        raise RuntimeError(f"the forward of {type(wrapped).__name__} has been replaced; call patch_model again")
    if is_shared or pieces is None or pieces.share.geometry.window is None or not isinstance(output, Mapping):
        return output
    # The blocks have seen the windows in another order than the stock one.
    return map_tensors(output, lambda path, x: x if path[0] == "pooler_output" else None)


@run_eagerly
def _as_pieces(wrapped: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments:
    """A call that only the stock code can answer, or that it will refuse in its own words, gets no pieces."""
    encoder = _stock_encoders(wrapped)[0]
    adapter, arguments = _adapter(encoder), _arguments(encoder, args, kwargs)
    if kwargs.get("output_attentions") or (shapes := adapter.take_images(arguments)) is None:
        pixels, grid = arguments.get(adapter.arguments[0]), arguments.get("grid_thw")
        if isinstance(pixels, Tensor) and isinstance(grid, Tensor):  # `HostBatch` has put it on the host.
            arguments.set("grid_thw", upload(grid, pixels.device))
        return arguments
    runs = Runs.whole(shapes, np.zeros(len(shapes), dtype=np.int64))
    arguments.set(KEYWORD, Pieces(Share(adapter.geometry(), shapes, runs)))
    return arguments
