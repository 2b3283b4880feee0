"""Both balancers, their algorithms and their iterator."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pymmperf.compat.mindspeed import data_balance as balance
from tests.support.compat_balancers import (
    GLOBAL,
    MICRO,
    OURS,
    global_balancer,
    one_step,
    own_images,
    with_one_image_each,
)
from tests.support.grid import from_all_ranks, mixed_backends
from tests.support.helpers import golden
from tests.support.hosts import configured
from tests.support.ranks import on_ranks
from tests.support.toy_samples import IMAGE, PAD, VIDEO, assert_same, collate


def table(lengths):
    return torch.tensor([[rank, index, n] for rank, own in enumerate(lengths) for index, n in enumerate(own)]).view(
        -1, 3
    )


def test_the_recorded_tables(backend):
    for case in golden("sort_global"):
        options = {name: case[name] for name in ("num_replicas", "image_encoder_dp", "max_batch_capacity")}
        found = balance.post_global_balancing_greedy_without_pad(table(case["lengths"]), **options)
        assert type(found) is tuple and [rows.tolist() for rows in found] == case["out"]
    for case in golden("sort_mbs"):
        found = balance.post_mbs_balancing_greedy_without_pad(table(case["lengths"]), case["num_replicas"])
        assert [[row.tolist() for row in rows] for rows in found] == case["out"] and type(found[0]) is list


def test_the_third_algorithm_balances_every_micro_step(backend):
    found = balance.SORTING_ALGO_FUNC[OURS](table([[80, 70, 60, 50], [4, 3, 2, 1]]), 2, max_batch_capacity=1)
    by_step = zip(*(rows[:, 2].tolist() for rows in found), strict=True)
    assert list(map(sorted, by_step)) == [[70, 80], [50, 60], [3, 4], [1, 2]]


def test_capacities_have_a_default_and_clear_errors(backend):
    rows = table([[4, 3], [2, 1]])
    assert [x[:, 2].tolist() for x in balance.post_global_balancing_greedy_without_pad(rows, 2)] == [[4, 1], [3, 2]]
    for options in ({"max_batch_capacity": 3}, {"max_batch_capacity": 1, "image_encoder_dp": 4}):
        with pytest.raises(ValueError, match="do not divide the 4 rows"):
            balance.post_global_balancing_greedy_without_pad(rows, 2, **options)
    with pytest.raises(KeyError, match="no sorting algorithm is named 'best'"):
        balance.MBSImageDataBalance("best")


@on_ranks(2)
def test_samples_move_in_the_algorithms_order_and_text_is_padded_to_the_ranks_longest():
    case, rank = golden("sort_global")[2], dist.get_rank()
    expected = [row[2] for row in case["out"][rank]]
    for keys in (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")):
        with mixed_backends():
            batches = one_step(
                global_balancer(iter([with_one_image_each(case["lengths"][rank], keys, task="sft")])), 2, 2
            )
        whole = with_one_image_each(expected)
        assert list(batches[0]) == ["image_grid_thw", "pixel_values", *balance.TXT_ELEM_LIST, "task"]
        assert_same({key: torch.cat([batch[key] for batch in batches]) for key in whole}, whole)


@on_ranks(2, 3)
def test_any_images_beside_video_with_left_padding_and_extra_fields():
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "pad_token_id": PAD, "label_pad_token_id": -1}
    for algorithm, side in ((GLOBAL, "left"), (OURS, "right")):
        steps = [[24 * step + 6 * dist.get_rank() + i for i in range(6)] for step in range(3)]
        loaded = [collate(numbers, side) for numbers in steps]
        for batch in loaded:
            batch.pop("input_features", None), batch.pop("feature_attention_mask", None)
        balancer = global_balancer(iter(loaded), algorithm, **ids)
        for numbers in steps:
            batches = one_step(balancer, 2, 3)
            seen = [n for batch in batches for n in batch["number"].flatten().tolist()]
            assert sorted(itertools.chain(*from_all_ranks(seen))) == sorted(itertools.chain(*from_all_ranks(numbers)))
            whole = collate(seen, side)
            for key in (
                "input_ids",
                "labels",
                "attention_mask",
                "pixel_values",
                "pixel_values_videos",
                "video_grid_thw",
            ):
                assert torch.equal(
                    torch.cat([batch[key] for batch in batches if key in batch] or [torch.empty(0)]),
                    whole.get(key, torch.empty(0)),
                ), key
            assert all(batch["number"].shape == (2, 1) for batch in batches)
            assert torch.equal(torch.cat([batch["position_ids"] for batch in batches], 1), whole["position_ids"])
            assert [name for batch in batches for name in batch["meta"]["name"]] == whole["meta"]["name"]
        with pytest.raises(StopIteration):
            one_step(balancer, 2, 3)


@on_ranks(2)
def test_text_only_ranks_work_and_other_errors_raise_on_all():
    rank, good = dist.get_rank(), with_one_image_each([5, 9])
    only_text = {key: good[key] for key in balance.TXT_ELEM_LIST}
    counted = {**good, "text_img_num": torch.tensor([2, 0])}
    by_token = {**good, "input_ids": torch.tensor([[50, 1, 50, 1, 1, 1], [1] * 6])}
    for batches, images in (
        ([counted, only_text], [0, 2]),
        ([by_token, only_text], [0, 2]),
        ([only_text, only_text], [0, 0]),
    ):
        (batch,) = one_step(global_balancer(iter([batches[rank]])), 2, 1)
        assert sorted(from_all_ranks(len(batch.get("image_grid_thw", ())))) == images
    three = {**good, **{key: value for key, value in with_one_image_each([1, 2, 3]).items() if key not in only_text}}
    for bad, pattern in ((three, "2 samples have 3 image items"), (with_one_image_each([5]), r"they have \[2, 1\]")):
        with pytest.raises(ValueError, match=pattern):
            one_step(global_balancer(iter([bad if rank else good])), 2, 1)
    with configured(args={"encoder_dp_balance": True}), pytest.raises(ValueError, match="encoder_dp_balance"):
        global_balancer(iter([]))
    with configured(args={"hetero_parallel": True}), pytest.warns(UserWarning, match="one data-parallel replica"):
        assert global_balancer(iter([])).image_encoder_dp == 1


@on_ranks(2)
def test_a_users_algorithm_the_collators_pad_ids_and_virtual_stages():
    def cycle(dl):
        yield from dl.batches

    collator = SimpleNamespace(tokenizer=SimpleNamespace(pad_token_id=77), label_pad_token_id=-7)
    batches = [with_one_image_each([[7, 2], [14, 4]][dist.get_rank()], step=1), with_one_image_each([7, 7])]
    generator = cycle(SimpleNamespace(batches=batches, collate_fn=SimpleNamespace(data_collator=collator)))
    iterator = type("Rerun", (), {"iterable": generator, "__next__": lambda self: next(self.iterable)})()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(balance.SORTING_ALGO_FUNC, "swap", lambda rows, ranks, **_: rows.flip(0).chunk(ranks))
        balancer = global_balancer(iterator, "swap", stages=2)
    assert balancer.txt_padding_dict == {"input_ids": 77, "attention_mask": 0, "labels": -7}
    for stage in one_step(balancer, 2, 1):
        (batch,) = stage
        assert batch["labels"].tolist() == [[[5] * 5, [1] + [-7] * 4], [[3] * 3, [1, -7, -7]]][dist.get_rank()]
        assert batch["input_ids"][1, -1] == 77 and batch["step"] == 1
    (batch,) = one_step(balancer, 2, 1)[0]
    assert "step" not in batch and batch["input_ids"].shape == (2, 1)


@on_ranks(2)
def test_a_subclass_can_use_the_shared_flow():
    case, balancer = golden("sort_global")[2], global_balancer(iter([]))
    fields, lengths = balancer._split_batch_data({**with_one_image_each(case["lengths"][dist.get_rank()])})
    for key in balance.TXT_ELEM_LIST:
        fields[key] = torch.nn.functional.pad(fields[key], (0, 8 - fields[key].shape[1]))
    arrived = balancer._data_balance(lengths, fields, None, "image", max_batch_capacity=2)
    batches = balancer.collate_fn(balancer.get_global_balanced_data(arrived, 2, 2), "image")
    expected = with_one_image_each([row[2] for row in case["out"][dist.get_rank()]])
    for key in ("pixel_values", "image_grid_thw", "input_ids"):
        assert torch.equal(torch.cat([batch[key] for batch in batches]), expected[key])
    with pytest.raises(TypeError, match=r"abstract.*_all_gather_data_lengths.*_rank_table_mapping.*_split_batch_data"):
        balance.BaseDataBalance(GLOBAL)


@on_ranks(3)
def test_images_move_in_the_recorded_order_and_features_return_with_their_gradient():
    case, rank = golden("sort_mbs")[2], dist.get_rank()
    batch = own_images(case["lengths"][rank])
    for merge, kind in ((1.0, "image"), (2.0, "video")):
        balancer = balance.MBSImageDataBalance(MICRO, merge)
        with mixed_backends():
            pixels, grid = balancer.get_image_balance_data(batch, kind)
        assert grid[:, 2].tolist() == [row[2] for row in sorted(case["out"][rank], key=lambda row: row[0])]
        assert pixels.long().flatten().tolist() == grid[:, 2].repeat_interleave(grid[:, 2]).tolist()
        features, expected = (x.view(-1, int(merge**2), 1).sum(1) for x in (pixels, batch["pixel_values"]))
        hidden, deepstack = balancer.reverse_img_balance_data(features, [features * 2])
        torch.testing.assert_close((hidden, *deepstack), (expected, expected * 2))
        assert torch.equal(
            torch.autograd.grad(hidden.sum() * rank, batch["pixel_values"])[0],
            torch.full_like(batch["pixel_values"], rank),
        )
        hidden, deepstack = balancer.reverse_img_balance_data(features, None, require_grad=False)
        assert not hidden.requires_grad and deepstack == []


@on_ranks(3)
def test_fewer_images_than_ranks():
    for algorithm, blank in ((MICRO, False), (OURS, True)):
        balancer, batch = (
            balance.MBSImageDataBalance(algorithm, 2, blank_when_idle=blank),
            own_images([[], [], [8, 4]][dist.get_rank()], 3),
        )
        pixels, _ = balancer.get_image_balance_data(batch if dist.get_rank() else dict.fromkeys(batch))
        assert sorted(from_all_ranks(len(pixels))) == [4 * blank, 4, 8]
        hidden, _ = balancer.reverse_img_balance_data(pixels[::4], [])
        hidden.sum().backward()
        assert torch.equal(hidden, batch["pixel_values"][::4])


@on_ranks(2)
def test_each_call_has_its_own_plan():
    balancer = balance.MBSImageDataBalance(MICRO)
    lengths = [[[4, 3, 5], [1]], [[5, 4, 3], [1]], [[2], [9, 8]]]
    batches = [own_images(each[dist.get_rank()]) for each in lengths]
    moved = [balancer.get_image_balance_data(batch)[0] for batch in batches]
    for index in (2, 0, 1):
        assert torch.equal(balancer.reverse_img_balance_data(moved[index], None)[0], batches[index]["pixel_values"])
    with pytest.raises(ValueError, match=r"features have \[5, 6\] rows"):
        balancer.reverse_img_balance_data(moved[0][1:], None)
    balancer.get_image_balance_data(batches[0])  # Never reversed.
    for _ in range(2):
        pixels, _ = balancer.get_image_balance_data(batches[1])
        with pytest.warns(UserWarning, match="several unreversed calls"):
            assert torch.equal(balancer.reverse_img_balance_data(pixels, None)[0], batches[1]["pixel_values"])


def test_the_iterator_passes_on_errors_and_stops_at_once():
    class Stuck(torch.Tensor):
        def cpu(self):
            raise OSError("no copy")

    first, later = {"x": torch.ones(1)}, {"x": [torch.zeros(1), (None, "a")]}
    with balance.PrefetchMicroBatchIterator([first, later, torch.ones(1).as_subclass(Stuck), None, 5]) as batches:
        assert next(batches) is first and next(batches) == later
        with pytest.raises(OSError, match="no copy"):
            next(batches)
        assert next(batches) is None
    assert list(batches) == list(balance.PrefetchMicroBatchIterator([])) == []
