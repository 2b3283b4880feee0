"""Train a toy model through MindSpeed-MM's API on four CPU ranks, and compare every step with one process.

    torchrun --nproc-per-node 4 examples/train_mindspeed_api.py

It needs megatron-core. The decoder is TP 2 × DP 2, and both encoders are DP 4. Only the imports name pymmperf.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pymmperf.compat.mindspeed.chunkloss import calculate_lm_loss, chunk_loss
from pymmperf.compat.mindspeed.data_balance import GBSImageDataBalance, MBSImageDataBalance
from pymmperf.compat.mindspeed.hetero_parallel import (
    apply_hetero_parallel_hooks,
    change_parallel_state,
    initial_modules_mpu,
)

WIDTH, PATCH, MELS, VOCABULARY, IMAGE, AUDIO = 16, 12, 4, 50, 48, 49
STEPS, MICRO_BATCHES, MICRO_BATCH_SIZE, CHUNK = 4, 2, 2, 8
ENCODER = {"tp": 1, "cp": 1, "pp": 1}
CONFIG = {"image_encoder": ENCODER, "audio_encoder": ENCODER, "text_decoder": {"tp": 2, "cp": 1, "pp": 1}}
Batch = dict[str, Any]


def make_batch(step: int, replica: int) -> Batch:
    """Each sample has one or two images of random sizes, and one clip."""
    generator = torch.Generator().manual_seed(100 * step + replica)

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator)

    counts = draw(1, 3, MICRO_BATCHES * MICRO_BATCH_SIZE)
    grid = torch.cat([torch.ones(int(counts.sum()), 1, dtype=torch.int64), 2 * draw(1, 5, int(counts.sum()), 2)], 1)
    frames = draw(2, 10, len(counts))
    texts = [
        torch.cat([torch.full([int(own.prod(1).sum()) // 4], IMAGE), torch.full([length], AUDIO), draw(1, IMAGE, 6)])
        for own, length in zip(grid.split(counts.tolist()), frames.tolist(), strict=True)
    ]
    ids = pad_sequence(texts, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill((ids == 0) | (ids >= IMAGE), -100),
        "pixel_values": torch.randn(int(grid.prod(1).sum()), PATCH, generator=generator),
        "image_grid_thw": grid,
        "text_img_num": counts,
        "input_features": torch.randn(len(counts), MELS, int(frames.max()), generator=generator),
        "feature_attention_mask": (torch.arange(int(frames.max())) < frames[:, None]).long(),
    }


class ImageEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.merger = nn.Linear(4 * PATCH, WIDTH)
        self.balancer: MBSImageDataBalance | None = None

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> Tensor:
        if self.balancer is not None:
            images = {"pixel_values": pixel_values, "image_grid_thw": image_grid_thw}
            pixel_values, image_grid_thw = self.balancer.get_image_balance_data(images)
        cells = self.merger(pixel_values.view(-1, 4 * PATCH)).tanh()
        features = torch.cat(
            [x - x.mean(0) / 2 for x in cells.split((image_grid_thw.prod(1) // 4).tolist())] or [cells]
        )
        return features if self.balancer is None else self.balancer.reverse_img_balance_data(features, None)[0]


class AudioEncoder(nn.Linear):
    def forward(self, input_features: Tensor, feature_attention_mask: Tensor) -> Tensor:
        return super().forward(input_features.mT[feature_attention_mask.bool()]).tanh()


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def split_over_ranks(self) -> None:
        config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
        options = {"config": config, "init_method": None, "bias": False, "skip_bias_add": False}
        up, down = own_part("up.weight", self.up.weight), own_part("down.weight", self.down.weight)
        self.up = ColumnParallelLinear(WIDTH, 2 * WIDTH, **options)
        self.down = RowParallelLinear(2 * WIDTH, WIDTH, input_is_parallel=True, **options)
        for layer, weight in ((self.up, up), (self.down, down)):
            layer.weight.data.copy_(weight)
            layer.register_forward_hook(lambda _layer, _inputs, output_and_bias: output_and_bias[0])


def own_part(name: str, whole: Tensor) -> Tensor:
    dim = {"up.weight": 0, "down.weight": 1}.get(name.removeprefix("text_decoder."))
    ranks, rank = mpu.get_tensor_model_parallel_world_size(), mpu.get_tensor_model_parallel_rank()
    return whole if dim is None else whole.chunk(ranks, dim)[rank]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.image_encoder, self.audio_encoder, self.text_decoder = ImageEncoder(), AudioEncoder(MELS, WIDTH), Decoder()

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The hidden states, and the label that follows each."""
        ids, decoder = batch["input_ids"], self.text_decoder
        images = self.image_encoder(batch["pixel_values"], batch["image_grid_thw"])
        audio = self.audio_encoder(batch["input_features"], batch["feature_attention_mask"])
        x = decoder.embed(ids).masked_scatter((ids == IMAGE)[..., None], images)
        x = x.masked_scatter((ids == AUDIO)[..., None], audio).cumsum(1) / 4
        return (x + decoder.down(decoder.up(x).tanh()))[:, :-1], batch["labels"][:, 1:]


def train() -> Iterator[tuple[float, float, float]]:
    """For each step: the loss, one process's, and the largest difference between their gradients."""
    mpu.initialize_model_parallel(tensor_model_parallel_size=2)
    initial_modules_mpu("text_decoder", SimpleNamespace(to_dict=lambda: CONFIG))
    model, reference, replicas = Model(), Model(), mpu.get_data_parallel_world_size()
    model.text_decoder.split_over_ranks()
    model.image_encoder.balancer = MBSImageDataBalance("post_mbs_balancing_greedy_without_pad", spatial_merge_size=2)
    apply_hetero_parallel_hooks(model)
    loader = (make_batch(step, mpu.get_data_parallel_rank()) for step in range(STEPS))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.json")).write_text(json.dumps(CONFIG))
        balancer = GBSImageDataBalance(None, path, "post_global_balancing_greedy_without_pad", 1, loader)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]

    for step in range(STEPS):
        # Samples are regrouped, so the loss is a mean over the whole step's labels.
        batches = [make_batch(step, replica) for replica in range(replicas)]
        label_count = sum(int((batch["labels"][:, 1:] >= 0).sum()) for batch in batches)
        head, loss = model.text_decoder.head, torch.zeros(())
        for batch in balancer.build_balanced_train_data_iterator(
            micro_batch_size=MICRO_BATCH_SIZE, num_microbatches=MICRO_BATCHES, data_type="image"
        ):
            hidden, labels = model(batch)
            chunks = [{"shift_labels": part, "alpha": label_count / replicas} for part in labels.split(CHUNK, 1)]
            share = chunk_loss(hidden, head.weight, head.bias, calculate_lm_loss, chunks, CHUNK)
            share.backward()
            loss += share.detach() / replicas
        for name, module in model.named_children():  # The decoder is the last, so its state stays live.
            change_parallel_state(name)
            for parameter in module.parameters():
                dist.all_reduce(
                    parameter.grad.div_(mpu.get_data_parallel_world_size()), group=mpu.get_data_parallel_group()
                )
        dist.all_reduce(loss, group=mpu.get_data_parallel_group())

        pairs = ((reference.text_decoder.head(hidden).mT, labels) for hidden, labels in map(reference, batches))
        expected = sum(nn.functional.cross_entropy(*pair, reduction="sum") for pair in pairs) / label_count
        expected.backward()
        errors = [own_part(name, p.grad) - model.get_parameter(name).grad for name, p in reference.named_parameters()]
        yield loss.item(), expected.item(), max(error.abs().max().item() for error in errors)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for number, figures in enumerate(train(), 1):
        if dist.get_rank() == 0:
            print("step {}: loss {:.6f}, one process {:.6f}, gradients differ by {:.1e}".format(number, *figures))
    dist.destroy_process_group()
