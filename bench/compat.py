"""MindSpeed-MM's and VILA's hot calls, forward and backward, on two ranks.

`cases` times them on each back end. `python -m bench.compat FOLDER` times them beside the functions that they replace,
in a checkout of MindSpeed-MM.
"""

import argparse
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench import host_modules, image_sizes, report
from bench.harness import Case, measure, on_both_backends
from bench.ranks import OnRanks, run_on_ranks
from pymmperf.compat import configure, vila
from pymmperf.compat.mindspeed import chunkloss, communications, data_balance, hetero_parallel, utils
from pymmperf.compat.mindspeed._model_losses import Losses

_TOKENS, _WIDTH, _VOCABULARY, _PATCH_WIDTH = 4096, 1024, 32_000, 1176
Run = Callable[[], object]


def _with_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Run:
    def run() -> object:
        result = function(*inputs)
        return result.detach(), *torch.autograd.grad(result, inputs, result.detach())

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


def _labels(tokens: int, ignored: float) -> Tensor:
    labels = torch.randint(_VOCABULARY, (1, tokens))
    labels[:, : int(ignored * tokens)] = -100
    return labels


def _hosts_chunked_loss(ignored: float, host: Any) -> Run:
    loss = host.fsdp_loss.build_loss_func("default", chunk_size=1024, labels=_labels(2048, ignored))
    hidden, weight = torch.randn(1, 2048, _WIDTH).bfloat16(), (torch.randn(_VOCABULARY, _WIDTH) / 32).bfloat16()
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    # An upstream gradient of 1 is the original's fastest case.
    return lambda: ((value := loss(hidden, weight, None)).detach(), *torch.autograd.grad(value, inputs))


def _hosts_logits_loss(host: Any) -> Run:
    loss = host.fsdp_loss.build_loss_func("default", chunk_size=None, labels=_labels(512, 0))
    return _with_backward(loss, torch.randn(1, 512, _VOCABULARY).bfloat16())


def _hosts_vlm_loss(host: Any) -> Run:
    loss = partial(host.vlm.VLMModel.compute_language_model_loss, SimpleNamespace(vocab_size=_VOCABULARY))
    return _with_backward(partial(loss, labels=_labels(512, 0)), torch.randn(1, 512, _VOCABULARY))


def _hosts_all_to_all(module: str, tokens: int, host: Any) -> Run:
    x = _states(len(range(dist.get_rank(), tokens, 2))).unflatten(2, (8, -1))
    sizes = [tokens] if module == "fsdp_cp" else []
    return _with_backward(lambda x: getattr(host, module).all_to_all(x, dist.group.WORLD, 2, 1, *sizes), x)


def _hosts_split_and_gather(module: str, name: str, host: Any, **options: Any) -> Run:
    split, gather = (
        partial(getattr(getattr(host, module), name.format(call)), process_group=dist.group.WORLD, dim=1)
        for call in ("split_forward_gather_backward", "gather_forward_split_backward")
    )
    return _with_backward(lambda x: gather(split(x), **options), _states())


def _hosts_packed(host: Any) -> Run:
    lengths, world = [252, 260] * 8, dist.group.WORLD
    pieces = torch.tensor([lengths, lengths]) // 2

    def there_and_back(x: Tensor) -> Tensor:
        shard = host.fsdp_cp.packed_data_split_forward_gather_backward(x, world, lengths)
        return host.fsdp_cp.packed_data_gather_forward_split_backward(shard, pieces, world)

    return _with_backward(there_and_back, _states()[0])


def _hosts_reorder(host: Any) -> Run:
    return _with_backward(lambda x: host.fsdp_cp.reorder_output(x, dist.get_rank(), 2, dist.group.WORLD, 1), _states())


def _hosts_image_balancer(host: Any) -> Run:
    """Forward only: the host's models do not ask it for a gradient."""
    balancer, images = host.balance.MBSImageDataBalance("post_mbs_balancing_greedy_without_pad", 2), _images(8)
    return lambda: balancer.reverse_img_balance_data(_Merge()(*balancer.get_image_balance_data({**images})), None)[0]


class _Batches:
    """Megatron's iterator around the host's generator, in whose local `dl` the balancer looks for the pad ids."""

    def __init__(self, batch: dict[str, Tensor]) -> None:
        def repeat(dl: Any) -> Iterator[dict[str, Tensor]]:
            while True:
                yield dict(batch)

        collator = SimpleNamespace(tokenizer=SimpleNamespace(pad_token_id=0), label_pad_token_id=-100)
        self.iterable = repeat(SimpleNamespace(collate_fn=SimpleNamespace(data_collator=collator)))

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> dict[str, Tensor]:
        return next(self.iterable)


def _hosts_sample_balancer(host: Any) -> Run:
    ids = torch.ones(8, 1024, dtype=torch.int64)
    batches = _Batches({"input_ids": ids, "attention_mask": ids, "labels": ids, **_images(8)})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.json")).write_text("{}")
        balancer = host.balance.GBSImageDataBalance(None, path, "post_global_balancing_greedy_without_pad", 1, batches)
    return lambda: list(balancer.build_balanced_train_data_iterator(False, 2, 2, 4, "image"))


def _hosts_rows(host: Any) -> Run:
    """Tiles of 448 × 448 pixels, since the original counts no more than 127 rows. Its first call has no gradient."""
    tiles, comm = torch.randn(24 >> 2 * dist.get_rank(), 3, 448, 448).bfloat16(), host.utils.EncoderBalanceComm

    def there_and_back() -> Tensor:
        even, plan = comm.apply(tiles, dist.group.WORLD)
        return comm.apply(even, dist.group.WORLD, plan)

    return there_and_back


def _hosts_sorting(host: Any) -> Run:
    table = torch.stack([torch.arange(1024) // 16, torch.arange(1024) % 16, torch.randperm(1024) + 1], 1)
    return partial(host.sorting.post_global_balancing_greedy_without_pad, table, 64, 64, 4)


_HOST_CALLS: dict[str, Callable[[Any], Run]] = {
    "chunked loss, all labelled": partial(_hosts_chunked_loss, 0.0),
    "chunked loss, 70% ignored": partial(_hosts_chunked_loss, 0.7),
    "FSDP2 loss from logits": _hosts_logits_loss,
    "VLMModel loss from logits": _hosts_vlm_loss,
    "FSDP2 all_to_all": partial(_hosts_all_to_all, "fsdp_cp", 2 * _TOKENS),
    "FSDP2 all_to_all, uneven": partial(_hosts_all_to_all, "fsdp_cp", 2 * _TOKENS - 1),
    "FSDP2 all_to_all, 64 tokens": partial(_hosts_all_to_all, "fsdp_cp", 64),
    "FSDP2 split and gather": partial(_hosts_split_and_gather, "fsdp_cp", "{}"),
    "FSDP2 load-balanced split and gather": partial(_hosts_split_and_gather, "fsdp_cp", "load_balanced_{}"),
    "FSDP2 packed split and gather": _hosts_packed,
    "FSDP2 reorder_output": _hosts_reorder,
    "Megatron all_to_all": partial(_hosts_all_to_all, "cp", 2 * _TOKENS),
    "Megatron split and gather": partial(_hosts_split_and_gather, "cp", "{}", grad_scale="up"),
    "Megatron zigzag split and gather": partial(_hosts_split_and_gather, "utils", "{}_with_megatron_cp"),
    "MBSImageDataBalance": _hosts_image_balancer,
    "GBSImageDataBalance": _hosts_sample_balancer,
    "EncoderBalanceComm": _hosts_rows,
    "global greedy 64x16": _hosts_sorting,
}


def _beside_the_host(folder: Path, names: list[str], rounds: int | None) -> None:
    with host_modules.stock_and_switched(folder) as hosts:
        for name in names:
            contenders = {}
            for label, host in zip(("MindSpeed-MM", "switched"), hosts, strict=True):
                torch.manual_seed(0)
                contenders[label] = _HOST_CALLS[name](host)
            tolerance = {"rtol": 0.02, "atol": 1e-4} if "loss" in name else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(*(run() for run in contenders.values()), **tolerance)
            result = measure(name, Case(contenders, "switched", rounds=5 if "loss" in name else 25), rounds)
            if dist.get_rank() == 0:
                print(report.table(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.compat", description="Time the switch beside the host.")
    parser.add_argument("folder", type=Path, help="a checkout of MindSpeed-MM")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="run the calls that match")
    parser.add_argument("--rounds", type=int, help="timed rounds of each call (default: its own)")
    options = parser.parse_args()
    for name in host_modules.MODULES.values():
        if not (path := host_modules.path_of(options.folder, name)).is_file():
            parser.error(f"there is no {path}; name a checkout of MindSpeed-MM from August 2026 or later")
    if not (names := list(filter(options.only.search, _HOST_CALLS))):
        parser.error(f"no call matches; they are: {'; '.join(_HOST_CALLS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    run_on_ranks(partial(_beside_the_host, options.folder, names, options.rounds), 2)


if __name__ == "__main__":
    main()
