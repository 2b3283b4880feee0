"""Batches in which several answers follow one prompt."""

import torch
import torch.nn.functional as F

from tests.support.padded_batches import collate
from tests.support.stock_models import make_batch


def answers(name, seed, texts, **content):
    """A sample for each text, all with the same prompt. Only the texts have labels."""
    prompt, samples = make_batch(name, seed, **{"words": 20} | content), []
    for text in texts:
        sample, words = dict(prompt), torch.tensor([text], dtype=torch.int64)
        for key in prompt.keys() & {"token_type_ids", "mm_token_type_ids", "attention_mask"}:
            sample[key] = F.pad(prompt[key], (0, len(text)), value=int(key == "attention_mask"))
        sample["input_ids"] = torch.cat([prompt["input_ids"], words], 1)
        samples.append(sample | {"labels": F.pad(words, (prompt["input_ids"].shape[1], 0), value=-100)})
    return samples


# Two answers begin alike, one is a copy, one is the beginning of another, and one is empty.
TEXTS = [[3, 4, 5, 6], [7] * 11, [3, 4, 8], [3, 4, 5, 6], [7, 7], []]


def tree(name, side="right", seed=0, **content):
    """Beside the answers, a row with the same tokens and other media, and a row of text."""
    samples = answers(name, seed, TEXTS, **content)
    other = {key: x + (key.startswith("pixel_values") or key == "input_features") * x for key, x in samples[0].items()}
    return collate([*samples[:2], *([other] if content else []), make_batch(name, 9), *samples[2:]], side)


def length_of_prompt(name, **content):
    return answers(name, 0, [[]], **content)[0]["input_ids"].shape[1]
