"""Random multimodal samples, a plain collator for them, and its comparison with a micro-batch."""

import itertools
import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

PAD, IMAGE, VIDEO, AUDIO = 7, 97, 98, 99
TOKEN_IDS = {"image": IMAGE, "video": VIDEO, "audio": AUDIO}
FILL = {"input_ids": PAD, "labels": -1}


def make_sample(number):
    """Images may touch, and text divides a video's slices."""
    rng, generator = random.Random(number), torch.Generator().manual_seed(number)
    images = [(1, 2 * rng.randint(1, 5), 2 * rng.randint(1, 3)) for _ in range(rng.choice([0, 0, 1, 1, 3]))]
    videos = [(rng.randint(1, 3), 2, 4) for _ in range(rng.choice([0, 0, 0, 1, 2]))]
    clips = [rng.randint(3, 9) for _ in range(rng.choice([0, 0, 0, 1, 2]))]
    ids = [rng.randrange(10, 90) for _ in range(rng.randint(1, 9))]
    ids += [IMAGE] * sum(h * w // 4 for _, h, w in images)
    ids += [VIDEO, VIDEO, 11] * sum(t for t, _, _ in videos)
    for frames in clips:
        ids += [AUDIO] * (frames // 3) + [12]
    return {
        "number": number,
        "ids": torch.tensor(ids),
        "images": [(grid, torch.randn(int(np.prod(grid)), 3, generator=generator).bfloat16()) for grid in images],
        "videos": [(grid, torch.randn(int(np.prod(grid)), 3, generator=generator)) for grid in videos],
        "clips": [torch.randn(frames, 2, generator=generator) for frames in clips],
        "weights": torch.rand(len(ids), 2, generator=generator),
        "boxes": torch.rand(rng.randint(10, 12), 4, generator=generator),
    }


def collate(numbers, side="right"):
    samples = [make_sample(number) for number in numbers]

    def padded(parts, fill=0, side=side):
        return pad_sequence(parts, batch_first=True, padding_value=fill, padding_side=side)

    ids = [sample["ids"] for sample in samples]
    batch = {
        "input_ids": padded(ids, PAD),
        # Values above 1 number the documents of a packed sample.
        "attention_mask": padded([1 + (torch.arange(len(x)) > 2) for x in ids]),
        "labels": padded([x.masked_fill((x >= IMAGE) | (torch.arange(len(x)) == 0), -1) for x in ids], -1),
        "position_ids": padded([x[:, None] * torch.tensor([1, 2, 3]) for x in ids]).permute(2, 0, 1),
        "weights": padded([sample["weights"] for sample in samples]),
        "boxes": padded([sample["boxes"] for sample in samples], side="right"),
        "number": torch.tensor(numbers)[:, None],
        "meta": {
            "name": [f"sample {n}" for n in numbers],
            "score": np.array(numbers) / 2,
            "tag": np.array([str(n) for n in numbers]),
        },
        "raw": tuple({"turns": [n] * (n % 3)} for n in numbers),
        "task": "sft",
    }
    for kind, pixels, grid in (
        ("images", "pixel_values", "image_grid_thw"),
        ("videos", "pixel_values_videos", "video_grid_thw"),
    ):
        if items := [item for sample in samples for item in sample[kind]]:
            batch |= {grid: torch.tensor([item[0] for item in items]), pixels: torch.cat([item[1] for item in items])}
    if "video_grid_thw" in batch:
        batch["second_per_grid_ts"] = [sample["number"] / 4 for sample in samples for _ in sample["videos"]]
    if clips := [clip for sample in samples for clip in sample["clips"]]:
        batch["input_features"] = padded(clips, side="right").transpose(1, 2)
        batch["feature_attention_mask"] = padded([torch.ones(len(clip)).int() for clip in clips], side="right")
    return batch


def assert_same(found, expected, name=""):
    assert type(found) is type(expected), name
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), name
        for key in expected:
            assert_same(found[key], expected[key], key)
    elif isinstance(expected, torch.Tensor):
        if name in ("boxes", "input_features", "feature_attention_mask"):  # These keep their old batch's padding.
            widths = [(0, a - b) for a, b in zip(found.shape, expected.shape, strict=True)][::-1]
            assert all(width >= 0 for _, width in widths)
            expected = torch.nn.functional.pad(expected, sum(widths, ()))
        assert found.dtype == expected.dtype and torch.equal(found, expected), (name, found, expected)
    else:
        assert np.array_equal(found, expected), name


def numbers_by_rank(batch_sizes):
    counter = itertools.count()
    return [[[next(counter) for _ in range(size)] for size in sizes] for sizes in batch_sizes]


def text(lengths, **fields):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.tensor(lengths)[:, None].expand_as(mask) * mask, "attention_mask": mask, **fields}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.encoder, self.head = torch.nn.Embedding(100, 4), torch.nn.Linear(3, 4), torch.nn.Linear(4, 100)

    def forward(self, input_ids, labels, pixel_values=None, **_):
        pixels = torch.empty(0, 3) if pixel_values is None else pixel_values.float()
        features = self.encoder(pixels).tanh().view(-1, 4, 4).sum(1)
        x = self.embed(input_ids).masked_scatter((input_ids == IMAGE)[..., None], features).cumsum(1).tanh()
        return torch.nn.functional.cross_entropy(
            self.head(x[:, :-1]).mT, labels[:, 1:], ignore_index=-1, reduction="sum"
        )
