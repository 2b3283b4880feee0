"""Every family against the stock model, in one process and on two ranks with mixed batches."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from pymmperf import patch_model
from tests.support.helpers import attributes
from tests.support.older_torch import IS_2_7
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.stock_models import MODELS, MULTIMODAL, TEXT_ONLY, make_batch, shard_by_block, tiny
from tests.support.stock_reference import MIXED, assert_follows, assert_same_gradients, batches_of, ddp

EVERYTHING = {"images": 2, "videos": 1, "clips": 2}
BALANCED_IN_0_1_0 = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "omni", "internvl", "llava", "smolvlm", "idefics3")
BALANCED_IN_0_1_0 += ("internvl_inner", "llava_siglip")


@pytest.mark.parametrize("name", MODELS)
def test_only_training_calls_change_and_remove_restores_them(name):
    model, stock, batch = tiny(name), tiny(name), make_batch(name, 0, **EVERYTHING)
    prompt = {key: value for key, value in batch.items() if key != "labels"}
    model(**batch)  # transformers installs hooks of its own on first use.
    before = attributes(model)
    handle = patch_model(model)
    assert handle.applied == ("fuse_loss",) and list(model.state_dict()) == list(stock.state_dict())

    twin = copy.deepcopy(model)
    output, expected = twin(**batch), stock(**batch)
    (output.loss + expected.loss).backward()
    assert output.logits is None and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(output.loss, expected.loss)
    assert_same_gradients(twin, stock)
    as_tuple, stock_tuple = model(**batch, return_dict=False), stock(**batch, return_dict=False)
    assert [x is None for x in as_tuple] == [key == "logits" for key in expected] and len(as_tuple) == len(stock_tuple)

    assert torch.equal(model(**prompt).logits, expected.logits)
    assert torch.equal(model.eval()(**batch).logits, stock.eval()(**batch).logits)
    assert torch.equal(model.generate(**prompt, max_new_tokens=2), stock.generate(**prompt, max_new_tokens=2))
    handle.remove()
    assert attributes(model) == before and torch.equal(model.train()(**batch).logits, expected.logits)


def test_a_model_that_shares_nothing_can_be_pickled():
    model, batch = tiny("qwen3_vl"), make_batch("qwen3_vl", 0, images=1)
    patch_model(model)
    output = pickle.loads(pickle.dumps(model))(**batch)
    assert output.logits is None and output.loss == model(**batch).loss


@pytest.mark.skipif(IS_2_7, reason="its compiler cannot trace an ExitStack")
def test_a_text_model_compiles_to_one_graph():
    model, stock = (tiny("llama", num_hidden_layers=1) for _ in range(2))
    patch_model(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_follows(model, compiled, stock, batches_of("llama", [[{}]] * 2), replica=0)
    assert "forward" not in vars(model.lm_head) and "_loss_function" not in vars(model)


@pytest.mark.skipif(IS_2_7, reason="its compiler cannot trace an ExitStack")
def test_the_warning_of_a_bypassed_mode_does_not_break_the_graph():
    model = tiny("llama")
    model.forward = lambda input_ids: input_ids + 1  # Only the patch is traced.
    patch_model(model, loss_mode="token_mean")
    with pytest.warns(RuntimeWarning, match="does not apply loss_mode"):
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(1))


def check_mixed_batches(wrap, names, steps):
    for name in names:
        print(name, flush=True)
        model = tiny(name)
        handle = patch_model(model, balance_encoder=True)
        assert_follows(model, wrap(model), tiny(name), batches_of(name, steps))
        assert handle.applied == ("balance_encoder", "fuse_loss") and handle.total.items_moved > 0
        # A dummy call brings no item of its own. Gemma 4's last call is that of its audio encoder.
        assert handle.last.items == {"gemma4": 0, "llava_next": 3, "onevision": 3}.get(name, 1)


@on_ranks(2)
def test_a_family_that_0_1_0_lacked_communicates_only_on_request():
    for name in MULTIMODAL:
        model, batch = tiny(name), make_batch(name, 0, **EVERYTHING)
        if name in BALANCED_IN_0_1_0:
            assert "balance_encoder" in patch_model(model).applied
            continue
        with counted_collectives() as calls:
            with pytest.warns(RuntimeWarning, match="balanced only with balance_encoder=True"):
                assert patch_model(model).applied == ("fuse_loss",)
            model(**batch).loss.backward()
        assert not calls
        assert "balance_encoder" in patch_model(model, balance_tokens=True).applied


@on_ranks(2)
def test_mixed_batches_under_ddp():
    check_mixed_batches(ddp, MULTIMODAL, MIXED)


@on_ranks(2)
def test_mixed_batches_under_fsdp2():
    names = ("qwen3_5_moe", "omni3", "glm4v", "gemma3_vl", "gemma4", "onevision", "mistral3")
    check_mixed_batches(
        shard_by_block,
        ("qwen2_5_vl", "qwen3_vl", "omni", "internvl", "llava", "smolvlm", *names),
        [*MIXED[1:3], MIXED[4]],
    )


@on_ranks(2)
def test_text_models_with_no_collective_of_their_own():
    for name in TEXT_ONLY:
        model = tiny(name)
        with counted_collectives() as counts:
            patch_model(model)
            model(**make_batch(name, 0))
        assert not counts
        assert_follows(model, ddp(model), tiny(name), batches_of(name, [[{}, {"words": 9}]] * 3))


@on_ranks(3)
def test_fewer_items_than_ranks_with_checkpointing():
    steps = [[{}, {"images": 2}, {"clips": 1}], [{}, {}, {"images": 1, "videos": 1}], [{"clips": 2}, {}, {}]]
    for name in ("omni", "llava"):
        model = tiny(name)
        patch_model(model)
        model.activation_checkpointing_enable()
        assert_follows(model, ddp(model), tiny(name), batches_of(name, steps))


@on_ranks(2)
def test_a_projector_trains_behind_a_frozen_encoder():
    for wrap in (ddp, shard_by_block):
        model, reference = tiny("llava"), tiny("llava")
        for each in (model, reference):
            each.requires_grad_(False).model.multi_modal_projector.requires_grad_(True)
        patch_model(model)
        steps = batches_of("llava", [MIXED[0], MIXED[4], MIXED[1]])
        wrapped = wrap(model)
        assert_follows(model, wrapped, reference, steps)
        wrapped(**make_batch("llava", 0)).loss.backward()  # The stock loss would have no gradient at all.
        assert_follows(model, wrapped, reference, steps[:1])


@on_ranks(2)
def test_only_the_deepstack_mergers_train_under_fsdp2():
    model, reference = tiny("qwen3_vl"), tiny("qwen3_vl")
    for each in (model, reference):
        each.requires_grad_(False).model.visual.deepstack_merger_list[1].requires_grad_(True)
    patch_model(model)
    assert_follows(model, shard_by_block(model), reference, batches_of("qwen3_vl", MIXED[:1]))


@on_ranks(2)
def test_thirty_steps_follow_the_stock_loss_curve():
    model = tiny("qwen3_vl")
    patch_model(model)
    ours, stock = assert_follows(model, ddp(model), tiny("qwen3_vl"), batches_of("qwen3_vl", MIXED) * 6)
    assert len(ours) == 30 and ours[-5:].mean() < ours[:5].mean() - 0.5
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=0)


@on_ranks(2)
def test_tiles_of_different_sizes_stay_on_their_ranks():
    model, steps = tiny("smolvlm"), batches_of("smolvlm", [[{"images": 1}, {"images": 4}]])
    steps[0][1] |= {"pixel_values": torch.randn(1, 1, 3, 16, 16), "pixel_attention_mask": None}
    handle = patch_model(model)
    assert_follows(model, ddp(model), tiny("smolvlm"), steps * 2)
    assert handle.total.calls == 0


@on_ranks(2)
def test_a_clip_whose_features_depend_on_its_neighbours_stays_on_its_rank():
    model, (batches,) = tiny("omni3"), batches_of("omni3", [[{}, {"clips": 2}]])
    batches[1]["feature_attention_mask"][1, 97:] = 0  # Shorter than a chunk, with as many tokens as before.
    handle = patch_model(model, balance_encoder=True)
    with pytest.warns(RuntimeWarning, match="each rank encodes its own"):
        assert_follows(model, ddp(model), tiny("omni3"), [batches])
    assert handle.total.items_moved == 0


@on_ranks(2)
def test_options_of_the_call_reach_a_rank_that_stands_in():
    model, options = tiny("llava"), {"vision_feature_layer": -1, "output_hidden_states": True}
    patch_model(model)
    steps = [[batch | options for batch in batches] for batches in batches_of("llava", MIXED[:1])]
    assert_follows(model, ddp(model), tiny("llava"), steps)


@on_ranks(2)
def test_a_text_only_batch_of_empty_slots():
    model, (batches,) = tiny("idefics3"), batches_of("idefics3", MIXED[:1])
    patch_model(model)
    padding = {"pixel_values": torch.zeros(1, 2, 3, 8, 8)} if dist.get_rank() == 0 else {}
    wrapped = ddp(model)
    assert_follows(model, lambda **batch: wrapped(**batch | padding), tiny("idefics3"), [batches])


@on_ranks(2)
def test_one_ranks_bad_batch_raises_on_both():
    mistakes = [
        ("omni", {"feature_attention_mask": None}, TypeError, "feature_attention_mask must be a tensor"),
        ("omni", {"input_features": torch.ones(2, 5, 24)}, ValueError, r"input_features: .*\[clips, 4, frames\]"),
        ("qwen3_vl", {"mm_token_type_ids": None}, ValueError, "needs the processor's mm_token_type_ids"),
        ("llava", {"pixel_values": torch.ones(2, 3, 8, 8)}, ValueError, "48 places for pixel_values, .* 32"),
        ("llava", {"pixel_values": torch.ones(3, 3, 4, 4)}, ValueError, "must be 8 pixels a side"),
        ("llava", {"vision_feature_select_strategy": "full"}, ValueError, "differs from the config's"),
        ("omni3", {"input_features": torch.ones(2, 5, 24)}, ValueError, r"input_features: .*\[clips, 4, frames\]"),
        ("qwen3_5", {"mm_token_type_ids": None}, ValueError, "needs the processor's mm_token_type_ids"),
        ("gemma3_vl", {"pixel_values": torch.ones(3, 3, 4, 4)}, ValueError, r"must have shape \[3, 8, 8\]"),
        ("gemma4", {"pixel_values": torch.ones(2, 16, 12)}, ValueError, r"positions \[items, patches, 2\]"),
        ("gemma4", {"input_features_mask": torch.ones(2, 5)}, ValueError, r"the mask \[clips, frames\]"),
        ("llava_next", {"pixel_values": torch.ones(3, 2, 3, 8, 8)}, ValueError, r"describes \[3, 3, 2\] tiles"),
        ("llava_next", {"image_sizes": torch.zeros(3, 2).long()}, ValueError, "positive height and width"),
        ("onevision", {"pixel_values_videos": torch.ones(1, 2, 3, 8, 8)}, ValueError, "13 places .* describes 9"),
        ("mistral3", {"pixel_values": torch.ones(3, 3, 8, 8)}, ValueError, r"between 4 and \[8, 8\]"),
        ("internvl", {"vision_feature_layer": -2}, ValueError, "set it in the config"),
        ("smolvlm", {"pixel_values": torch.ones(3, 3, 8, 8)}, ValueError, "samples, slots"),
        ("idefics3", {"pixel_attention_mask": torch.ones(1, 1, 8, 8)}, ValueError, r"shape \[1, 4, 8, 8\]"),
    ]
    for name, change, kind, pattern in mistakes:
        model, batch = tiny(name), make_batch(name, 0, **EVERYTHING)
        patch_model(model, balance_encoder=True)
        with pytest.raises(kind, match=f"rank 1 .*{pattern}"):
            model(**batch | (change if dist.get_rank() else {}))
        assert model(**batch).loss.isfinite()


@on_ranks(2)
def test_evaluation_adds_no_collective():
    model, batch = tiny("omni"), make_batch("omni", 0, **EVERYTHING)
    patch_model(model, loss_mode="token_mean")
    with counted_collectives() as counts:
        with torch.no_grad():
            model(**batch)
        assert torch.equal(model.eval()(**batch).logits, tiny("omni").eval()(**batch).logits)
    assert not counts


@on_ranks(2)
def test_parallel_evaluation_of_mixed_batches_under_fsdp2():
    model, stock = tiny("omni").eval(), tiny("omni").eval()
    patch_model(model, parallel_evaluation=True)
    shard_by_block(model)
    for batches in batches_of("omni", MIXED[:4]):
        with torch.no_grad():
            output, expected = (each(**batches[dist.get_rank()]) for each in (model, stock))
        torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))
