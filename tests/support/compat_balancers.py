"""MindSpeed-MM's balancers, and batches for them."""

import json
import tempfile
import warnings
from pathlib import Path

import torch

from pymmperf.compat.mindspeed import data_balance as balance
from tests.support.toy_samples import text

CONFIG = {"image_encoder": {"tp": 2, "cp": 1, "pp": 1}, "img_context_token_id": 50}


GLOBAL, MICRO, OURS = balance.SORTING_ALGO_FUNC


def global_balancer(batches, algorithm=GLOBAL, stages=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.json")).write_text(json.dumps(CONFIG))
        return balance.GBSImageDataBalance(stages, path, algorithm, 2, batches, **options)


def one_step(balancer, size, count):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* stay on their rank")
        return list(
            balancer.build_balanced_train_data_iterator(
                micro_batch_size=size, num_microbatches=count, data_type="image"
            )
        )


def with_one_image_each(patches, keys=("pixel_values", "image_grid_thw"), **fields):
    grid = torch.tensor([[1, 1, n] for n in patches])
    batch = text(
        [1 + n % 7 for n in patches],
        **dict(zip(keys, (grid[:, 2:].repeat_interleave(grid[:, 2], 0), grid), strict=True)),
    )
    return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"], -100), **fields}


def own_images(lengths, width=1):
    patches = torch.tensor(lengths, dtype=torch.int64)
    pixels = (patches.repeat_interleave(patches)[:, None] + torch.rand(sum(lengths), width)).requires_grad_()
    return {"pixel_values": pixels, "image_grid_thw": torch.stack([patches * 0 + 1, patches * 0 + 1, patches], 1)}
