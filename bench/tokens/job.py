"""Qwen2.5-VL in miniature, and a long-tailed mix of samples for it. The demo trains on this job too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from pymmperf.cli.patches import PatchGrid

PAD, IMAGE, FIRST_WORD = 0, 1, 2
MAX_IMAGE_TOKENS = 512
# A row of pixels is then about as wide as the encoder, as in the real models.
PATCH_SIZE = 5
_PATCH_WIDTH = 3 * 2 * PATCH_SIZE**2
_WORDS = 1024


class Widths(NamedTuple):
    heads: int
    key_value_heads: int
    mlp: int
    vocabulary: int
    encoder_heads: int
    encoder_mlp: int


# In the real 3B model an image token costs the encoder 0.92 of what it costs the decoder, and the head costs a ninth
# of the decoder. In the 7B model they are 0.39 and a twelfth.
MODELS = {
    "3B": Widths(heads=8, key_value_heads=2, mlp=1376, vocabulary=2048, encoder_heads=4, encoder_mlp=432),
    "7B": Widths(heads=7, key_value_heads=1, mlp=1184, vocabulary=1344, encoder_heads=2, encoder_mlp=216),
}


def make_model(name: str = "3B") -> Qwen2_5_VLForConditionalGeneration:
    widths = MODELS[name]
    config = Qwen2_5_VLConfig(
        text_config={
            "vocab_size": widths.vocabulary,
            "hidden_size": 32 * widths.heads,
            "intermediate_size": widths.mlp,
            "num_hidden_layers": 4,
            "num_attention_heads": widths.heads,
            "num_key_value_heads": widths.key_value_heads,
            "use_cache": False,
            "bos_token_id": None,
            "eos_token_id": None,
            # As the real model's config has them, which every release reads.
            "rope_theta": 1e6,
            "rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]},
        },
        vision_config={
            "depth": 4,
            "hidden_size": 40 * widths.encoder_heads,
            "intermediate_size": widths.encoder_mlp,
            "num_heads": widths.encoder_heads,
            "out_hidden_size": 32 * widths.heads,
            "patch_size": PATCH_SIZE,
            "window_size": 8 * PATCH_SIZE,
            "fullatt_block_indexes": [3],
        },
        image_token_id=IMAGE,
    )
    torch.manual_seed(0)
    return Qwen2_5_VLForConditionalGeneration(config).train()


class Sample(NamedTuple):
    """Images, each after one token of text, then a question and an answer. Only the answer has labels."""

    seed: int
    images: tuple[tuple[int, int], ...]
    """Each one's height and width in tokens."""
    question: int
    answer: int

    @property
    def length(self) -> int:
        return sum(1 + height * width for height, width in self.images) + self.question + self.answer


Step = list[list[Sample]]
"""The micro-batch of each rank."""


def draw_samples(count: int, image_sizes: np.ndarray) -> list[Sample]:
    """Four in five have an image with half the sides of one of `image_sizes`. Questions and answers are log-normal."""
    cells = PatchGrid(max_cells=MAX_IMAGE_TOKENS).cells(image_sizes / 2)
    samples = []
    for seed in range(count):
        random = np.random.default_rng([0, seed])
        width, height = random.choice(cells).tolist()
        question, answer = np.ceil(random.lognormal(np.log([15, 30]), 1)).astype(int).tolist()
        samples.append(Sample(seed, ((height, width),) if random.random() < 0.8 else (), question, answer))
    return samples


def in_steps(batches: Sequence[list[Sample]], ranks: int) -> list[Step]:
    """Consecutive micro-batches go to consecutive ranks. An incomplete last step is dropped."""
    return [list(batches[start : start + ranks]) for start in range(0, len(batches) - ranks + 1, ranks)]


def as_drawn(samples: Sequence[Sample], ranks: int, micro_batch: int) -> list[Step]:
    starts = range(0, len(samples) - micro_batch + 1, micro_batch)
    return in_steps([list(samples[start : start + micro_batch]) for start in starts], ranks)


def may_skip_encoder(steps: Sequence[Step]) -> bool:
    """A micro-batch without images leaves the stock encoder unused, and DDP must then be told to look for that."""
    return any(not any(sample.images for sample in batch) for step in steps for batch in step)


def collate(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """A batch that is padded on the right, as the model's own processor makes it."""
    rows, labels, pixels = [], [], []
    for sample in samples:
        random = np.random.default_rng([1, sample.seed])
        # Word-like frequencies give the model something to learn.
        ids, start = torch.from_numpy(FIRST_WORD + random.zipf(1.2, sample.length) % _WORDS), 1
        for height, width in sample.images:
            ids[start : start + height * width] = IMAGE
            start += height * width + 1
            pixels.append(torch.from_numpy(random.standard_normal((4 * height * width, _PATCH_WIDTH), np.float32)))
        rows.append(ids)
        labels.append(ids.masked_fill(torch.arange(len(ids)) < len(ids) - sample.answer, -100))
    ids = pad_sequence(rows, batch_first=True, padding_value=PAD)
    batch = {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "mm_token_type_ids": (ids == IMAGE).int(),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }
    if pixels:
        grids = [(1, 2 * height, 2 * width) for sample in samples for height, width in sample.images]
        batch |= {"pixel_values": torch.cat(pixels), "image_grid_thw": torch.tensor(grids)}
    return batch


def useful_loss(model: Qwen2_5_VLForConditionalGeneration, alone: dict[str, Tensor]) -> Tensor:
    """The summed loss of a batch of one sample, with the head on its labelled tokens only. This defines useful work."""
    targets = alone["labels"][0, 1:]
    hidden = model.model(**{name: x for name, x in alone.items() if name != "labels"}).last_hidden_state[0, :-1]
    logits = model.lm_head(hidden[targets >= 0])
    return torch.nn.functional.cross_entropy(logits, targets[targets >= 0], reduction="sum")
