"""Making every rank call the vision encoder equally often, whatever its own batch holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf._overrides import Override
from pymmperf.balance.encoder.arguments import Parameters
from pymmperf.balance.encoder.placement import Placement
from pymmperf.balance.encoder.runner import Runner
from pymmperf.comm import SizeExchange
from pymmperf.integrations.transformers import qwen2_5_vl
from pymmperf.integrations.transformers.fused_loss import has_stock_loss
from pymmperf.ops.checks import check_tensor


class Census:
    """Images and videos go through one encoder in one format, so only the number of calls has to agree."""

    def __init__(self, model: Any, group: dist.ProcessGroup) -> None:
        self._exchange = SizeExchange(group)
        spec = qwen2_5_vl.describe_vision_encoder(model.config.vision_config)
        self.runner = Runner("the vision encoder", spec, Placement.data_parallel(group))

    @contextmanager
    def equal_encoder_calls(self, model: Any, inputs: dict[str, Any]) -> Iterator[None]:
        """Balance the encoder for one forward pass on `inputs`, adding empty calls where this rank has too few."""
        encoder, embedding = qwen2_5_vl.vision_encoder(model), model.get_input_embeddings()
        missing = self._missing_calls(model, inputs)

        def add_empty_calls(embeddings: Tensor) -> Tensor:
            nonlocal missing
            while missing:
                missing -= 1
                patches = embeddings.new_empty(
                    0, qwen2_5_vl.patch_width(model.config.vision_config), dtype=encoder.dtype
                )
                output = encoder(patches, grid_thw=embeddings.new_empty(0, 3, dtype=torch.int64), return_dict=True)
                # The sum of no rows is 0, but it brings this rank into the call's backward pass.
                embeddings = embeddings + output.pooler_output.sum().to(embeddings)
            return embeddings

        with ExitStack() as call:
            forward = partial(self.runner.run, encoder, encoder.forward, Parameters(("hidden_states", "grid_thw"), {}))
            call.enter_context(Override(encoder, "forward", forward))
            # Right after the embedding, where other ranks make their real calls: FSDP2 needs one order of modules.
            if inputs.get("inputs_embeds") is not None:
                inputs["inputs_embeds"] = add_empty_calls(inputs["inputs_embeds"])
            else:
                # Even with nothing missing: compiled code does not notice a hook that comes and goes.
                hook = torch.compiler.disable(lambda _module, _args, output: add_empty_calls(output))
                call.enter_context(embedding.register_forward_hook(hook))
            yield

    def _missing_calls(self, model: Any, inputs: dict[str, Any]) -> int:
        """How many more calls than this rank the busiest rank makes. A bad batch on one rank raises on all."""

        def report() -> list[int]:
            _check_text(model, inputs)
            # DDP waits for every trainable parameter's gradient, even in a step with no images anywhere.
            least_calls = any(parameter.requires_grad for parameter in qwen2_5_vl.vision_encoder(model).parameters())
            return [_count_calls(model, inputs), least_calls]

        reports = self._exchange.gather(report)
        return int(max(report.max() for report in reports) - reports[self._exchange.group.rank()][0])


def _check_text(model: Any, inputs: dict[str, Any]) -> None:
    name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
    check_tensor(name, inputs.get(name))
    if inputs.get("labels") is None or inputs.get("shift_labels") is not None or not has_stock_loss(model):
        return
    labels, vocabulary = inputs["labels"], model.config.text_config.vocab_size
    check_tensor("labels", labels)
    if inputs.get("logits_to_keep") is None and labels.numel() != inputs[name].shape[:2].numel():
        raise ValueError(f"labels has shape {list(labels.shape)}, but {name} has shape {list(inputs[name].shape)}")
    targets = labels[..., 1:]
    outside = targets[(targets != inputs.get("ignore_index", -100)) & ((targets < 0) | (targets >= vocabulary))]
    if len(outside):
        raise IndexError(f"labels holds {int(outside[0])}, which is outside the vocabulary [0, {vocabulary})")


def _count_calls(model: Any, inputs: dict[str, Any]) -> int:
    """Also flattens the pixels in `inputs`, and removes empty ones, which the stock model refuses."""
    calls = 0
    for pixels, grid, token in qwen2_5_vl.VISION_INPUTS:
        if inputs.get(pixels) is None:
            continue
        check_tensor(pixels, inputs[pixels])
        if inputs.get("mm_encoder_outputs") is not None:
            raise ValueError(f"the batch has both {pixels} and mm_encoder_outputs")
        features = patches = 0
        if inputs[pixels].numel() > 0 or inputs.get(grid) is not None:
            check_tensor(grid, inputs.get(grid))
            patches = int(inputs[grid].prod(-1).sum()) if inputs[grid].numel() else 0
            features = patches // model.config.vision_config.spatial_merge_size**2
        if inputs.get("input_ids") is not None:
            places = int((inputs["input_ids"] == getattr(model.config, token)).sum())
            if places != features:
                raise ValueError(f"input_ids has {places} places for {pixels}, but {grid} describes {features}")
        if inputs[pixels].numel() == 0 and features == 0:
            inputs[pixels] = inputs[grid] = None
            continue
        expected = [patches, qwen2_5_vl.patch_width(model.config.vision_config)]
        if inputs[pixels].numel() != expected[0] * expected[1]:
            raise ValueError(f"{pixels} has shape {list(inputs[pixels].shape)}, but {grid} describes {expected}")
        inputs[pixels] = inputs[pixels].reshape(expected)
        calls += 1
    return calls
