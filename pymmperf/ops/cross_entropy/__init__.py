"""The LM head and its cross-entropy as one op that never holds the full logits. `pymmperf.loss` is its front."""

import torch

DEFAULT_WORKSPACE_BYTES = 256 << 20
# Each chunk reads and rewrites the head's fp32 gradient, which takes an accelerator as long as the products of
# a few hundred tokens. This allows chunks of 4,096 tokens at a vocabulary of 152k.
ACCELERATOR_WORKSPACE_BYTES = 2 << 30


def default_workspace_bytes(device: torch.device) -> int:
    return ACCELERATOR_WORKSPACE_BYTES if device.type in ("cuda", "npu") else DEFAULT_WORKSPACE_BYTES
