"""`share_prefixes` against the stock model, which computes every row of the batch in full."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pymmperf import patch_model
from pymmperf.balance.encoder import duplicates
from tests.support.flash_reference import as_flash_attention, with_flash_attention
from tests.support.out_of_memory import running_out_of_memory, skips_step
from tests.support.padded_batches import collate, free_exchanges
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.shared_prompts import TEXTS, answers, length_of_prompt, tree
from tests.support.stock_models import MULTIMODAL, make_batch, shard_by_block, tiny, with_lora
from tests.support.stock_reference import assert_follows, packed
from tests.support.training import assert_same_gradients, ddp

pytestmark = pytest.mark.filterwarnings("error:pymmperf does not (share|apply share)")


def check(model, stock, *batches):
    assert_follows(model, model, stock, [[batch] for batch in batches], replica=0)


@pytest.mark.parametrize("name", [name for name in MULTIMODAL if name not in ("internvl_inner", "llava_siglip")])
def test_every_family(name):
    content = {"images": 1, "clips": 1}
    handle = patch_model(model := tiny(name), share_prefixes=True)
    check(model, tiny(name), tree(name, **content))
    assert handle.applied == ("fuse_loss", "share_prefixes") and handle.calls["share_prefixes"] == 1
    # The row with other media shares too few tokens to pay.
    assert handle.shared.last.tokens == 5 * length_of_prompt(name, **content) + 2 + 4 + 2
    assert handle.shared.last.items >= 5


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "glm4v", "gemma4", "onevision"])
def test_videos_and_padding_on_the_left(name):
    handle = patch_model(model := tiny(name), share_prefixes=True)
    check(model, tiny(name), tree(name, "left", videos=1))
    assert handle.shared.last.tokens >= 5 * length_of_prompt(name, videos=1) and handle.shared.last.items >= 5


@pytest.mark.parametrize("kernel", ["sdpa", "eager", "flash"])
def test_windows_and_packed_rows(kernel):
    model, stock = (tiny("gemma3" if kernel == "sdpa" else "gemma2") for _ in range(2))  # Gemma 2's is eager.
    handle = patch_model(with_flash_attention(model) if kernel == "flash" else model, share_prefixes=True)
    with as_flash_attention():
        check(model, stock, tree("gemma2"), packed(answers("gemma2", 1, TEXTS)))
    assert handle.calls["share_prefixes"] == 2


def test_only_equal_positions_frame_rates_and_masks_are_shared():
    handle = patch_model(model := tiny("llama"), share_prefixes=True)
    batch = collate(answers("llama", 0, [[1], [2]]))
    positions = torch.arange(batch["input_ids"].shape[1]).repeat(2, 1)
    positions[1, 12:] += 3
    check(model, tiny("llama"), batch | {"position_ids": positions})
    assert handle.shared.last.tokens == 12

    for name, content, key, value in (
        ("qwen2_5_vl", {"videos": 1}, "second_per_grid_ts", [1.0, torch.tensor(2.0)]),
        ("smolvlm", {"images": 1}, "pixel_attention_mask", None),
    ):
        handle, batch = (
            patch_model(model := tiny(name), share_prefixes=True),
            collate(answers(name, 0, [[1], [2]], **content)),
        )
        if value is None:
            (value := batch[key].clone())[1] = True
        check(model, tiny(name), batch | {key: value})
        assert handle.shared.last.tokens == 0


@pytest.mark.parametrize("name, content, dtype", [("llama", {}, torch.int64), ("llava", {"images": 1}, torch.float32)])
def test_rows_that_differ_in_an_unknown_argument_share_nothing(name, content, dtype):
    def add_task(_decoder, args, kwargs):
        states = kwargs["inputs_embeds"] if content else model.get_input_embeddings()(kwargs.pop("input_ids"))
        return args, kwargs | {
            "inputs_embeds": states + kwargs.pop("task")[:, None, None] * torch.arange(states.shape[2])
        }

    batch = collate(answers(name, 0, [[1], [2], [3]], **content)) | {"task": torch.tensor([1, 0, 1], dtype=dtype)}
    for key in batch.keys() & {"input_ids", "attention_mask", "labels"}:  # Enough text before any image to be shared.
        batch[key] = torch.cat([batch[key][:, -2:-1].repeat(1, 12), batch[key]], 1)
    (model := tiny(name)).get_decoder().register_forward_pre_hook(add_task, with_kwargs=True)
    expected, handle = model(**batch).loss, patch_model(model, share_prefixes=True)
    with pytest.warns(RuntimeWarning, match="between rows that differ in task"):
        torch.testing.assert_close(model(**batch).loss, expected)
    assert handle.shared.last.tokens == 12 + length_of_prompt(name, **content)


def test_rows_that_differ_in_a_string_share_nothing():
    handle = patch_model(model := tiny("llama"), share_prefixes=True)
    with pytest.warns(RuntimeWarning, match="between rows that differ in task"):
        model(**collate(answers("llama", 0, [[1], [2]])), task=["translate", "summarise"])
    assert handle.shared.last.tokens == 0


def test_a_branch_never_begins_inside_a_block_that_attends_both_ways():
    handle = patch_model(model := tiny("gemma3_vl"), share_prefixes=True)
    batch = collate(answers("gemma3_vl", 0, [[1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3, 4, 5]]))
    batch["token_type_ids"][:, 2:6] = batch["token_type_ids"][:2, 15:-2] = batch["token_type_ids"][2, 15:] = 1
    check(model, tiny("gemma3_vl"), batch)
    assert handle.shared.last.tokens == 2 * 15


def test_items_are_compared_and_not_only_hashed():
    a, b = torch.zeros(3), torch.ones(3)
    with mock.patch.object(duplicates, "_fingerprint", lambda _: torch.tensor(0)):
        firsts = duplicates.first_copies([[a, a], [b, a], [a, b], [b, a], [a, a], [a, a]], [0, 0, 0, 0, 0, 1])
    assert firsts.tolist() == [0, 1, 2, 1, 0, 5]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_and_lora(use_reentrant):
    model, stock = (with_lora(tiny("qwen3_vl"), "q_proj", "down_proj") for _ in range(2))
    handle = patch_model(model, share_prefixes=True)
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    check(model, stock, tree("qwen3_vl", images=2))
    assert handle.shared.total.calls == 1 and handle.shared.total.items == 10 and handle.shared.total.tokens


def test_autocast_and_a_frozen_encoder():
    model, stock, batch = tiny("qwen2_5_vl"), tiny("qwen2_5_vl"), tree("qwen2_5_vl", images=1)
    handle = patch_model(model, share_prefixes=True, balance_tokens=True)
    for each in (model, stock):
        each.model.visual.requires_grad_(False)
        with torch.autocast("cpu"):
            loss = each(**batch).loss
        loss.backward()
    assert_same_gradients(model, stock, 0.1)
    assert handle.shared.last.items == 5 and handle.shared.last.tokens


def test_the_reference_pass_shares_and_generation_does_not():
    stock, batch = tiny("qwen2_5_vl").eval(), tree("qwen2_5_vl", "left", images=1)
    handle = patch_model(model := tiny("qwen2_5_vl").eval(), share_prefixes=True)
    prompt, is_real = {key: x for key, x in batch.items() if key != "labels"}, batch["attention_mask"].bool()
    with torch.no_grad():
        expected = stock(**batch, output_hidden_states=True)
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(each(**prompt, use_cache=False).logits[is_real], expected.logits[is_real])
            assert each._pymmperf_patch.shared.last.items == 5
        torch.testing.assert_close(model(**batch).loss, expected.loss)
        hidden = model.model(**prompt, use_cache=False).last_hidden_state
        torch.testing.assert_close(hidden[is_real], expected.hidden_states[-1][is_real])
        assert handle.calls["share_prefixes"] == 3
        assert torch.equal(model.generate(**prompt, max_new_tokens=2), stock.generate(**prompt, max_new_tokens=2))
        with pytest.warns(RuntimeWarning, match="returns a cache; pass use_cache=False"):
            assert model(**prompt).past_key_values is not None
    assert handle.shared.total.calls == 3


def with_dropout(module):
    module.register_forward_hook(lambda own, _, output: own.extra(output))
    module.extra = torch.nn.Dropout(0.1)


@pytest.mark.parametrize(
    "change, pattern, items",
    [
        (
            lambda x: setattr(x.language_model.layers[1].self_attn, "attention_dropout", 0.1),
            "any tokens.*dropout=0.1",
            5,
        ),
        (lambda x: setattr(x.get_input_embeddings(), "neftune_noise_alpha", 5), "any tokens.*noise_alpha=5", 5),
        (lambda x: with_dropout(x.multi_modal_projector), "tokens from pixel_values on.*Dropout with p=0.1", 5),
        (lambda x: setattr(x.vision_tower.encoder.layers[0].self_attn, "dropout", 0.1), "items of pixel_values", 0),
    ],
)
def test_dropout_says_so_and_leaves_the_rest_shared(change, pattern, items):
    model, batch = tiny("llava"), tree("llava", images=1)
    change(model.model)
    handle = patch_model(model, share_prefixes=True)
    with pytest.warns(RuntimeWarning, match=pattern):
        model(**batch)
    assert handle.shared.last.tokens == 0 and handle.shared.last.items == items * len(batch["pixel_values"]) // 7
    model.eval()(**batch)
    assert handle.shared.last.tokens and handle.shared.last.items


def test_inputs_that_need_gradients_get_their_own():
    model, stock, batch = tiny("llava"), tiny("llava"), tree("llava", images=1)
    patch_model(model, share_prefixes=True)
    text = {key: x for key, x in tree("llava").items() if key != "input_ids"}
    embeddings = stock.get_input_embeddings()(tree("llava")["input_ids"]).detach()
    for others, key, x in ((batch, "pixel_values", batch["pixel_values"]), (text, "inputs_embeds", embeddings)):
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        with pytest.warns(RuntimeWarning, match=f"does not share.*{key}"):
            (model(**others | {key: ours}).loss + stock(**others | {key: theirs}).loss).backward()
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert_same_gradients(model, stock)


def test_what_cannot_share_is_named():
    assert "linear_attn computes shared beginnings for each row" in str(
        patch_model(tiny("qwen3_5"), share_prefixes=True)
    )
    model, text = tiny("llava"), tiny("llama")
    for each in (model, text):
        each.config.get_text_config().is_causal = False
    with pytest.warns(RuntimeWarning, match="only media are shared, because .* not causal"):
        handle = patch_model(model, share_prefixes=True)
    model(**tree("llava", images=1))
    assert handle.shared.last.items and not handle.shared.last.tokens
    with pytest.warns(RuntimeWarning, match="not share_prefixes, because .* not causal"):
        assert "share_prefixes" in patch_model(text, share_prefixes=True).skipped
    patch_model(model := tiny("llama"), share_prefixes=True)
    with pytest.warns(RuntimeWarning, match="which of them scores affects"):
        model(**tree("llama"), scores=torch.ones(7))
    with pytest.warns(RuntimeWarning, match="any tokens in a call in which a label is predicted from padding"):
        model(**(batch := tree("llama")) | {"labels": batch["input_ids"]})


def steps_of(name, side="right"):
    """One rank shares beside a text-only one; both share; and nothing is shared."""
    text, long = collate([make_batch(name, 5)]), [[word] * 30 for word in range(1, 5)]
    return [
        [tree(name, side, images=2), text],
        [collate(answers(name, 1, [[1], [2, 3]]), side), collate(answers(name, 2, long, images=1), side)],
        [text, collate([make_batch(name, 6, images=2, words=30)])],
    ]


@pytest.mark.parametrize(
    "name, side, wrap, balances",
    [
        ("qwen3_vl", "left", ddp, True),
        ("gemma3_vl", "right", shard_by_block, True),
        ("qwen3_5", "right", ddp, True),
        ("qwen2_5_vl", "right", shard_by_block, False),
    ],
)
@on_ranks(2)
@free_exchanges()
def test_on_ranks(name, side, wrap, balances):
    handle = patch_model(model := tiny(name), share_prefixes=True, balance_tokens=balances)
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_follows(model, wrap(model), tiny(name), steps_of(name, side))
    assert handle.calls["share_prefixes"] == 2 - dist.get_rank() and handle.total.items_moved
    assert handle.shared.total.items == (3 if dist.get_rank() else 10)
    if balances and name != "qwen3_5":
        assert handle.tokens.total.cuts >= 3 and handle.tokens.total.imbalance_after < 1.05


@on_ranks(2)
@free_exchanges()
def test_errors_and_calls_of_one_rank():
    model, rank = tiny("llama"), dist.get_rank()
    with pytest.raises(ValueError, match="share_prefixes does not combine with cp_group"):
        patch_model(model, share_prefixes=True, cp_group=dist.group.WORLD)
    handle, batch = patch_model(model, share_prefixes=True, balance_tokens=True), tree("llama")
    with torch.no_grad(), counted_collectives() as counts:
        expected = model(**batch).loss
    assert not counts and handle.calls["share_prefixes"] == 1 and not handle.tokens.total.calls

    own = make_batch("llama", 0) if rank else batch
    model(**own)
    with running_out_of_memory(model.model.layers[0].mlp, rank == 1):
        assert skips_step(lambda: model(**own))[0] == (rank == 1)
    loss = model(**own).loss
    torch.testing.assert_close(loss, tiny("llama")(**own).loss if rank else expected)
