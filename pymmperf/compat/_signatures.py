"""Whether one of our functions or classes can replace the host's."""

import inspect
from typing import Any

import torch

# Parameters whose defaults in the originals fail or lose gradients, so that ours differ on purpose.
_CORRECTED_DEFAULTS = {"require_grad", "max_batch_capacity", "reduction"}


def mismatch(theirs: Any, ours: Any) -> str | None:
    """Why `ours` cannot take every call that `theirs` takes; None if it can."""
    if not inspect.isclass(theirs):
        return _function_mismatch(theirs, ours)
    if issubclass(theirs, torch.autograd.Function):
        has_context = theirs.setup_context is torch.autograd.Function.setup_context
        return _function_mismatch(theirs.forward, ours.apply, skipped=int(has_context))
    for name, method in vars(theirs).items():
        if inspect.isroutine(method) and (name == "__init__" or not name.startswith("_")):
            if not hasattr(ours, name):
                return f"it has a method {name} that is not known"
            if why := _function_mismatch(getattr(theirs, name), getattr(ours, name)):
                return f"{name}: {why}"
    return None


def _function_mismatch(theirs: Any, ours: Any, skipped: int = 0) -> str | None:
    try:
        signature = inspect.signature(theirs)
    except (TypeError, ValueError):
        return "it has no signature"
    accepted = list(inspect.signature(ours).parameters.values())
    for position, wanted in enumerate(list(signature.parameters.values())[skipped:]):
        if wanted.kind in (wanted.VAR_POSITIONAL, wanted.VAR_KEYWORD):
            fits = any(each.kind is wanted.kind for each in accepted)
        else:
            places = accepted if wanted.kind is wanted.KEYWORD_ONLY else accepted[position : position + 1]
            fits = any(_can_replace(each, wanted) for each in places)
        if not fits:
            return f"its signature {signature} is not known"
    given = set(signature.parameters)
    if any(
        each.default is each.empty and not each.kind.name.startswith("VAR_")
        for each in accepted
        if each.name not in given
    ):
        return f"its signature {signature} is not known"
    return None


def _can_replace(ours: inspect.Parameter, theirs: inspect.Parameter) -> bool:
    same_default = (
        theirs.default is theirs.empty or theirs.name in _CORRECTED_DEFAULTS or ours.default == theirs.default
    )
    return (
        ours.name == theirs.name and same_default and (ours.kind is not ours.KEYWORD_ONLY or ours.kind is theirs.kind)
    )
