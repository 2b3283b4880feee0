"""Balanced micro-batches, against collating the same samples afresh."""

import gc
import itertools
import random
import re
import threading
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from pymmperf import CostModel, Media, Rows, balance_samples
from pymmperf.balance.samples.schedule import as_given, plan_schedule
from pymmperf.distributed.groups import SOLO
from tests.support.grid import from_all_ranks
from tests.support.helpers import gradients
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.toy_samples import (
    FILL,
    IMAGE,
    PAD,
    TOKEN_IDS,
    Net,
    assert_same,
    collate,
    make_sample,
    numbers_by_rank,
    text,
)


def lengths_in(batches):
    return [batch["attention_mask"].sum(1).tolist() for batch in batches]


@on_ranks(2, 3, 4)
def test_no_sample_is_lost_doubled_or_parted_from_its_media():
    rng, ranks, moved = random.Random(dist.get_world_size()), dist.get_world_size(), 0
    for _ in range(8):
        size, side, pooled = rng.choice([1, 3, 4]), rng.choice(["left", "right"]), rng.randint(1, 3)
        # Ranks run out at different times, and their last batches are short.
        numbers = numbers_by_rank(
            [[size] * rng.randint(0, 4) + [rng.randint(1, size)] * rng.randint(0, 1) for _ in range(ranks)]
        )
        options = {
            "batches_per_step": pooled,
            "micro_batch_size": rng.choice([None, 1, 2]),
            "prefetch": rng.randint(0, 2),
        }
        loader = [collate(batch, side) for batch in numbers[dist.get_rank()]]
        with pymmperf.use_backend(["native", "python"][dist.get_rank() % 2]):
            balancer = balance_samples(loader, token_ids=TOKEN_IDS, fill=FILL, side=side, **options)
            seen = [(batch, balancer.origins) for batch in balancer]
        for batch, origins in seen:
            own = [sum(numbers[rank], [])[index] for rank, index in origins]  # noqa: RUF017
            assert len(own) <= (options["micro_batch_size"] or size)
            if own:
                assert_same(batch, collate(own, side))
            else:
                assert (
                    batch["labels"].tolist() == [[-1]] and batch["attention_mask"].all() and "pixel_values" not in batch
                )
        everyone = from_all_ranks([origins for _, origins in seen])
        assert len({len(steps) for steps in everyone}) == 1
        assert sorted(origin for steps in everyone for origins in steps for origin in origins) == [
            (rank, index) for rank in range(ranks) for index in range(sum(map(len, numbers[rank])))
        ]
        moved += balancer.total.items_moved
    assert moved > 5


@on_ranks(2)
def test_every_micro_step_is_balanced_at_micro_batch_size_one():
    lengths = [[2, 60, 80, 4], [1, 3, 50, 70]][dist.get_rank()]
    balancer = balance_samples([text(lengths)], micro_batch_size=1)
    with counted_collectives() as counts:
        assert lengths_in(balancer) == [[[80], [60], [4], [2]], [[70], [50], [3], [1]]][dist.get_rank()]
    assert "all_to_all" not in counts  # Each rank only had to reorder its own.
    assert (balancer.last.busiest_before, balancer.last.busiest_after, balancer.last.mean_load) == (212, 146, 135)

    balancer = balance_samples([text([[80, 70], [2, 1]][dist.get_rank()])], micro_batch_size=1)
    assert from_all_ranks(lengths_in(balancer)) == [[[80], [1]], [[70], [2]]]
    assert balancer.last.items_moved == 2 and 71 * 9 < balancer.last.bytes_moved < 71 * 9 + 1000


@on_ranks(2)
def test_a_tensor_in_a_list_travels_without_the_rest_of_its_storage():
    lengths, storage = [[80, 70], [2, 1]][dist.get_rank()], torch.arange(100_000)
    boxes = [{"at": storage[n : n + 2], "shape": torch.empty(n, device="meta")} for n in lengths]
    for box in boxes:
        box["at"].unit = "pixels"
    balancer = balance_samples([text(lengths, boxes=boxes)], micro_batch_size=1)
    for batch in balancer:
        length, (box,) = batch["input_ids"].shape[1], batch["boxes"]
        assert box["at"].tolist() == [length, length + 1] and box["at"].unit == "pixels"
        assert box["shape"].is_meta and len(box["shape"]) == length
    assert balancer.last.items_moved == 2 and balancer.last.bytes_moved < 4000


@on_ranks(2)
def test_the_padding_side_and_values_follow_the_batches():
    rows = [[[5, 6, 7, 8], [PAD, 2, 3, 4]], [[110, 111], [PAD, 9]]][dist.get_rank()]
    ids = torch.tensor(rows)
    mask = torch.ones_like(ids).index_put_((torch.tensor(1), torch.tensor(0)), torch.tensor(0))
    (batch,) = balance_samples([{"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -5)}])
    assert sorted(from_all_ranks(batch["input_ids"].tolist())) == [
        [[2, 3, 4], [PAD, 110, 111]],
        [[5, 6, 7, 8], [PAD, PAD, PAD, 9]],
    ]
    assert torch.equal(batch["labels"] == -5, batch["attention_mask"] == 0)


@on_ranks(2, 3, 4)
def test_gradients_of_a_loss_over_the_whole_step_equal_one_processes():
    ranks = dist.get_world_size()
    numbers = numbers_by_rank([[2, 2, 2, 2, 1][: 4 + (rank == 0)] for rank in range(ranks)])
    for wrap in (DistributedDataParallel, fully_shard):
        model, reference, steps = Net(), Net(), 0
        wrapped = wrap(model)
        loader = [collate(batch) for batch in numbers[dist.get_rank()]]
        balancer = balance_samples(loader, batches_per_step=2, micro_batch_size=1, token_ids=TOKEN_IDS)
        for batch in balancer:
            wrapped(**batch).backward()
            if balancer.ends_step:
                in_step = [n for batches in numbers for batch in batches[2 * steps : 2 * steps + 2] for n in batch]
                (reference(**collate(in_step)) / ranks).backward()
                torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-4)
                steps += 1
        assert steps == 3 and balancer.total.items_moved > 0


@on_ranks(2, 3)
def test_one_ranks_bad_batch_raises_on_all_and_the_next_one_works():
    numbers = [n for n in range(30) if len(make_sample(n)["images"]) == 3][:2]
    good, last = collate(numbers), dist.get_world_size() - 1
    mistakes = [
        ({"pixel_values": good["pixel_values"][1:]}, ValueError, "pixel_values has shape .* but its items have"),
        ({"pixel_values": None}, ValueError, "has image_grid_thw, but no pixel_values"),
        ({"input_ids": good["input_ids"].clamp(max=50)}, ValueError, r"\[0, 0\] image tokens .* 6 items"),
        ({"text_img_num": [1, 1]}, ValueError, r"text_img_num is \[1, 1\], but 2 samples have 6 image items"),
        ({"attention_mask": good["attention_mask"][:, 1:]}, ValueError, "attention_mask must be a tensor of shape"),
        ({"labels": good["labels"][:, 1:]}, ValueError, "labels has shape .* not per token"),
        ({"input_ids": None}, ValueError, "needs input_ids"),
        ({"odd": torch.ones(5)}, ValueError, r"odd has shape \[5\]"),
        ({"odd": torch.ones(2, requires_grad=True)}, ValueError, "odd requires a gradient"),
        ({"odd": [1, 2]}, ValueError, "has odd, but one on rank 0 does not"),
        ({"weights": good["weights"].half()}, ValueError, "weights is per token, float32 .* but per token, float16"),
        ({"position_ids": good["input_ids"]}, ValueError, "position_ids is per position, .* but per token"),
    ]
    for change, kind, pattern in mistakes:
        batches = iter(
            balance_samples([{**good, **change} if dist.get_rank() == last else good, good], token_ids=TOKEN_IDS)
        )
        with pytest.raises(kind, match=pattern) as caught:
            next(batches)
        assert len(set(from_all_ranks(str(caught.value)))) == 1 and f"rank {last}" in str(caught.value)
        assert len(next(batches)["input_ids"]) == 2

    unpicklable = text([9, 8] if dist.get_rank() == last else [1, 1], hook=[lambda: 0] * 2)
    with pytest.raises(TypeError, match="hook cannot be sent to another rank"):
        list(balance_samples([unpicklable]))
    with pytest.raises(ValueError, match=f"micro_batch_size=1.* on rank 0 .* micro_batch_size=2.* on rank {last}"):
        list(balance_samples([good], token_ids=TOKEN_IDS, micro_batch_size=1 + (dist.get_rank() == last)))


@on_ranks(2)
def test_an_error_of_the_loader_reaches_every_rank_and_loses_no_batch():
    class Corrupt(OSError):
        pass

    def load(length):
        if length == 4:
            raise Corrupt("truncated image")
        return text([length])

    for prefetch in (0, 2):
        batches = balance_samples(map(load, [[1, 2, 3], [5, 4, 6]][dist.get_rank()]), prefetch=prefetch, filler=False)
        seen = [next(batches)]
        with pytest.raises(OSError) as caught:
            next(batches)
        expected = [(OSError, "on rank 1 of the group: Corrupt: truncated image"), (Corrupt, "truncated image")]
        assert (type(caught.value), str(caught.value)) == expected[dist.get_rank()]
        assert lengths_in([*seen, *batches]) == [[[1], [2], [3]], [[5], [6], []]][dist.get_rank()]


@pytest.mark.parametrize("clue", ["token_ids", "counts", "types"])
def test_two_images_in_one_sample_and_none_in_the_other(clue):
    ids = torch.tensor([[1, 2, 3], [IMAGE, IMAGE, IMAGE]])
    batch = {
        "input_ids": ids,
        "pixel_values": torch.randn(12, 1),
        "image_grid_thw": torch.tensor([[1, 2, 2], [1, 2, 4]]),
    }
    batch |= {"counts": {"text_img_num": [0, 2]}, "types": {"mm_token_type_ids": (ids == IMAGE).int()}}.get(clue, {})
    options = {"token_ids": {"image": IMAGE}} if clue == "token_ids" else {}
    without, with_both = balance_samples([batch], micro_batch_size=1, **options)
    assert "pixel_values" not in without and torch.equal(with_both["pixel_values"], batch["pixel_values"])


def test_without_a_clue_every_sample_needs_one_image():
    batch = text([2, 1], pixel_values=torch.arange(2.0).view(2, 1, 1, 1))
    with pytest.warns(RuntimeWarning, match="assumes one image in each sample.* image token's id"):
        assert [each["pixel_values"].item() for each in balance_samples([batch], micro_batch_size=1)] == [0, 1]
    with pytest.raises(ValueError, match=r"2 samples have 3 image items.* image token's id.* 'text_img_num'"):
        next(balance_samples([text([2, 1], pixel_values=torch.ones(3, 1))]))


def test_a_field_whose_width_happens_to_be_the_batchs_length():
    def run(lengths, **options):
        batches = [text(each, box=torch.ones(2, 4)) for each in lengths]
        return [batch["box"].shape[1] for batch in balance_samples(batches, micro_batch_size=1, **options)]

    assert run([[5, 1], [4, 1]]) == run([[4, 1], [5, 1]], batches_per_step=2) == [4] * 4
    assert run([[4, 1]], fields={"box": "sample"}) == [4, 4] and run([[4, 1]]) == [4, 1]


def test_media_of_the_users_own_and_other_options():
    points = Media(fields={"xyz": Rows(dim=1)}, sizes="points", counts="clouds")
    batch = text(
        [1, 3], xyz=torch.arange(14).view(2, 7), points=[2, 4, 1], clouds=torch.tensor([2, 1]), table=torch.ones(9)
    )
    options = {"media": {"cloud": points}, "costs": {"cloud": CostModel(linear=10)}, "fields": {"table": "batch"}}
    balancer = balance_samples(
        [batch, text([1], extra=torch.ones(1, 1))],
        micro_batch_size=1,
        batches_per_step=2,
        pad_to_multiple=4,
        fill={"extra": 5},
        **options,
    )
    for _ in range(2):
        first, second, third = balancer
    assert (first["xyz"].tolist(), first["points"]) == ([[0, 1, 2, 3, 4, 5], [7, 8, 9, 10, 11, 12]], [2, 4])
    assert second["input_ids"].tolist() == [[3, 3, 3, 0]] and second["table"] is batch["table"]
    assert second["extra"].tolist() == [[5] * 4] and third["extra"].tolist() == [[1, 5, 5, 5]] and "table" not in third
    assert balancer.total.calls == 2 and balancer.last.mean_load == 75


def test_doubt_about_whose_the_items_are():
    ids = torch.tensor([[IMAGE] * 8, [IMAGE, IMAGE, 1, IMAGE, IMAGE, 1, 1, 1]])
    with pytest.raises(ValueError, match=r"\[8, 4\] image tokens in \[1, 2\] runs.* field of counts"):
        list(balance_samples([{"input_ids": ids, "pixel_values": torch.ones(3, 1)}], token_ids=TOKEN_IDS))
    batch = text([3, 1], pixel_values=torch.ones(2, 1), text_img_num=[2, 0], shapes=torch.ones(2, 2))
    with pytest.warns(RuntimeWarning, match="shapes is taken as per-sample, but could be per-item"):
        list(balance_samples([batch]))


def test_padding_never_becomes_a_label():
    batches = [text([n], shift_labels=torch.ones(1, n).long()) for n in (1, 2)]
    (batch,) = balance_samples(batches, batches_per_step=2, micro_batch_size=2)
    assert batch["shift_labels"].tolist() == [[1, -100], [1, 1]]
    mask = torch.tensor([[0, 1], [1, 1]])
    with pytest.warns(RuntimeWarning, match="predicted from the padding"):
        list(balance_samples([{"input_ids": mask, "attention_mask": mask, "labels": mask.where(mask > 0, -100)}]))


def test_images_in_slots_and_the_kind_of_dict():
    pixels = torch.tensor([[0.0, 0, 0], [1, 2, 3], [4, 0, 0]]).view(3, 3, 1, 1, 1)
    batch = UserDict(text([1, 9, 5], pixel_values=pixels, pixel_attention_mask=pixels[:, :, 0] > 0))
    without, three, one = balance_samples([batch], micro_batch_size=1)
    assert type(one) is UserDict and "pixel_values" not in without and "pixel_attention_mask" not in without
    assert torch.equal(three["pixel_values"], pixels[1:2]) and torch.equal(one["pixel_values"], pixels[2:, :1])
    assert_same(*map(dict, (*balance_samples([batch]), batch)))


def test_batches_made_to_a_token_budget_stay_within_it():
    batches = [text(lengths) for lengths in ([64], [2] * 32, [60], [2] * 32)]
    assert sorted(batch["input_ids"].numel() for batch in balance_samples(batches, batches_per_step=4)) == [
        60,
        64,
        64,
        64,
    ]


@on_ranks(2)
def test_packed_batches_move_with_their_boundaries():
    def pack(*lengths):
        ends = torch.tensor([0, *lengths]).cumsum(0).int()
        return {"input_ids": torch.ones(1, sum(lengths)).long(), "cu_seq_lens_q": ends, "max_length_q": max(lengths)}

    contents = {17: (9, 4, 4), 16: (8, 8), 5: (2, 3), 4: (4,)}
    packs = [pack(*contents[total]) for total in [[17, 16], [5, 4]][dist.get_rank()]]
    balancer = balance_samples(packs, batches_per_step=2)
    for batch in balancer:
        assert_same(batch, pack(*contents[batch["input_ids"].shape[1]]))
    assert balancer.last.items_moved == 2
    with pytest.raises(ValueError, match="micro_batch_size must be 1, got 2"):
        list(balance_samples(packs, micro_batch_size=2))


@on_ranks(2)
def test_a_rank_whose_loader_fails_to_start_gets_dummy_samples_of_the_right_shape():
    class Unreadable:
        def __iter__(self):
            raise FileNotFoundError("shard 1")

    batches = balance_samples(Unreadable() if dist.get_rank() else [text([3], target=torch.ones(1, 7))])
    with pytest.raises(FileNotFoundError, match=r"rank 1 .* shard 1"):
        next(batches)
    assert next(batches)["target"].tolist() == [[1 - dist.get_rank()] * 7]


def test_a_new_epoch_waits_for_the_old_ones_thread():
    balancer, before = balance_samples([text([n]) for n in range(1, 9)], prefetch=2), set(threading.enumerate())
    next(iter(balancer))
    (thread,) = set(threading.enumerate()) - before
    epoch = iter(balancer)
    assert not thread.is_alive() and lengths_in(epoch) == [[n] for n in range(1, 9)]


def test_the_prefetching_thread_ends_and_reads_only_so_far():
    assert list(balance_samples([], prefetch=1)) == []
    numbers = itertools.count(1)
    batches = balance_samples((text([n]) for n in numbers), prefetch=2)
    assert lengths_in(itertools.islice(batches, 2)) == [[1], [2]] and lengths_in([next(iter(batches))]) == [[3]]
    del batches
    gc.collect()
    for thread in [thread for thread in threading.enumerate() if thread.name == "pymmperf-prefetch"]:
        thread.join(10)
        assert not thread.is_alive()
    assert next(numbers) <= 6


@pytest.mark.parametrize(
    "options, pattern",
    [
        ({"micro_batch_size": 0}, "at least 1"),
        ({"token_ids": {"images": 3}}, "'image' or 'video' or 'audio', got 'images'"),
        ({"fields": {"x": "tokens"}}, "got 'tokens'"),
        ({"fill": {"input_ids": 0.5}}, "input_ids cannot be padded"),
    ],
)
def test_bad_options(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        list(balance_samples([text([1])], **options))


@on_ranks(2)
def test_ranks_whose_options_differ_all_name_them():
    for options in [
        {"batches_per_step": 2},
        {"token_ids": {"image": 3}},
        {"costs": {"text": CostModel(quadratic=1)}},
        {"media": {"cloud": Media(fields={"xyz": Rows()})}},
        {"fields": {"x": "batch"}, "fill": {"input_ids": 3}},
        {"side": "left", "pad_to_multiple": 8, "filler": False, "tolerance": 0.5},
    ]:
        with pytest.raises(ValueError, match="on rank 1") as caught:
            next(balance_samples([text([2])], **(options if dist.get_rank() else {})))
        assert set(re.findall(r"(\w+)=", str(caught.value))) == set(options)
    alike = [
        {"fill": {"a": 0, "b": 1}, "pad_to_multiple": 2, "prefetch": 1},
        {"fill": {"b": 1.0, "a": 0}, "pad_to_multiple": np.int64(2)},
    ][dist.get_rank()]
    assert lengths_in(balance_samples([text([2])], costs={"text": lambda sizes: sizes}, **alike)) == [[2]]


@pytest.mark.parametrize(
    "options, kind, pattern",
    [
        ({"side": "lft"}, ValueError, "got 'lft'"),
        ({"prefetch": -1}, ValueError, "prefetch must be at least 0"),
        ({"micro_batchsize": 2}, TypeError, "unexpected keyword argument 'micro_batchsize'"),
        ({"batches": 5}, TypeError, "batches must be an iterable"),
    ],
)
@on_ranks(2)
def test_one_ranks_invalid_option_raises_on_all_at_the_first_exchange(options, kind, pattern):
    with counted_collectives() as counts:
        balancer = balance_samples(**{"batches": [text([2])]} | (options if dist.get_rank() else {}))
    assert not counts
    for _ in range(2):
        with pytest.raises(kind, match=f"on rank 1 of the group: .*{pattern}"):
            next(iter(balancer))
    with pytest.raises(kind, match=pattern):
        balance_samples(**{"batches": [text([2])]} | options, group=SOLO)


def test_schedules_are_valid_and_never_slower_than_the_given_order(backend):
    rng = np.random.default_rng(0)
    for _ in range(150):
        ranks, size = (int(x) for x in rng.integers(1, [7, 5]))
        held = rng.integers(0, 9, ranks) + (np.arange(ranks) == 0) if rng.random() < 0.5 else np.full(ranks, size * 3)
        owners = np.repeat(np.arange(ranks), held)
        costs = rng.lognormal(0, 1, len(owners))
        schedule = plan_schedule(costs, np.ones_like(owners), owners, ranks, size, 0.0)
        counts, time = schedule.loads(np.ones_like(costs), ranks), schedule.loads(costs, ranks).max(1).sum()
        assert len(counts) == -(-len(costs) // (ranks * size)) and counts.max() <= size
        assert (counts == 0).sum() == max(0, counts.size - len(costs))
        if held.min() == held.max():
            assert time <= as_given(owners, size).loads(costs, ranks).max(1).sum() + 1e-9
        if size == 1:
            assert time == pytest.approx(np.sort(costs)[::-1][::ranks].sum())
