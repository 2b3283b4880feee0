"""Gemma's two-way attention inside an image under `balance_tokens`, against the stock model and its dense masks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pymmperf import patch_model
from pymmperf.balance.tokens.layout import TokenLayout
from tests.support.out_of_memory import running_out_of_memory, skips_step
from tests.support.padded_batches import collate, free_exchanges
from tests.support.ranks import on_ranks
from tests.support.stock_models import make_batch, shard_by_block, tiny
from tests.support.stock_reference import assert_follows, ddp

TYPES = {"gemma3_vl": "token_type_ids", "gemma4": "mm_token_type_ids"}


def with_blocks(name, length, *blocks):
    """Text with runs that the token types mark. The masks follow the types, so no pixels are needed."""
    batch = make_batch(name, 3 * length, words=length - 1)
    for start, stop in blocks:
        batch[TYPES[name]][0, start:stop] = 1
    return batch


def steps_of(name, ranks, side="right"):
    steps = [
        [[(260, (0, 9), (30, 70), (71, 73), (95, 200), (240, 260))], [(3,)], [(5, (1, 4))], [(2,)]],
        [[(9,), (4,)], [(60, (2, 58)), (12, (5, 12)), (11,)], [(6,)], [(7, (0, 7))]],
    ]
    return [[collate([with_blocks(name, *row) for row in rows], side) for rows in step[:ranks]] for step in steps]


@pytest.mark.parametrize(
    "name, config, side",
    [("gemma3_vl", {}, "left"), ("gemma3_vl", {"attn_implementation": "eager"}, "right"), ("gemma4", {}, "right")],
)
@on_ranks(4)
@free_exchanges()
def test_cuts_inside_images(name, config, side):
    model, stock = (tiny(name, **config) for _ in range(2))
    handle, ranks = patch_model(model, balance_tokens=True), dist.get_world_size()
    model.activation_checkpointing_enable()
    wrapped = shard_by_block(model) if side == "left" else ddp(model)
    with mock.patch.object(TokenLayout, "report", autospec=True, side_effect=TokenLayout.report) as reported:
        assert_follows(model, wrapped, stock, steps_of(name, ranks, side))
    assert handle.calls["balance_tokens"] == 2
    assert all(call.args[0]._ahead.any() for call in reported.call_args_list)  # Each step has cut inside a block.


@pytest.mark.parametrize("name", TYPES)
def test_the_blocks_change_the_loss(name):
    model = tiny(name)
    assert abs(model(**with_blocks(name, 20, (2, 18))).loss - model(**with_blocks(name, 20)).loss) > 1e-3


@pytest.mark.parametrize("name", TYPES)
def test_packed_rows_and_masked_images(name):
    model, stock = tiny(name), tiny(name)
    handle = patch_model(model, balance_tokens=True)
    packed = {"position_ids": torch.cat([torch.arange(8), torch.arange(12)])[None], "use_cache": True}
    hidden = {"attention_mask": (torch.arange(20) < 14)[None].long()}
    hidden["labels"] = with_blocks(name, 20)["labels"].masked_fill(hidden["attention_mask"] == 0, -100)
    balanced = [with_blocks(name, 20) | packed, with_blocks(name, 20, (3, 9), (14, 20)) | hidden]
    assert_follows(model, model, stock, [[batch] for batch in balanced], replica=0)
    assert handle.calls["balance_tokens"] == 2
    for batch, reason in ((packed, "packed rows hold images"), (hidden, "hides a part of an image")):
        with pytest.warns(RuntimeWarning, match=reason):
            assert_follows(model, model, stock, [[with_blocks(name, 20, (10, 16)) | batch]], replica=0)
    with pytest.raises(ValueError, match=f"{TYPES[name]} must have the text's shape"):
        model(**with_blocks(name, 20) | {TYPES[name]: torch.zeros(1, 19)})


def test_logits_to_keep_does_not_shorten_the_packed_row():
    """Gemma 4 leaves the other positions out of its last layers."""
    model, stock, batch = tiny("gemma4"), tiny("gemma4"), steps_of("gemma4", 2, "left")[1][1]
    handle = patch_model(model, balance_tokens=True)
    batch |= {"labels": batch["labels"][:, -5:], "logits_to_keep": 5}
    assert_follows(model, model, stock, [[batch]], replica=0)
    assert handle.tokens.last.padding_dropped


@on_ranks(2)
@pytest.mark.parametrize("path", ["embed_tokens_per_layer", "layers.1.mlp"])
@free_exchanges()
def test_a_rank_that_raises_sends_what_the_others_expect(path):
    model, rank = tiny("gemma4").requires_grad_(False), dist.get_rank()
    model.model.language_model.requires_grad_(True)
    patch_model(model, balance_tokens=True)
    batch = steps_of("gemma4", 2)[0][rank]
    expected = model(**batch).loss
    with running_out_of_memory(model.model.language_model.get_submodule(path), rank == 0):
        assert skips_step(lambda: model(**batch))[0] == (rank == 0)
    assert model(**batch).loss == expected
