"""`balance_tokens` in one process, on every way to pad and pack a batch."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.profiler import profile

from pymmperf import patch_model
from tests.support.batch_kinds import BATCHES, LEFT, RIGHT, SAMPLES
from tests.support.flash_reference import as_flash_attention, with_flash_attention
from tests.support.helpers import attributes
from tests.support.padded_batches import collate
from tests.support.stock_models import make_batch, tiny
from tests.support.stock_reference import assert_follows, packed
from tests.support.training import assert_same_gradients

ALWAYS_STOCK = {"labels on padding", "two-way blocks", "the last logits", "not causal"}


@pytest.mark.parametrize(
    "name, attention, more_stock",
    [
        ("llama", "sdpa", set()),
        ("llama", "eager", {"left, with a first label", "boolean blocks"}),
        ("mistral", "sdpa", {"holes", "blocks", "boolean blocks"}),
        ("mistral", "flash", set()),
        ("qwen2_5_vl", "sdpa", set()),
        ("qwen3_vl", "sdpa", set()),
        ("qwen3_vl", "flash", set()),
        ("smolvlm", "sdpa", set()),
    ],
)
def test_every_batch_gets_the_stock_result(name, attention, more_stock):
    model, stock, ran_stock = tiny(name), tiny(name), set()
    for each in (model, stock):
        with_flash_attention(each) if attention == "flash" else each.set_attn_implementation(attention)
    handle = patch_model(model, balance_tokens=True)
    batches = {kind: x for kind, x in BATCHES.items() if attention != "flash" or "blocks" not in kind}
    with as_flash_attention(), pytest.warns(RuntimeWarning, match="does not apply balance_tokens"):
        for kind, batch in batches.items():
            print(kind)
            assert_follows(model, model, stock, [[batch]], replica=0)
            ran_stock |= {kind} if handle.tokens.last.stock_calls else set()
    assert ran_stock == (ALWAYS_STOCK | more_stock) & set(batches)


def below(event):
    return [each for child in event.cpu_children for each in (child, *below(child))]


def test_padding_is_not_computed_and_documents_share_calls_of_attention():
    model, seen = tiny("llama"), []
    handle = patch_model(model, balance_tokens=True)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))
    with profile() as profiled:
        model(**RIGHT)
    names = [event.name for event in profiled.events()]
    assert seen == [(1, 22)] and handle.tokens.last.padding_dropped == 14
    assert names.count("aten::scaled_dot_product_attention") == 2  # One for each layer.
    # On a device, these would be host syncs.
    inside = [
        event.name for each in profiled.events() if each.name.endswith("tokens.attention") for event in below(each)
    ]
    assert inside and not {"aten::item", "aten::nonzero"} & set(inside)


def test_a_loss_that_reads_padding_is_noticed():
    model, stock = tiny("llama"), tiny("llama")
    handle, prompt = patch_model(model, balance_tokens=True, fuse_loss=False), LEFT | {"labels": None}

    def check(loss_of):
        for each in (model, stock):
            each.zero_grad()
            loss_of(each(**prompt).logits).backward()
        assert_same_gradients(model, stock)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):  # As Trainer's label smoothing does it.
            check(lambda logits: model.loss_function(logits, LEFT["labels"], logits.shape[-1]))
        model(**prompt).logits.sum().backward()
    with pytest.warns(RuntimeWarning, match="the loss reads outputs at padding"):
        check(lambda logits: logits.sin().mean())
    assert (handle.tokens.total.calls, handle.tokens.total.stock_calls) == (4, 1)


def test_rotary_frequencies_that_follow_the_batchs_length():
    model = tiny("llama", max_position_embeddings=8)
    model.config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    stock = type(model)(model.config).train()
    handle = patch_model(model := copy.deepcopy(stock), balance_tokens=True)
    with pytest.warns(RuntimeWarning, match="rotary frequencies"):
        assert_follows(model, model, stock, [[collate(SAMPLES[1:])], [RIGHT], [collate(SAMPLES[1:])]], replica=0)
    assert handle.calls["balance_tokens"] == 2


def test_packed_rows_whose_documents_depend_on_an_unknown_cache():
    model, stock = tiny("llava"), tiny("llava")
    model.config.use_cache = stock.config.use_cache = False  # As Trainer sets it. The decoder's config still says True.
    patch_model(model, balance_tokens=True)
    with pytest.warns(RuntimeWarning, match="pass use_cache=False"):
        assert_follows(model, model, stock, [[BATCHES["packed, with a cache"]]], replica=0)


def test_evaluation_copies_tuples_and_removal():
    model, stock = tiny("qwen2"), tiny("qwen2")
    before, handle = attributes(model), patch_model(model, balance_tokens=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_follows(twin, twin, tiny("qwen2"), [[RIGHT]], replica=0)
        assert twin._pymmperf_patch.tokens.total.padding_dropped == 14
    assert torch.equal(model.eval()(**RIGHT).logits, stock.eval()(**RIGHT).logits) and not handle.tokens.total.calls
    with pytest.warns(RuntimeWarning, match="straight to the base model"):
        hidden = model.train().model(RIGHT["input_ids"], RIGHT["attention_mask"], return_dict=False)[0]
    torch.testing.assert_close(hidden, stock.model(**RIGHT)[0].masked_fill(RIGHT["attention_mask"][..., None] == 0, 1))
    handle.remove()
    assert attributes(model) == before


def test_a_call_of_the_decoder_alone_warns():
    handle = patch_model(model := tiny("llava"), balance_tokens=True)
    with pytest.warns(RuntimeWarning, match="balance_tokens to a call of model.language_model alone"):
        model.model.language_model(RIGHT["input_ids"])
    assert handle.calls["balance_tokens"] == 0


@pytest.mark.parametrize(
    "name, changes, reason",
    [
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"attn_implementation": "flex_attention"}, "the attention is flex_attention"),
    ],
)
def test_a_decoder_that_cannot_be_balanced_says_so(name, changes, reason):
    with pytest.warns(RuntimeWarning, match=f"not balance_tokens, because .*{reason}"):
        assert "balance_tokens" not in patch_model(tiny(name, **changes), balance_tokens=True).applied


def test_a_square_that_reads_padding_is_noticed():
    model = tiny("llama")
    patch_model(model, balance_tokens=True)
    model(**LEFT, output_hidden_states=True).hidden_states[1].square().mean().backward()
    with pytest.warns(RuntimeWarning, match="the loss reads outputs at padding"):
        model(**LEFT)


@pytest.mark.filterwarnings("ignore:pymmperf")
def test_packed_rows_in_a_checkpointed_model_that_still_makes_a_cache():
    model, stock = tiny("smolvlm"), tiny("smolvlm")
    batch = packed([make_batch("smolvlm", seed) for seed in range(2)]) | {"use_cache": None}
    for each in (model, stock):
        each.activation_checkpointing_enable()
    patch_model(model, balance_tokens=True)
    assert_follows(model, model, stock, [[batch]], replica=0)
