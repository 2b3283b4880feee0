"""Batches of many collators, through `balance_samples` into `patch_model`, against the stock model in one process."""

import random
import warnings
from contextlib import nullcontext
from itertools import accumulate, pairwise

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from pymmperf import balance_samples, find_documents, loss_denominator, patch_model
from tests.support.grid import from_all_ranks
from tests.support.parallel_reference import MODES, step_loss
from tests.support.ranks import on_ranks
from tests.support.stock_models import IMAGE, WORDS, make_batch, tiny
from tests.support.toy_samples import text

PACKED = ("positions", "padded positions", "cu_seq_lens", "numbered mask")
STYLES = ("no mask", "no mask, shifted", "right", "left", "left with positions", "holes", "images", *PACKED)


def padded(rows, fill=0, side="right"):
    return pad_sequence(rows, batch_first=True, padding_value=fill, padding_side=side)


def image_batch(rng):
    """Like LLaMA-Factory's collator, it gives a batch without images a dummy one under a mask of 0."""
    rows = [make_batch("qwen2_5_vl", rng.randrange(99), rng.choice([0, 0, 2]), words=rng.randint(2, 7)) for _ in "ab"]
    ids, grids = [row["input_ids"][0] for row in rows], [row["image_grid_thw"] for row in rows if len(row) > 3]
    masks, spans = [torch.ones_like(x) for x in ids], [[(0, len(x))] for x in ids]
    if not grids:
        ids[0], masks[0] = F.pad(ids[0], (0, 16), value=IMAGE), F.pad(masks[0], (0, 16))
    grid, ids = torch.cat(grids or [torch.tensor([[1, 8, 8]])]), padded(ids)
    batch = {"input_ids": ids, "attention_mask": padded(masks), "mm_token_type_ids": (ids == IMAGE).int()}
    batch["labels"] = ids.masked_fill((ids >= WORDS) | (padded(masks) == 0), -100)
    pixels = torch.randn(int(grid.prod(1).sum()), 24, generator=torch.Generator().manual_seed(rng.randrange(99)))
    return batch | {"pixel_values": pixels, "image_grid_thw": grid}, spans


def collate(style, rng):
    """Return a batch, and for each row the (start, stop) of its documents."""
    if style == "images":
        return image_batch(rng)
    count = 1 if style.startswith("no mask") or style in PACKED[:3] else rng.randint(1, 3)
    rows = [[rng.randint(2, 8) for _ in range(rng.randint(1, 3) if style in PACKED else 1)] for _ in range(count)]
    side = "left" if style.startswith("left") else "right"
    ids = [torch.tensor([rng.randrange(WORDS) for _ in range(sum(row))]) for row in rows]
    positions = [torch.cat([torch.arange(n) for n in row]) for row in rows]
    masks = [(x == 0).cumsum(0) for x in positions]
    if style == "holes":
        masks = [x.index_fill(0, torch.arange(len(x))[2:-2], 0) for x in masks]
    prompt = rng.choice([1, 3] if side == "left" else [0, 0, 3])  # A prompt of 3 leaves some documents no label.
    labels = [
        x.masked_fill((at < prompt) | (mask == 0), -100) for x, at, mask in zip(ids, positions, masks, strict=True)
    ]
    if style in PACKED:  # The stock loss knows no documents.
        labels = [x.masked_fill(at == 0, -100) for x, at in zip(labels, positions, strict=True)]
    batch = {"input_ids": padded(ids, 1, side), "labels": padded(labels, -100, side), "use_cache": False}
    if style in (*PACKED[:3], "left with positions"):
        batch["position_ids"] = padded(positions, int(side == "left"), side)
    if style not in PACKED[:3] and not style.startswith("no mask"):
        batch["attention_mask"] = padded(masks, 0, side)
    if style == "no mask, shifted":
        batch["labels"][:, 0] = -100  # With shifted labels, "sqrt_weighted" cannot see this one.
        batch["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    if style == "padded positions":
        fills = {"input_ids": 1, "labels": -100, "position_ids": 0}
        batch |= {name: F.pad(batch[name], (0, 3), value=fill) for name, fill in fills.items()}
    if style == "cu_seq_lens":
        batch["cu_seq_lens_q"] = torch.tensor([0, *accumulate(rows[0])])
    starts = [batch["input_ids"].shape[1] - sum(row) if side == "left" else 0 for row in rows]
    return batch, [list(pairwise(accumulate(row, initial=start))) for row, start in zip(rows, starts, strict=True)]


def documents_by_row(stock, batch, spans):
    """Each document's summed loss, and its labels after and before shifting."""
    logits = stock(**{name: x for name, x in batch.items() if not name.endswith("labels")}).logits
    for scores, labels, row in zip(logits, batch["labels"], spans, strict=True):
        yield [
            (
                F.cross_entropy(scores[a : b - 1], labels[a + 1 : b], reduction="sum"),
                int((labels[a + 1 : b] >= 0).sum()),
                int((labels[a:b] >= 0).sum()),
            )
            for a, b in row
        ]


def flat_gradient(model):
    return torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in model.parameters()])


@pytest.mark.parametrize("mode", MODES)
@on_ranks(2)
def test_any_collator_gives_one_processes_loss_and_gradients(mode):
    rng, models = random.Random(mode), {name: (tiny(name), tiny(name)) for name in ("llama", "qwen2_5_vl")}
    for model, _ in models.values():
        patch_model(model, loss_mode=mode)
    for style in (*STYLES, "images"):
        model, stock = models["qwen2_5_vl" if style == "images" else "llama"]
        loaders = [[collate(style, rng) for _ in range(count)] for count in rng.choice([(2, 1), (3, 0), (2, 3)])]
        options = {"micro_batch_size": rng.choice([None, 1, 2, 3]), "pad_to_multiple": rng.choice([1, 16])}
        options = {} if style == "cu_seq_lens" else options | {"side": rng.choice([None, "left", "right"])}
        balancer = balance_samples([batch for batch, _ in loaders[dist.get_rank()]], batches_per_step=3, **options)
        batches, origins = zip(*[(batch, balancer.origins) for batch in balancer], strict=True)

        is_shifted = "shift_labels" in batches[0]
        denominator = loss_denominator(
            [batch["shift_labels" if is_shifted else "labels"] for batch in batches],
            mode=mode,
            cu_seqlens=[find_documents(batch).bounds for batch in batches] if style in PACKED else None,
            shifted=is_shifted,
        )
        found = torch.zeros(1)
        for batch in batches:
            (loss := model(**batch, loss_denominator=denominator).loss).backward()
            found += loss.detach()
        found = torch.cat([found, flat_gradient(model)]) / 2
        dist.all_reduce(found)

        rows = [[row for each in loader for row in documents_by_row(stock, *each)] for loader in loaders]
        replicas = [
            [[document for rank, index in batch for document in rows[rank][index]] for batch in own if batch]
            for own in from_all_ranks(origins)
        ]
        (expected := step_loss(mode, replicas, one_denominator=True)).backward()
        expected = torch.cat([expected.detach()[None], flat_gradient(stock)])
        assert found[0].item() == pytest.approx(expected[0].item(), rel=1e-5), (style, options)
        assert (found - expected)[1:].norm() <= 1e-4 * expected[1:].norm(), (style, options)
        model.zero_grad(), stock.zero_grad()


def row(length):
    ids = torch.arange(1, length + 1)[None]
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_after_a_packed_row_is_no_sample(side):
    model, documents = tiny("llama"), [row(5), row(3)]
    expected = sum(model(**document).loss for document in documents) / 2
    packed = {name: torch.cat([document[name] for document in documents], 1) for name in ("input_ids", "labels")}
    packed |= {"position_ids": packed["input_ids"] - 1, "use_cache": False}
    with pytest.warns(RuntimeWarning, match="padded on the right") if side == "left" else nullcontext():
        (batch,) = balance_samples([packed], pad_to_multiple=16, side=side)
    patch_model(model, loss_mode="sample_mean")
    assert batch["input_ids"].shape == (1, 16)
    torch.testing.assert_close(model(**batch).loss, expected)
    with pytest.warns(RuntimeWarning, match="flash attention separates documents"):
        (batch,) = balance_samples([packed, packed], batches_per_step=2, micro_batch_size=2)
    torch.testing.assert_close(model(**batch).loss, expected)


@pytest.mark.parametrize("multiple", [1, 8])
@on_ranks(2)
def test_a_dummy_sample_does_not_count(multiple):
    batches = list(balance_samples([row(4), row(5)][dist.get_rank() :], batches_per_step=2, pad_to_multiple=multiple))
    assert len(batches) == 2 and all(batch["labels"].shape[1] % multiple == 0 for batch in batches)
    for mode in ("sample_mean", "micro_batch_mean"):
        assert loss_denominator([batch["labels"] for batch in batches], mode=mode) == 3 / 2


def test_left_padding_brings_its_mask_and_leaves_the_stock_loss():
    model = tiny("llama")
    (batch,) = balance_samples([row(9), row(4)], batches_per_step=2, micro_batch_size=2, side="left")
    assert batch["attention_mask"].tolist() == [[1] * 9, [0] * 5 + [1] * 4]
    torch.testing.assert_close(model(**batch).loss, (8 * model(**row(9)).loss + 3 * model(**row(4)).loss) / 11)


@pytest.mark.parametrize("mode", ["sample_mean", "token_mean", "sqrt_weighted"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_labels_alone_give_the_denominator_of_rows_that_are_not_packed(mode, side):
    model, stock = tiny("llama"), tiny("llama")
    rows = [row(n) | {"position_ids": torch.arange(n)[None]} for n in (9, 4)]
    samples = [(stock(**each).loss * (n - 1), n - 1, n) for each, n in zip(rows, (9, 4), strict=True)]
    (batch,) = balance_samples(rows, batches_per_step=2, micro_batch_size=2, side=side)
    patch_model(model, loss_mode=mode)
    loss = model(**batch, loss_denominator=loss_denominator([batch["labels"]], mode=mode)).loss
    torch.testing.assert_close(loss, step_loss(mode, [[samples]]))


def test_a_default_mask_shows_the_sample_and_hides_the_padding():
    batches = [text([3]), {"input_ids": torch.tensor([[2, 2]])}]
    (batch,) = balance_samples(batches, batches_per_step=2, micro_batch_size=2, fill={"attention_mask": 1})
    assert batch["attention_mask"].int().tolist() == [[1, 1, 1], [1, 1, 0]]


@pytest.mark.parametrize("options", [{}, {"token_ids": {"image": IMAGE}}], ids=["no clue", "token_ids"])
def test_a_masked_dummy_image_stays_with_its_row_and_is_not_the_padding(options):
    model, ids = tiny("llava"), torch.tensor([[1, 2, 3, 4] + [IMAGE] * 16])
    dummy = {"input_ids": ids, "attention_mask": (ids != IMAGE).long(), "labels": ids.masked_fill(ids == IMAGE, -100)}
    dummy["pixel_values"] = torch.randn(1, 3, 8, 8)
    later = row(3) | {"attention_mask": torch.ones(1, 3).long()}
    first, second = balance_samples([dummy, later], pad_to_multiple=8, **options)
    assert second["input_ids"].tolist() == [[1, 2, 3, 0, 0, 0, 0, 0]]
    expected = model(**dummy).loss
    patch_model(model)
    torch.testing.assert_close(model(**first).loss, expected)


def test_a_value_that_differs_between_batches_is_not_swapped_in_silence():
    batches = [text([2], weight=0.5, task="sft"), text([9], weight=2.0, task="sft")]
    with pytest.warns(RuntimeWarning, match="weight differs between batches") as caught:
        list(balance_samples(batches, batches_per_step=2))
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(balance_samples(batches, batches_per_step=2, fields={"weight": "batch"}))


def test_a_shifted_label_on_a_rows_last_token_survives_padding():
    model, ids = tiny("llama"), torch.arange(9)[None]
    batch = {"input_ids": ids[:, :-1], "labels": ids[:, :-1], "shift_labels": ids[:, 1:], "use_cache": False}
    batch["position_ids"] = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]])
    patch_model(model, loss_mode="sample_mean")
    (padded_batch,) = balance_samples([batch], pad_to_multiple=16)
    assert padded_batch["input_ids"].shape == (1, 16)
    logits = tiny("llama")(**batch).logits[0]
    expected = (F.cross_entropy(logits[:4], ids[0, 1:5]) + F.cross_entropy(logits[5:], ids[0, 6:])) / 2
    torch.testing.assert_close(model(**padded_batch).loss, expected)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"side": "left", "micro_batch_size": 2}, [[2, 3, 4, 5], [-100, -100, 7, 8]]),
        ({"pack": True}, [[2, 3, 4, 5, 7, 8]]),
    ],
)
def test_labels_that_are_shifted_already_stay_with_their_tokens(options, expected):
    ids = torch.tensor([[1, 2, 3, 4], [6, 7, 0, 0]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": (ids + 1).masked_fill(ids == 0, -100)}
    (only,) = balance_samples([batch], **options)
    assert only["labels"].tolist() == expected
