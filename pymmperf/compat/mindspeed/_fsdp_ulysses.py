"""Making the host's vision encoders fit for balancing when Ulysses shards them.

The host's model files keep the lengths of the encoder's latest call in global variables. Both the encoder and the
decoder read those, but after balancing the two no longer work on the same images.
"""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from pymmperf._utils.overrides import forward_like
from pymmperf._utils.tree import tensors_in
from pymmperf.compat.mindspeed import communications


def remember_lengths(encoder: nn.Module) -> None:
    """Give each call its own lengths again in the backward pass, where checkpointed blocks read them."""
    host, stock = sys.modules[type(encoder).__module__], encoder.forward

    def encode(*args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        frames = host.get_seq_len("per_visual")

        def restore(_gradient: Tensor) -> None:
            host.set_seq_len("per_visual", frames)
            host.set_seq_len("visual", int(frames.sum()))

        for _, features in tensors_in(output):
            if features.requires_grad:
                features.register_hook(restore)
        return output

    encoder.forward = forward_like(encode, stock)


def join_deepstack(encoder: nn.Module, decoder: Any, group: dist.ProcessGroup) -> None:
    """The encoder leaves its deepstack features in shards, which cut across images.

    So they are gathered before they return to their owners, and sharded again for the decoder.
    """
    host, stock, stock_add = sys.modules[type(decoder).__module__], encoder.forward, decoder._deepstack_process

    def encode(*args: Any, **kwargs: Any) -> Any:
        features, shards = stock(*args, **kwargs)
        sizes = communications.cal_split_sizes(len(features), group.size())
        gather = communications.gather_forward_split_backward
        return features, [gather(x, group, 0, grad_scale="up", gather_sizes=sizes) for x in shards]

    def add(hidden_states: Tensor, visual_pos_masks: Tensor, visual_embeds: Tensor) -> Any:
        host.set_seq_len("visual", len(visual_embeds))  # The decoder works out the shards' sizes from this.
        sizes = communications.cal_split_sizes(len(visual_embeds), group.size())
        split = communications.split_forward_gather_backward
        return stock_add(
            hidden_states, visual_pos_masks, split(visual_embeds, group, 0, grad_scale="down", split_sizes=sizes)
        )

    encoder.forward, decoder._deepstack_process = forward_like(encode, stock), add
