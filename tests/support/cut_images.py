"""Batches with one image that is too much for its rank, and the check that cutting it changes nothing."""

import pytest
import torch
import torch.distributed as dist

from pymmperf import patch_model
from tests.support.padded_batches import collate
from tests.support.stock_models import IMAGE, MODELS, VISION_START, WORDS, make_batch, tiny
from tests.support.stock_reference import assert_follows, ddp
from tests.support.tiny_qwen import PATCH_WIDTH

_ANY_SIZE = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "omni", "omni3")
CUTTABLE = [name for name in (*_ANY_SIZE, "glm4v", "glm4v_moe", "mistral3") if name in MODELS]

# Each step lists the images of four ranks, in patches. Windows have 4 x 4, so most images end in smaller ones.
STEPS = [
    [[(14, 18)], [], [], []],
    [[(2, 4), (6, 2)], [(2, 2), (22, 10), (6, 6)], [(4, 4)], []],
    [[(2, 2)], [], [], []],
]
MANY = [(14, 18), (2, 4), (6, 2), (10, 10), (2, 4), (18, 18), (18, 18)]


def image_batch(name, seed, images):
    """One sample with images of these heights and widths in patches."""
    generator = torch.Generator().manual_seed(seed)
    if name == "mistral3" and images == [(2, 2)]:
        images = [(2, 4)]  # The stock model fails on a batch with a single feature.
    ids = [seed % WORDS]
    for height, width in images:
        ids += [VISION_START] + [IMAGE] * (height * width // 4) + [1, 2]
    ids = torch.tensor([ids + torch.randint(WORDS, (4,), generator=generator).tolist()])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(ids >= WORDS, -100)}
    if "mm_token_type_ids" in make_batch(name, 0):
        batch["mm_token_type_ids"] = (ids == IMAGE).int()
    if images and name == "mistral3":
        batch["image_sizes"] = sizes = 2 * torch.tensor(images)
        batch["pixel_values"] = torch.randn(len(images), 3, *sizes.amax(0).tolist(), generator=generator)
    elif images:
        batch["image_grid_thw"] = grid = torch.tensor([(1, *each) for each in images])
        batch["pixel_values"] = torch.randn(int(grid.prod(1).sum()), PATCH_WIDTH, generator=generator)
    return batch


def image_steps(name, ranks, steps=STEPS):
    return [
        [image_batch(name, 4 * step + rank, images) for rank, images in enumerate(by_rank[:ranks])]
        for step, by_rank in enumerate(steps)
    ]


def assert_cuts_change_nothing(name, wrap=ddp, prepare=lambda model: model, steps=STEPS):
    model = prepare(tiny(name))
    handle = patch_model(model, balance_tokens=True)
    assert_follows(model, wrap(model), prepare(tiny(name)), image_steps(name, dist.get_world_size(), steps))
    assert not handle.skipped and handle.total.cuts >= dist.get_world_size()
    return handle


def decoder_inputs(model, batch):
    """What the stock code hands to the decoder, which is not run."""

    def stop(_decoder, _args, kwargs):
        raise StopIteration(kwargs)

    hook = getattr(model.model, "language_model", model.model).register_forward_pre_hook(stop, with_kwargs=True)
    with hook, pytest.raises(StopIteration) as stopped:
        model(**batch)
    return stopped.value.value


def assert_same_indices(name):
    """In one process, on windows of many sizes, and on a batch with videos that is padded on the left."""
    model, stock = tiny(name), tiny(name)
    samples = [make_batch(name, 1, images=2, videos=2), make_batch(name, 2, images=0 if "glm" in name else 3)]
    batches = [image_batch(name, 0, MANY), samples[0] if name == "mistral3" else collate(samples, "left")]
    assert list(patch_model(model, balance_tokens=True).skipped) == ["balance_encoder"]
    for batch in batches:
        found, expected = decoder_inputs(model, batch), decoder_inputs(stock, batch)
        for key in ("inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"):
            torch.testing.assert_close(found.get(key), expected.get(key))
        assert type(found["inputs_embeds"]) is torch.Tensor
    assert_follows(model, model, stock, [[batch] for batch in batches], replica=0)
