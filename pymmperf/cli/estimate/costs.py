"""The multiply-adds and the activations of a forward and backward pass, for one way of training a model."""

from typing import Literal, NamedTuple

import numpy as np
import torch

from pymmperf.balance.costs import FloatArray
from pymmperf.balance.tokens.attention import Kernel
from pymmperf.cli.estimate.model import Model, Stack
from pymmperf.ops.checks import IntArray
from pymmperf.ops.cross_entropy import default_workspace_bytes


class Training(NamedTuple):
    trains: Literal["all", "decoder", "lora"]
    checkpointing: bool
    kernel: Kernel
    dtype: torch.dtype
    is_cpu: bool


class Costs:
    """A product with trained weights runs three times. Attention's backward pass takes 2.5 times its forward pass."""

    def __init__(self, model: Model, training: Training) -> None:
        self.model, self.training, again = model, training, int(training.checkpointing)
        self.head_products = 2 if training.trains == "lora" else 3
        self._attention = 3.5 + again
        self._encoder_products = 3 + again if training.trains == "all" else 1
        self._encoder_attention = self._attention if training.trains == "all" else 1
        self.per_token = (self.head_products + again) * model.decoder.weights
        """In the decoder, attention aside."""

    def of_items(self, patches: IntArray, features: FloatArray) -> FloatArray:
        """Return the encoder's work for each tile or image."""
        if (encoder := self.model.encoder) is None:
            return np.zeros(0)
        trains = self.training.trains
        per_patch = self._encoder_products * encoder.blocks.weights + (2 if trains == "all" else 1) * encoder.embedding
        per_feature = {"all": 3, "decoder": 2, "lora": 1}[trains] * encoder.projector
        return (
            patches * per_patch + features * per_feature + self._encoder_attention * encoder.attention(patches).numpy()
        )

    def of_beginnings(self, lengths: IntArray) -> FloatArray:
        """Return the decoder's work for the first `lengths` tokens of documents."""
        work = self.per_token * lengths.astype(np.float64)
        for window, per_pair in self.model.attention.items():
            keys = np.minimum(lengths, window or np.inf)
            work = work + self._attention * per_pair * keys * (lengths - (keys - 1) / 2)
        return work

    def of_masked_pairs(self, pairs: FloatArray) -> FloatArray:
        """Under a mask, SDPA computes every pair of a query and a key."""
        return self._attention * sum(self.model.attention.values()) * pairs

    def encoder_bytes(self, patches: FloatArray) -> FloatArray:
        encoder = self.model.encoder
        return patches * (self._saved(encoder.blocks) if encoder and self.training.trains == "all" else 0)

    def decoder_bytes(self, tokens: FloatArray) -> FloatArray:
        return tokens * self._saved(self.model.decoder)

    def logit_bytes(self, tokens: FloatArray) -> FloatArray:
        """The logits, their fp32 log-softmax, and the fp32 gradients of both."""
        return tokens * self.model.vocabulary * (self.training.dtype.itemsize + 12)

    def fused_bytes(self, labels: FloatArray, by_token: bool = False) -> FloatArray:
        """One chunk of logits. Several chunks of a summed loss add a 16-bit head's gradient up in fp32."""
        size = self.training.dtype.itemsize
        budget = default_workspace_bytes(torch.device("cpu" if self.training.is_cpu else "cuda"))
        logits, has_sum = labels * self.model.vocabulary * size, size < 4 and self.head_products == 3 and not by_token
        return np.where(logits > budget, budget + 4 * self.model.head * has_sum, logits)

    def _saved(self, stack: Stack) -> float:
        values = stack.depth * stack.width + stack.saved / stack.depth if self.training.checkpointing else stack.saved
        return values * self.training.dtype.itemsize
