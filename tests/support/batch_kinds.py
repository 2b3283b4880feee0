"""Three samples of text, in every way to pad and pack them."""

import torch

from tests.support.padded_batches import collate
from tests.support.stock_models import make_batch
from tests.support.stock_reference import packed

SAMPLES = [make_batch("llama", 0, words=words) for words in (11, 2, 6)]
RIGHT, LEFT, PACKED = collate(SAMPLES), collate(SAMPLES, "left"), packed(SAMPLES)
POSITIONS, BOUNDS = PACKED["position_ids"], torch.tensor([0, 12, 15, 22], dtype=torch.int32)
IS_HOLE = torch.isin(torch.arange(12), torch.tensor([1, 2]))
NUMBERS = (POSITIONS == 0).cumsum(1) * (torch.arange(22) < 19)
BLOCKS = ((NUMBERS[:, :, None] == NUMBERS[:, None]) & (NUMBERS[:, None] > 0)).tril()[:, None]
PADDED_PACK = PACKED | {"labels": PACKED["labels"].masked_fill(NUMBERS == 0, -100)}


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, torch.finfo(torch.float32).min)


BATCHES = {
    "right": RIGHT,
    "left": LEFT | {"labels": LEFT["labels"].masked_fill(LEFT["attention_mask"].cumsum(1) == 1, -100)},
    "left, with a first label": LEFT,
    "labels on padding": RIGHT | {"labels": RIGHT["input_ids"]},
    "holes": RIGHT
    | {
        "attention_mask": RIGHT["attention_mask"] * ~IS_HOLE,
        "labels": RIGHT["labels"].masked_fill(IS_HOLE.roll(1), -100),
    },
    "packed": PACKED,
    "packed, with a cache": PACKED | {"use_cache": None},
    "packed, with bounds": PACKED
    | {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS, "max_length_q": 12, "max_length_k": 12},
    "packed, with padding": PADDED_PACK | {"attention_mask": NUMBERS},
    "packed, with positions for padding": PADDED_PACK | {"position_ids": POSITIONS * (NUMBERS > 0)},
    "blocks": PADDED_PACK | {"attention_mask": additive(BLOCKS)},
    "boolean blocks": PADDED_PACK | {"attention_mask": BLOCKS},
    "two-way blocks": PADDED_PACK | {"attention_mask": additive(BLOCKS | BLOCKS.mT)},
    "the last logits": RIGHT | {"logits_to_keep": 3, "shift_labels": RIGHT["input_ids"][:, -3:].clone()},
    "not causal": RIGHT | {"is_causal": False},
}
