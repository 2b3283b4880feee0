"""The encoder under `balance_tokens`: its time for `python -m bench`, and, as a command, its calls and host syncs."""

import argparse
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import pymmperf
from bench import image_sizes
from bench.harness import Case
from bench.ranks import OnRanks
from pymmperf.cli.patches import PatchGrid

_IMAGES, _ROUNDS = 8, 11
_LARGE = (32, 40)  # In tokens, which makes 5,120 patches.
_REAL_DEPTH = {"depth": 32, "fullatt_block_indexes": [7, 15, 23, 31]}
_OURS = "balance_tokens"
Shapes = Sequence[Sequence[int]]


def cases(size_lists: dict[str, np.ndarray]) -> Iterator[tuple[str, Any]]:
    yield "encoder, one large image", OnRanks(_one_large_image)
    for name, sizes in size_lists.items():
        yield f"encoder, one process, {name}", partial(_one_process, draw_images(sizes / 2, 0))


def draw_images(sizes: np.ndarray, seed: int) -> Shapes:
    """Heights and widths in tokens."""
    return PatchGrid().cells(np.random.default_rng(seed).choice(sizes, _IMAGES))[:, ::-1].tolist()


def _model(**vision: Any) -> Any:
    from bench.tokens import job

    config = copy.deepcopy((model := job.make_model()).config)
    config.vision_config.update(vision)
    return type(model)(config).train()


def _inputs(images: Shapes) -> tuple[torch.Tensor, torch.Tensor]:
    from bench.tokens import job

    batch = job.collate([job.Sample(0, tuple(images or [(1, 1)]), 1, 1)])
    pixels, grid = batch["pixel_values"], batch["image_grid_thw"]
    return (pixels, grid) if images else (pixels[:0], grid[:0])


def _encoder(model: Any, is_packed: bool) -> Callable[..., Any]:
    """The encoder as one process's training call runs it, with all planning, but without the rest of the model."""
    from pymmperf.integrations.transformers.registry import find_model
    from pymmperf.integrations.transformers.vision import PackedEncoders
    from pymmperf.integrations.transformers.vision.host import HostBatch

    if not is_packed:
        return model.model.visual
    packed = PackedEncoders(model, find_model(model).family)
    packed.route(model)

    def encode(*inputs: torch.Tensor) -> Any:
        with ExitStack() as stack:
            packed.enter(stack, model, HostBatch({}, {}))
            return model.model.visual(*inputs)

    return encode


def _step(encoder: Callable[..., Any], images: Shapes, is_shared: bool = False) -> Callable[[], None]:
    inputs = _inputs(images)
    return lambda: encoder(*inputs).pooler_output.sum().backward() if images or is_shared else None


def _one_large_image() -> Case:
    """The other rank has only text. Times include the exchanges, but not DDP's sum of the gradients."""
    images, model = [] if dist.get_rank() else [_LARGE], _model()
    pymmperf.patch_model(model, balance_tokens=True, parallel_encoder_calls=True)
    contenders = {
        "uncut": _step(_encoder(_model(), True), images),
        "cut": _step(model.model.visual, images, is_shared=True),
        "stock": _step(_encoder(_model(), False), images),
    }
    return Case(contenders, "uncut", _ROUNDS)


def _one_process(images: Shapes) -> Case:
    contenders = {name: _step(_encoder(_model(**_REAL_DEPTH), name == _OURS), images) for name in ("stock", _OURS)}
    return Case(contenders, "stock", _ROUNDS, {"patches": 4 * int(np.prod(images, axis=1).sum())})


class _Reads(TorchFunctionMode):
    """Counts the calls that read a tensor's values, each of which is a host sync on a device."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.__name__ in ("tolist", "item", "numpy", "nonzero", "__bool__", "__int__", "__index__")
        return func(*args, **(kwargs or {}))


def count_calls(model: Any, encoder: Callable[..., Any], images: Shapes) -> Counter[str]:
    """In one forward pass. A native segment copy counts as the operator that allocates its result."""
    inputs, reads, counts = _inputs(images), _Reads(), Counter[str]()
    with ExitStack() as stack:
        for block in model.model.visual.blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda *_: counts.subtract(syncs=reads.count)))
            stack.enter_context(block.register_forward_hook(lambda *_: counts.update(syncs=reads.count)))
        with reads:
            encoder(*inputs)
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        encoder(*inputs)
    events, end = (event for event in profile.kineto_results.events() if event.name().startswith("aten::")), 0
    for start, negative_end in sorted((event.start_ns(), -event.end_ns()) for event in events):
        counts.update(all=1, outermost=int(start >= end))
        end = max(end, -negative_end)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.encoders", description=__doc__)
    parser.add_argument("--image-sizes", type=Path, metavar="CSV", help="width,height list (default: a synthetic one)")
    parser.add_argument("--draws", type=int, default=4, help=f"of {_IMAGES} images (default: %(default)s)")
    options = parser.parse_args()
    try:
        if options.draws < 1:
            raise ValueError(f"--draws must be at least 1, got {options.draws}")
        sizes = image_sizes.read_sizes(options.image_sizes) if options.image_sizes else image_sizes.synthetic_sizes()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    pymmperf.set_backend("native")
    print("| Images | Encoder | Operator calls | With nested ones | Host syncs in blocks |", "|---" * 5 + "|", sep="\n")
    for title, scale in (("Full size", 1), ("Half the sides", 0.5)):
        for name in ("stock", _OURS):
            # The counts do not depend on the width.
            model = _model(**_REAL_DEPTH, hidden_size=8, num_heads=1, intermediate_size=8)
            count = partial(count_calls, model, _encoder(model, name == _OURS))
            draws = [count(draw_images(sizes * scale, seed)) for seed in range(options.draws)]
            means = (f"{np.mean([each[key] for each in draws]):,.0f}" for key in ("outermost", "all", "syncs"))
            print(f"| {title} | {name} | {' | '.join(means)} |", flush=True)


if __name__ == "__main__":
    main()
