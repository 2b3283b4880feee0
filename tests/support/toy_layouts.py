"""The toy model with a layout for each module."""

import torch.distributed as dist

from pymmperf import ModuleLayouts
from tests.support.toy_model import AUDIO_SPEC, IMAGE_SPEC, Model

NAMES = ("image_encoder", "audio_encoder", "text_decoder")


def laid_out(*sizes, model=None, **options):
    model, layouts = model or Model(), ModuleLayouts(dict(zip(NAMES, sizes, strict=True)), **options)
    model.images = layouts.attach("image_encoder", model.image_encoder, IMAGE_SPEC)
    model.audio = layouts.attach("audio_encoder", model.audio_encoder, AUDIO_SPEC)
    return model, layouts


def modules_and_layouts(model, layouts):
    return zip((model.image_encoder, model.audio_encoder, model.decoder), map(layouts.get, NAMES), strict=True)


def average_gradients(module, group):
    for parameter in module.parameters():
        local = parameter.grad.to_local() if hasattr(parameter.grad, "to_local") else parameter.grad
        dist.all_reduce(local.div_(group.size()), group=group)
