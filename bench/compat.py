"""MindSpeed-MM's and VILA's hot calls on each back end, forward and backward, on two ranks."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench import image_sizes
from bench.harness import Case, on_both_backends
from bench.ranks import OnRanks
from pymmperf.compat import configure, vila
from pymmperf.compat.mindspeed import chunkloss, communications, data_balance, hetero_parallel, utils
from pymmperf.compat.mindspeed._model_losses import Losses

_TOKENS, _WIDTH, _VOCABULARY, _PATCH_WIDTH = 4096, 1024, 32_000, 1176
Run = Callable[[], object]


def _with_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Run:
    def run() -> object:
        result = function(*inputs)
        return torch.autograd.grad(result, inputs, result.detach())

    for x in inputs:
        x.requires_grad_()
    return run


def _states(tokens: int = _TOKENS) -> Tensor:
    return torch.randn(1, tokens, _WIDTH).bfloat16()


def _images(count: int) -> dict[str, Tensor]:
    sizes = np.random.default_rng(dist.get_rank()).choice(image_sizes.synthetic_sizes(), count)
    grid = torch.tensor([[1, 2, image_sizes.patches(*size) // 2] for size in sizes.tolist()])
    return {"pixel_values": torch.randn(int(grid.prod(1).sum()), _PATCH_WIDTH).bfloat16(), "image_grid_thw": grid}


class _Merge(nn.Module):
    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> Tensor:
        return pixel_values[::4].contiguous()


def _hooks() -> Run:
    hetero_parallel.initial_modules_mpu("text_decoder", {"image_encoder": {"tp": 1, "cp": 1, "pp": 1}})
    hetero_parallel.apply_hetero_parallel_hooks(model := nn.ModuleDict({"image_encoder": _Merge()}))
    pixels, grid = _images(12 - 8 * dist.get_rank()).values()
    return _with_backward(lambda x: model["image_encoder"](x, grid), pixels)


def _image_balancer() -> Run:
    balancer, images = data_balance.MBSImageDataBalance("post_mbs_balancing_greedy_without_pad", 2), _images(8)

    def there_and_back(pixels: Tensor) -> Tensor:
        moved = balancer.get_image_balance_data({**images, "pixel_values": pixels})
        return balancer.reverse_img_balance_data(_Merge()(*moved), None)[0]

    return _with_backward(there_and_back, images["pixel_values"])


def _sample_balancer() -> Run:
    ids = torch.ones(8, 1024, dtype=torch.int64)
    batches = itertools.repeat({"input_ids": ids, "attention_mask": ids, "labels": ids, **_images(8)})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.json")).write_text("{}")
        balancer = data_balance.GBSImageDataBalance(None, path, "post_global_balancing_greedy_without_pad", 1, batches)
    return lambda: list(balancer.build_balanced_train_data_iterator(micro_batch_size=2, num_microbatches=4))


def _rows() -> Run:
    def there_and_back(x: Tensor) -> Tensor:
        even, plan = utils.EncoderBalanceComm.apply(x, None)
        return utils.EncoderBalanceComm.apply(even, None, plan)

    return _with_backward(there_and_back, _states(_TOKENS >> 2 * dist.get_rank())[0])


def _zigzag() -> Run:
    split, gather = (
        utils.split_forward_gather_backward_with_megatron_cp,
        utils.gather_forward_split_backward_with_megatron_cp,
    )
    return _with_backward(lambda x: gather(split(x, None, 1), None, 1), _states())


def _contiguous() -> Run:
    split, gather = communications.split_forward_gather_backward, communications.gather_forward_split_backward
    return _with_backward(lambda x: gather(split(x, None, 1), None, 1, "up"), _states())


def _all_to_all() -> Run:
    return _with_backward(lambda x: communications.all_to_all(x, None), _states().unflatten(2, (8, -1)))


def _reshard() -> Run:
    configure(sp_group=dist.group.WORLD)
    labels = torch.full((1, _TOKENS), 1 if dist.get_rank() else -100)
    return _with_backward(lambda x: vila.reshard_hiddne_states_and_labels(x, labels)[0], _states())


def _chunk_loss() -> Run:
    chunks = [{"shift_labels": part, "alpha": 512} for part in torch.randint(_VOCABULARY, (1, 512)).split(256, 1)]
    loss = partial(
        chunkloss.chunk_loss, loss_forward=chunkloss.calculate_lm_loss, loss_kwargs_chunks=chunks, chunk_size=256
    )
    return _with_backward(
        lambda x, weight: loss(x, weight, None), torch.randn(1, 512, 256), torch.randn(_VOCABULARY, 256) / 16
    )


def _logits_loss() -> Run:
    labels = torch.randint(_VOCABULARY, (1, 512))
    return _with_backward(
        lambda x: Losses().compute_language_model_loss(x, labels)[0], torch.randn(1, 512, _VOCABULARY)
    )


def _sorting() -> Run:
    table = torch.stack([torch.arange(16384) // 16, torch.arange(16384) % 16, torch.randint(5120, (16384,))], 1)
    return partial(data_balance.post_global_balancing_greedy_without_pad, table, 1024, max_batch_capacity=4)


_CALLS: dict[str, Callable[[], Run]] = {
    "hetero hooks": _hooks,
    "MBSImageDataBalance": _image_balancer,
    "GBSImageDataBalance": _sample_balancer,
    "global greedy 1024x16": _sorting,
    "EncoderBalanceComm": _rows,
    "zigzag split and gather": _zigzag,
    "contiguous split and gather": _contiguous,
    "all_to_all": _all_to_all,
    "reshard": _reshard,
    "chunk_loss": _chunk_loss,
    "compute_language_model_loss": _logits_loss,
}


def _case(prepare: Callable[[], Run]) -> Case:
    return Case(on_both_backends(prepare()), "native", rounds=25)


def cases() -> Iterator[tuple[str, OnRanks]]:
    return ((f"compat: {name}", OnRanks(partial(_case, prepare))) for name, prepare in _CALLS.items())
