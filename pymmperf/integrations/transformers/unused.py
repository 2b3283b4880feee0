"""Finding the parameters of a tower that a forward pass leaves without a gradient, for which DDP would wait."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf.integrations.transformers.family import Tower, resolve
from pymmperf.ops.cross_entropy.arguments import is_dtensor


def parameters_of(model: nn.Module, tower: Tower) -> list[Tensor]:
    """Those of the encoder and the projector, and any that `features` adds, such as a separator of rows."""
    owner = tower.features.rpartition(".")[0]
    parameters = list((resolve(model, owner) if owner else model).parameters(recurse=False))
    for path in filter(None, (tower.encoder, tower.projector)):
        parameters += resolve(model, path).parameters()
    return parameters


def is_sharded(parameter: Tensor) -> bool:
    """Neither FSDP2 nor ZeRO-3 waits for the gradient of a parameter that it has sharded."""
    return is_dtensor(parameter) or versions.is_zero3_parameter(parameter)


def find_unused(model: nn.Module, parameters: list[Tensor], results: Iterable[Tensor]) -> list[int]:
    """Return the indices of the trainable parameters that the autograd graph of `results` does not reach."""
    if any(map(versions.is_fsdp1_wrapper, model.modules())):  # Its graph holds flat copies of the parameters.
        return []
    nodes: list[Any] = [x.grad_fn for x in results]
    seen, used = {None}, set()
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        nodes += [each for each, _ in node.next_functions]
        if hasattr(node, "variable"):
            used.add(id(node.variable))
        elif (function := getattr(node, "run_function", None)) is not None:
            # Reentrant checkpointing hides a module's graph, and DDP refuses a second gradient for its parameters.
            bound = getattr(getattr(function, "func", function), "__self__", function), *getattr(function, "args", ())
            if (module := next((each for each in bound if isinstance(each, nn.Module)), None)) is None:
                return []
            used.update(map(id, module.parameters()))
    return [index for index, p in enumerate(parameters) if p.requires_grad and id(p) not in used]
