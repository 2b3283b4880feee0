"""Making every rank call the vision encoder equally often, whatever its own batch holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pymmperf.balance.encoder import balanced
from pymmperf.comm import SizeExchange
from pymmperf.integrations.transformers import qwen2_5_vl
from pymmperf.ops.checks import check_tensor


@contextmanager
def equal_encoder_calls(model: Any, inputs: dict[str, Any], exchange: SizeExchange) -> Iterator[None]:
    """Balance the encoder for one forward pass on `inputs`, adding empty calls where this rank has too few.

    Images and videos go through one encoder in one format, so only the number of calls has to agree.
    """
    encoder, embedding = qwen2_5_vl.vision_encoder(model), model.get_input_embeddings()
    description = qwen2_5_vl.describe_vision_encoder(model.config.vision_config)
    missing = _take_census(encoder, inputs, exchange)

    def add_empty_calls(embeddings: Tensor) -> Tensor:
        nonlocal missing
        while missing:
            missing -= 1
            patches = embeddings.new_empty(0, description.patch_width, dtype=encoder.dtype)
            grid = embeddings.new_empty(0, 3, dtype=torch.int64)
            output = encoder(patches, **{description.grid_argument: grid}, return_dict=True)
            # The sum of no rows is 0, but it brings this rank into the call's backward pass.
            embeddings = embeddings + getattr(output, description.output_field).sum().to(embeddings)
        return embeddings

    with balanced(encoder, description, exchange), ExitStack() as hooks:
        # Right after the embedding, where other ranks make their real calls: FSDP2 needs one order of modules.
        if inputs.get("inputs_embeds") is not None:
            inputs["inputs_embeds"] = add_empty_calls(inputs["inputs_embeds"])
        else:
            # Even with nothing missing: compiled code does not notice a hook that comes and goes.
            hook = torch.compiler.disable(lambda _module, _args, output: add_empty_calls(output))
            hooks.enter_context(embedding.register_forward_hook(hook))
        yield


def _take_census(encoder: Any, inputs: dict[str, Any], exchange: SizeExchange) -> int:
    """How many more calls than this rank the busiest rank makes."""

    def count_calls() -> list[int]:
        if inputs.get("input_ids") is None and inputs.get("inputs_embeds") is None:
            raise ValueError("the batch has neither input_ids nor inputs_embeds")
        calls = 0
        for pixels, grid in qwen2_5_vl.VISION_INPUTS:
            if inputs.get(pixels) is None:
                continue
            check_tensor(pixels, inputs[pixels])
            if inputs[pixels].numel() == 0:
                inputs[pixels] = inputs[grid] = None  # The stock model refuses an empty batch of images.
            elif inputs.get("mm_encoder_outputs") is not None:
                raise ValueError(f"the batch has both {pixels} and mm_encoder_outputs")
            else:
                calls += 1
        # DDP waits for every trainable parameter's gradient, even in a step with no images anywhere.
        return [calls, any(parameter.requires_grad for parameter in encoder.parameters())]

    device = next(
        (value.device for value in map(inputs.get, ("input_ids", "inputs_embeds")) if value is not None), None
    )
    reports = exchange.gather(count_calls, device or encoder.device)
    return int(max(report.max() for report in reports) - reports[exchange.group.rank()][0])
