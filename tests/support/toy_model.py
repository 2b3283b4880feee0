"""A small fp64 model with an image encoder, an audio encoder and a decoder, and random batches for it."""

import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from pymmperf import CostModel, EncoderSpec, Rows, balance_encoder
from pymmperf._utils import versions
from tests.support import older_torch, training

WIDTH, PATCH, MELS, VOCABULARY = 8, 6, 5, 11
IMAGE, AUDIO = VOCABULARY - 1, VOCABULARY - 2
SMALL, LARGE = (1, 2, 2), (1, 8, 4)


def merged(grid):
    return grid.prod(1) // 4


IMAGE_SPEC = EncoderSpec(
    inputs={"pixels": Rows()},
    sizes="grid",
    outputs={"pooled": Rows(merged), "deepstack": Rows(merged)},
    cost=CostModel(quadratic=0.01),
    multiple_of=(1, 2, 2),
    split_slices=True,
)
AUDIO_SPEC = EncoderSpec(
    inputs={"frames": Rows(dim=1)},
    sizes="lengths",
    derived={"halves": lambda lengths: lengths // 2},
    outputs=Rows(lambda lengths: lengths // 2),
    blank=2,
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def attend(x):
    """Mixes the rows of one item, in a way that depends on their order."""
    x = x + torch.arange(len(x))[:, None].sin()
    return (x @ x.T / WIDTH).softmax(1) @ x


@dataclass(frozen=True)
class Features:
    pooled: torch.Tensor
    deepstack: list
    patches: torch.Tensor | None
    attentions: None = None


if versions.FSDP2_MAY_MISS_DATACLASSES:
    older_torch.show_fsdp2_the_tensors_of(Features)


class ImageEncoder(nn.Module):
    """Like the real ones, it refuses empty input."""

    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Linear(PATCH, WIDTH), Block()
        self.mergers = nn.ModuleList(nn.Linear(4 * WIDTH, WIDTH) for _ in range(3))

    def forward(self, pixels, grid, *, gain=1.0):
        slices = self.embed(pixels).split([h * w for t, h, w in grid.tolist() for _ in range(t)])
        patches = self.block(torch.cat([attend(x) for x in slices])) * gain
        pooled, *deepstack = (merger(patches.view(-1, 4 * WIDTH)) for merger in self.mergers)
        return Features(pooled, deepstack, patches)


class AudioEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Linear(MELS, WIDTH), Block()

    def forward(self, frames, lengths=None, halves=None):
        return self.after_embedding(self.embed(frames.T), lengths, halves)

    def after_embedding(self, embedded, lengths, halves):
        clips = embedded.split(lengths.tolist())
        return self.block(torch.cat([attend(x)[:half] for x, half in zip(clips, halves.tolist())]))  # noqa: B905


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(VOCABULARY, WIDTH), Block(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, image, audio, part=slice(None)):
        """The summed loss of a `part` of the tokens, over the number of all."""
        x = self.embed(ids)
        for token, features in ((IMAGE, image), (AUDIO, audio)):
            if features is not None:
                x = x.masked_scatter((ids == token)[:, None], features)
        logits = self.head(self.block(attend(x)[part]))
        return nn.functional.cross_entropy(logits, ids.roll(-1)[part], reduction="sum") / len(ids)


class Model(nn.Module):
    def __init__(self, skips_empty_calls=False):
        super().__init__()
        torch.manual_seed(0)
        self.image_encoder, self.audio_encoder, self.decoder = ImageEncoder(), AudioEncoder(), Decoder()
        self.skips_empty_calls = skips_empty_calls
        self.double()

    def forward(self, ids, pixels, grid, frames, lengths, **options):
        image = audio = None
        if len(lengths) or not self.skips_empty_calls:
            audio = self.audio_encoder(frames, lengths=lengths, halves=lengths // 2)
        if len(grid) or not self.skips_empty_calls:
            features = self.image_encoder(pixels, grid, gain=1.5)
            image = features.pooled + features.deepstack[0].sin() * features.deepstack[1]
        return self.decoder(ids, image, audio, **options)


def one_process_model():
    return Model(skips_empty_calls=True)


def make_batch(seed, grids=(), lengths=()):
    generator = torch.Generator().manual_seed(seed)
    grid, lengths = torch.tensor(grids, dtype=torch.int64).view(-1, 3), torch.tensor(lengths, dtype=torch.int64)
    text = torch.randint(AUDIO, (4,), generator=generator)
    places = [torch.full((int(merged(grid).sum()),), IMAGE), torch.full((int((lengths // 2).sum()),), AUDIO)]
    return {
        "ids": torch.cat([text[:2], *places, text[2:]]),
        "pixels": torch.randn(int(grid.prod(1).sum()), PATCH, generator=generator, dtype=torch.float64),
        "grid": grid,
        "frames": torch.randn(MELS, int(lengths.sum()), generator=generator, dtype=torch.float64),
        "lengths": lengths,
    }


def random_steps(replicas, count, seed=0):
    """Each step has a batch for every replica. The first steps have no items at all, and a single one."""
    rng = random.Random(seed)
    yield [make_batch(replica) for replica in range(replicas)]
    yield [make_batch(i, *([[(1, 4, 2)], [5]] if i == replicas - 1 else [])) for i in range(replicas)]
    for _ in range(count - 2):
        yield [
            make_batch(
                rng.randrange(2**31),
                [
                    (rng.choice([1, 1, 3]), 2 * rng.randint(1, 4), 2 * rng.randint(1, 3))
                    for _ in range(rng.choice([0, 0, 1, 3, 5]))
                ],
                [rng.randint(2, 13) for _ in range(rng.choice([0, 0, 1, 4]))],
            )
            for _ in range(replicas)
        ]


def forward_and_backward(model):
    def run(batch):
        loss = model(**batch)
        loss.backward()
        return loss

    return run


def balanced(model=None, **options):
    model = model or Model()
    model.images = balance_encoder(model.image_encoder, IMAGE_SPEC, **options)
    model.audio = balance_encoder(model.audio_encoder, AUDIO_SPEC, **options)
    return model


assert_same_gradients = partial(training.assert_same_gradients, tolerance=1e-9, atol=1e-11, by_name=False)


def assert_follows_one_process(model, run, steps, replica, reference=None):
    """`run` takes this rank's batch through forward, backward and any averaging, and returns its loss."""
    reference = reference or one_process_model()
    for batches, losses in training.beside_one_process(model, reference, steps, lambda x: reference(**x), lr=0.05):
        torch.testing.assert_close(run(batches[replica]), losses[replica], rtol=1e-10, atol=0)
        assert_same_gradients(model, reference)
