"""The balancer that moves whole samples over the global batch."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.balance.costs import CostModel
from pymmperf.balance.samples.batch import Batch, Sample
from pymmperf.balance.samples.media import STANDARD_MEDIA
from pymmperf.balance.samples.options import Options
from pymmperf.balance.samples.pool import Pool
from pymmperf.balance.samples.schema import Schema, nested
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._balancer import PLACES, VIDEO_KEYS, ImageDataBalance
from pymmperf.compat.mindspeed._micro_batches import PrefetchMicroBatchIterator
from pymmperf.compat.mindspeed._sorting import run_algorithm
from pymmperf.distributed.metadata import all_gather_metadata, comparable
from pymmperf.layouts.config import is_size_name, read_layouts
from pymmperf.layouts.config_files import load_config
from pymmperf.ops.checks import as_int

TXT_ELEM_LIST = ["input_ids", "attention_mask", "labels"]
TXT_ELEM_SET = set(TXT_ELEM_LIST)
_KEY_ORDER = ["image_grid_thw", "pixel_values", *TXT_ELEM_LIST]
_CONSTANTS = "non_balanced_data"


class GBSImageDataBalance(ImageDataBalance):
    """Moves whole samples among the data-parallel ranks by the size of their images, once a step."""

    def __init__(
        self,
        virtual_pipeline_model_parallel_size: int | None,
        model_config_path: Any,
        sorting_algo_name: str,
        len_model: int,
        train_data_iterator: Any,
        *,
        pad_token_id: int | None = None,
        label_pad_token_id: int | None = None,
        image_token_id: int | None = None,
        video_token_id: int | None = None,
    ) -> None:
        """Pad ids default to those of the loader's collator, or else to the batches' own padding.

        Images are matched to samples by `text_img_num`, then the token ids (default: the config's
        `img_context_token_id`), then `mm_token_type_ids`. With none of these, every sample needs exactly one.
        """
        super().__init__(sorting_algo_name)
        if _host.argument("encoder_dp_balance"):
            raise ValueError("encoder_dp_balance would move the images a second time; switch off one of the two")
        self.virtual_pipeline_model_parallel_size, self.len_model = virtual_pipeline_model_parallel_size, len_model
        self.train_data_iterator = train_data_iterator
        config, self.image_encoder_dp = load_config(Path(model_config_path), is_size_name), _host.group("dp").size()
        if _host.argument("hetero_parallel"):
            sizes = read_layouts(config).get("image_encoder", {})
            self.image_encoder_dp = dist.get_world_size() // math.prod(sizes.get(dim, 1) for dim in ("tp", "cp", "pp"))
        if self.image_encoder_dp == 1:
            warnings.warn("the image encoder has one data-parallel replica, so balancing gains nothing", stacklevel=2)
        collator = _find_collator(train_data_iterator)
        if pad_token_id is None:
            pad_token_id = _host.option(collator, "tokenizer.pad_token_id")
        if label_pad_token_id is None:
            label_pad_token_id = _host.option(collator, "label_pad_token_id")
        padding = {"input_ids": pad_token_id, "attention_mask": 0, "labels": label_pad_token_id}
        self.txt_padding_dict = {name: value for name, value in padding.items() if value is not None}
        self._token_ids = {"image": image_token_id, "video": video_token_id}
        self._configs_token_id = _host.option(config, "img_context_token_id")
        self._has_warned = False

    def build_balanced_train_data_iterator(
        self,
        is_vit_last_stage: bool = False,
        max_batch_capacity: int | None = None,
        micro_batch_size: int | None = None,
        num_microbatches: int | None = None,
        data_type: str = "Unknown data",
        **kwargs: Any,
    ) -> PrefetchMicroBatchIterator | list[PrefetchMicroBatchIterator]:
        """Take one batch of `micro_batch_size * num_microbatches` samples, and give its balanced micro-batches."""
        group = _host.group("dp")
        try:
            size = as_int("micro_batch_size", micro_batch_size or _host.argument("micro_batch_size"), minimum=1)
            options = {"image_encoder_dp": self.image_encoder_dp, "max_batch_capacity": max_batch_capacity or size}
            same = {"sorting_algo": comparable(self.sorting_algo), "num_microbatches": num_microbatches, **options}
            pool = Pool(partial(self._read_batch, size), self._options(size), group, **same)
        except Exception:
            with all_gather_metadata(group):  # The other ranks are waiting in the pool's first all-gather.
                raise
        if (step := pool.next_step()) is None:
            raise StopIteration
        owners, held = step.loaded.ranks, np.bincount(step.loaded.ranks, minlength=group.size())
        if (held != size * (count := num_microbatches or int(held.max()) // size)).any():
            raise ValueError(f"every rank needs {count} micro-batches of {size} samples, but they have {held.tolist()}")
        destinations, places = run_algorithm(
            self.sorting_algo, owners, step.costs.astype(np.int64), len(held), **options
        )
        if ((assigned := np.bincount(destinations, minlength=group.size())) != held).any():
            raise ValueError(
                f"the sorting algorithm must leave each rank {held[0]} samples, but gave {assigned.tolist()}"
            )
        samples, _ = pool.move(step, destinations)

        constants, arrived = nested(step.batches[0].constants), sorted(samples)
        if constants and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{list(constants)} stay on their rank, and are copied into each micro-batch", stacklevel=2)
        self.state_buffer[data_type] = {PLACES: torch.from_numpy(places[arrived]), _CONSTANTS: constants}
        planned = self.divide_data_based_on_split([samples[index] for index in arrived], data_type)
        fields = _by_field(pool.schema, planned, size)
        micro_batches = self.collate_fn(fields, data_type)
        if self.virtual_pipeline_model_parallel_size:
            return [PrefetchMicroBatchIterator(map(dict, micro_batches)) for _ in range(self.len_model)]
        return PrefetchMicroBatchIterator(micro_batches)

    def get_global_balanced_data(
        self,
        balanced_data_batch: Mapping[str, Sequence[Tensor]],
        micro_batch_size: int,
        num_microbatches: int,
        data_type: str = "image",
    ) -> dict[str, list[Any]]:
        """From each field's tensors by source rank, in the order of arrival, to its tensors by micro-batch."""
        options = self._options(micro_batch_size)
        by_source = zip(*balanced_data_batch.values(), strict=True)
        batches = [Batch(dict(zip(balanced_data_batch, parts, strict=True)), options) for parts in by_source]
        schema = Schema(options)
        schema.update([(source, batch.meta) for source, batch in enumerate(batches) if len(batch)])
        samples = [batch.sample(index, schema.kinds) for batch in batches for index in range(len(batch))]
        if len(samples) != micro_batch_size * num_microbatches:
            raise ValueError(
                f"{len(samples)} samples do not make {num_microbatches} micro-batches of {micro_batch_size}"
            )
        return _by_field(schema, self.divide_data_based_on_split(samples, data_type), micro_batch_size)

    def divide_data_based_on_split(self, datas: Any, data_type: str = "image") -> Any:
        """Rows, or the entries of a list, from the order of arrival to the planned one."""
        places = torch.as_tensor(self.state_buffer[data_type][PLACES])
        if len(datas) != len(places):
            raise ValueError(f"there are {len(datas)} rows, but the plan for {data_type!r} has {len(places)}")
        order = places.argsort()
        return datas[order.to(datas.device)] if isinstance(datas, Tensor) else [datas[i] for i in order.tolist()]

    def collate_fn(self, balanced_global_batchs: Mapping[str, Sequence[Any]], data_type: str) -> list[dict[str, Any]]:
        """From each field's values by micro-batch to a dict for each. None stands for a field that one lacks."""
        constants = self.state_buffer.get(data_type, {}).get(_CONSTANTS, {})
        micro_batches = []
        for values in zip(*balanced_global_batchs.values(), strict=True):
            own = {name: value for name, value in zip(balanced_global_batchs, values, strict=True) if value is not None}
            for name, value in constants.items():
                own[name] = {**value, **own.get(name, {})} if isinstance(value, dict) else own.get(name, value)
            micro_batches.append(own)
        return micro_batches

    def _read_batch(self, micro_batch_size: int) -> Batch | None:
        source = self.train_data_iterator
        if (batch := next(source[0] if isinstance(source, list) else source, None)) is None:
            return None
        is_video = batch.get("pixel_values") is None and batch.get("pixel_values_videos") is not None
        if is_video:
            renamed = {old: new for new, old in VIDEO_KEYS.items()}
            batch = {renamed.get(key, key): value for key, value in batch.items() if key not in VIDEO_KEYS}
        options, guess = self._options(micro_batch_size, is_video), self._configs_token_id
        if "image" not in options.token_ids and guess is not None and (batch["input_ids"] == guess).any():
            options = dataclasses.replace(options, token_ids={**options.token_ids, "image": guess})
        return Batch(batch, options)

    def _options(self, micro_batch_size: int, is_video: bool = False) -> Options:
        """`is_video`: the batch's videos have taken the image keys."""
        media, token_ids = dict(STANDARD_MEDIA), dict(self._token_ids)
        if is_video:
            video = media.pop("video")
            fields = {**media["image"].fields, **video.fields}
            media["image"] = dataclasses.replace(media["image"], fields=fields, token_type=video.token_type)
            token_ids = {"image": token_ids["video"]}
        return Options(
            micro_batch_size=micro_batch_size,
            token_ids={name: token for name, token in token_ids.items() if token is not None},
            costs=dict.fromkeys(("text", "audio"), CostModel(linear=0)),
            media=media,
            fill={name: value for name, value in self.txt_padding_dict.items() if name != "attention_mask"},
        )


def _find_collator(iterator: Any) -> Any:
    """Megatron's iterator wraps a generator that cycles over a DataLoader named dl."""
    iterator = iterator[0] if isinstance(iterator, list) and iterator else iterator
    frame = _host.option(iterator, "iterable.gi_frame")
    return None if frame is None else _host.option(frame.f_locals.get("dl"), "collate_fn.data_collator")


def _by_field(schema: Schema, samples: list[Sample], size: int) -> dict[str, list[Any]]:
    """Text is padded to this rank's longest, since pipeline stages expect one shape in a step."""
    length = max(len(sample["input_ids",]) for sample in samples)
    batches = [schema.collate(samples[start : start + size], {}, length) for start in range(0, len(samples), size)]
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {name: [batch.get(name) for batch in batches] for name in (*_KEY_ORDER, *names) if name in names}
