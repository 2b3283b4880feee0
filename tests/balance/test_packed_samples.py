"""`balance_samples(pack=True)` in a loop of one's own, against the stock model on the padded batches."""

import pytest
import torch

from pymmperf import balance_samples, patch_model
from tests.support.padded_batches import collate
from tests.support.parallel_reference import MODES
from tests.support.stock_models import tiny
from tests.support.stock_trainer import samples_of


@pytest.mark.parametrize("name, side", [("llava", "left"), ("qwen2_5_vl", "right")])
def test_packed_rows_give_the_summed_loss_of_their_samples(name, side):
    model, samples = tiny(name), samples_of(name, 4)
    expected = sum(model(**each).loss * (each["labels"][:, 1:] >= 0).sum() for each in samples)
    handle, batches = (
        patch_model(model, loss_mode="token_sum"),
        [collate(samples[:2], side), collate(samples[2:], side)],
    )
    rows = list(balance_samples(batches, batches_per_step=2, patch=handle, pack=True))
    assert [len(row["input_ids"]) for row in rows] == [1, 1] and not any("attention_mask" in row for row in rows)
    assert sum(row["input_ids"].numel() for row in rows) == sum(each["input_ids"].numel() for each in samples)
    torch.testing.assert_close(sum(model(**row).loss for row in rows), expected)


def test_what_cannot_be_packed_is_refused():
    batches = [collate(samples_of("qwen2_5_vl", 2))]
    with pytest.raises(ValueError, match="need M-RoPE's position_ids"):
        list(balance_samples(batches, pack=True))
    with pytest.raises(ValueError, match="does not combine with side"):
        balance_samples(batches, pack=True, side="left")
    with pytest.raises(TypeError, match="patch must be what patch_model returns"):
        balance_samples(batches, patch=tiny("llama"))
    with pytest.raises(ValueError, match="needs attention alone to mix tokens"):
        balance_samples(batches, patch=patch_model(tiny("qwen3_5")), pack=True)


@pytest.mark.parametrize("mode", MODES)
def test_packing_leaves_every_mode_alone_where_first_tokens_have_labels(mode):
    ids = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 0, 0, 0], [8, 9, 3, 0, 0]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
    handle = patch_model(model := tiny("llama"), loss_mode=mode)
    (row,) = balance_samples([batch], patch=handle, pack=True)
    assert row["input_ids"].shape == (1, 10)
    torch.testing.assert_close(model(**row).loss, model(**batch).loss)
