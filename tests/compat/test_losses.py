"""The chunked loss and `TransformersModel`, against recorded values and plain torch."""

import tempfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

from pymmperf.compat.mindspeed import chunkloss
from pymmperf.compat.mindspeed._model_losses import Losses
from pymmperf.compat.mindspeed.communications import split_forward_gather_backward_with_cp
from pymmperf.compat.mindspeed.transformers_model import TransformersModel
from tests.support.grid import grid, mixed_backends
from tests.support.helpers import golden, gradients
from tests.support.hosts import configured
from tests.support.ranks import on_ranks
from tests.support.stock_models import shard_by_block
from tests.support.tiny_qwen import make_batch, tiny_model

RECORDED, LOSSES = golden("loss"), Losses()
MODES = list(RECORDED["single"])
LABELS = torch.tensor(RECORDED["labels"])


def leaf(name):
    return torch.tensor(RECORDED[name], requires_grad=True)


def in_mode(mode, args=(), **groups):
    return configured(args={f"calculate_{mode}_loss": True, **dict(args)}, **groups)


def assert_recorded(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:per_token_loss was given no")
@pytest.mark.parametrize("mode", MODES)
def test_the_recorded_losses_and_gradients_plain_and_chunked(backend, mode):
    logits, hidden, weight, single = leaf("logits"), leaf("hidden"), leaf("weight"), RECORDED["single"][mode]
    with in_mode(mode):
        loss, mask = LOSSES.compute_language_model_loss(logits, LABELS)
        chunked = LOSSES.build_loss_ctx(LABELS, chunk_size=2)[0](hidden, weight, None)
    with configured(args={"mm": {"model": {"loss_cfg": {"loss_type": mode if mode == "default" else f"{mode}_loss"}}}}):
        by_type = LOSSES.build_loss_ctx(LABELS, chunk_size=None)[0](logits)
    assert_recorded(torch.stack([loss, chunked, by_type]), [single["loss"]] * 3)
    assert_recorded(torch.autograd.grad(loss, logits)[0], single["grad_logits"])
    assert mask.tolist() == RECORDED["loss_mask"]
    chunked += 1  # The host adds its auxiliary loss in place.
    chunked.backward()
    through_head = torch.tensor(single["grad_logits"]) @ weight.detach()
    assert_recorded(hidden.grad, RECORDED["chunk"].get(mode, {}).get("grad_hidden", through_head.tolist()))
    if mode in RECORDED["chunk"]:
        assert_recorded(weight.grad, RECORDED["chunk"][mode]["grad_weight"])


@on_ranks(2)
def test_the_recorded_values_on_two_ranks():
    rank, alone = dist.get_rank(), grid(1)["inner"]
    for mode, turn in ((mode, turn) for mode in MODES for turn in (0, 1)):
        with in_mode(mode), mixed_backends(turn):
            loss, _ = LOSSES.compute_language_model_loss(leaf("logits")[rank, None], LABELS[rank, None])
            assert_recorded(loss, RECORDED["dp2"][mode][rank]["loss"])
        with in_mode(mode, cp_group=dist.group.WORLD, dp_group=alone), mixed_backends(turn):
            plain, count = LOSSES.compute_language_model_loss_cp(leaf("logits").split(3, 1)[rank], LABELS)
            chunked = LOSSES.build_loss_ctx(LABELS, chunk_size=2)[0](
                leaf("hidden").split(3, 1)[rank], leaf("weight"), None
            )
        for table in (table for table in ("cp2", "cp2_chunk") if mode in RECORDED[table]):
            assert_recorded(torch.stack([plain, chunked]), [RECORDED[table][mode][rank]["loss"]] * 2)
        assert count == 5


@on_ranks(4)
def test_shares_add_up_to_the_loss_without_cp_in_every_mode_and_order():
    mesh = grid(2)
    replica = mesh["outer"].get_local_rank()
    labels, logits = LABELS[replica, None], leaf("logits")[replica, None]
    for mode, algorithm in ((mode, name) for mode in MODES for name in ("ulysses", "megatron", "hybrid")):
        args = {"context_parallel_algo": f"{algorithm}_cp_algo", "ulysses_degree_in_cp": 2}
        with in_mode(mode, args, dp_group=mesh["outer"], cp_group=mesh["inner"]):
            share, _ = LOSSES.compute_language_model_loss_cp(split_forward_gather_backward_with_cp(logits, 1), labels)
            of_a_stock_model, _ = LOSSES.compute_language_model_loss_cp(logits, labels)
        assert share == of_a_stock_model
        dist.all_reduce(share := share.detach(), group=mesh["inner"].get_group())
        assert_recorded(share, RECORDED["dp2"][mode][replica]["loss"])


@on_ranks(4)
def test_only_one_pipeline_stage_counts_tokens():
    if (mesh := grid(2))["outer"].get_local_rank() == 1:
        rank = mesh["inner"].get_local_rank()
        arguments = leaf("logits")[rank, None], LABELS[rank, None]
        with in_mode("token", dp_group=mesh["inner"]):
            assert_recorded(LOSSES.compute_language_model_loss(*arguments)[0], RECORDED["dp2"]["token"][rank]["loss"])
        with in_mode("per_token", dp_group=mesh["inner"]):
            loss, _ = LOSSES.compute_language_model_loss(
                *arguments, avg_per_step_token_num=torch.tensor(3.0 + 2 * rank)
            )
        assert_recorded(loss * 4, RECORDED["dp2"]["per_token"][rank]["loss"])


@pytest.mark.parametrize("mode", MODES)
def test_missing_labels_and_other_ignore_values(backend, mode):
    logits, expected = leaf("logits"), RECORDED["single"][mode]["loss"]
    with in_mode(mode):
        nothing, _ = LOSSES.compute_language_model_loss(logits, torch.full_like(LABELS, -100))
        assert nothing == 0 and not torch.autograd.grad(nothing, logits)[0].any()
        assert_recorded(LOSSES.compute_language_model_loss(logits, LABELS.clamp(min=-1), -1)[0], expected)
        shifted_up = F.pad(logits, (1, 0), value=-torch.inf), LABELS.clamp(min=-1) + 1
        loss, mask = LOSSES.compute_language_model_loss(*shifted_up, ignore_index=0)
        assert_recorded(loss, expected)
        assert mask.tolist() == RECORDED["loss_mask"]


def test_an_unlabelled_sample_still_counts_and_two_modes_are_refused():
    with in_mode("per_sample"):
        loss, _ = LOSSES.compute_language_model_loss(
            leaf("logits"), LABELS.where(torch.tensor([[True], [False]]), -100)
        )
    assert_recorded(loss * 2, RECORDED["dp2"]["per_sample"][0]["loss"])
    with (
        in_mode("per_sample", {"calculate_per_token_loss": True}),
        pytest.raises(ValueError, match="only one loss mode"),
    ):
        LOSSES.compute_language_model_loss(leaf("logits"), LABELS)


def test_a_hosts_loss_type_overrules_the_flags():
    arguments, model = (leaf("logits"), LABELS), Losses()
    with in_mode("per_token"):
        model.loss_type = "default"
        assert_recorded(model.compute_language_model_loss(*arguments)[0], RECORDED["single"]["default"]["loss"])
        model.loss_type = "per_token_loss"
        with pytest.warns(RuntimeWarning, match="no avg_per_step_token_num"):
            model.compute_language_model_loss(*arguments)


def users_own(*args, **kwargs):
    return chunkloss.calculate_lm_loss(*args, **kwargs)


@pytest.mark.parametrize("loss_forward", [chunkloss.calculate_lm_loss, users_own])
@pytest.mark.parametrize("alpha, reduction", [(None, None), (2.5, "sum"), (torch.tensor([3, 0]), "none")])
def test_the_chunked_loss_with_a_bias_and_any_alpha(backend, loss_forward, alpha, reduction):
    operands = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 3), (4, 3), (4,))]
    chunks = [{"shift_labels": part, "alpha": alpha, "reduction": reduction} for part in LABELS.split(2, 1)]
    by_token = F.cross_entropy(F.linear(*operands).mT, LABELS, reduction="none")
    expected = by_token[0].sum() / 3 if reduction == "none" else by_token.sum() / (alpha or 1)
    for run in (chunkloss.ChunkLoss.apply, partial(checkpoint, chunkloss.chunk_loss, use_reentrant=False)):
        loss = run(*operands, loss_forward, chunks, 2)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x * 7, operands, retain_graph=True) for x in (loss, expected)))
    with torch.no_grad():
        torch.testing.assert_close(chunkloss.chunk_loss(*operands, loss_forward, chunks, 2), expected)


@pytest.mark.parametrize("loss_forward", [chunkloss.calculate_lm_loss, users_own])
def test_lengths_that_differ_are_refused(loss_forward):
    for tokens, labels in ((5, 4), (2, 5), (4, 3)):
        chunks = [{"shift_labels": part} for part in torch.zeros(1, labels).long().split(2, 1)]
        with pytest.raises(ValueError, match=r"chunks|labels"):
            chunkloss.chunk_loss(torch.ones(1, tokens, 3), torch.ones(4, 3), None, loss_forward, chunks, 2)
    with pytest.raises(ValueError, match="got 'mean'"):
        chunkloss.fixed_cross_entropy(torch.ones(1, 2), torch.zeros(1).long(), reduction="mean")


@pytest.mark.parametrize("loss_forward", [chunkloss.calculate_lm_loss, users_own])
def test_a_bf16_heads_gradient_is_summed_in_fp32(backend, loss_forward):
    hidden, weight = torch.randn(1, 256, 8).bfloat16(), torch.randn(6, 8).bfloat16().requires_grad_()
    labels, exact = torch.randint(6, (1, 256)), weight.double()
    (expected,) = torch.autograd.grad(F.cross_entropy(hidden[0].double() @ exact.T, labels[0], reduction="sum"), exact)
    loss = chunkloss.chunk_loss(
        hidden, weight, None, loss_forward, [{"shift_labels": x} for x in labels.split(1, 1)], 1
    )
    assert (torch.autograd.grad(loss, weight)[0] - expected).norm() < 0.004 * expected.norm()


def test_dynamic_chunk_sizes():
    sizes = [chunkloss.calculate_chunk_size(*pair) for pair in ((1,), (3, 4096), (5, 5), (9, 4), (0, 8), (2, -1))]
    assert sizes == [4096, 1024, 1, 1, 1, 1]


def loaded(stock, folder, loss_cfg, hub=None, **args):
    with mock.patch.object(dist, "get_rank", return_value=0):  # transformers saves on the first rank only.
        stock.save_pretrained(folder)
    return configured(
        args={"mm": {"model": {"init_from_hf_path": folder, "loss_cfg": loss_cfg}}, **args}, model_hub=hub
    )


def text_model(family, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=101, num_key_value_heads=2, pad_token_id=0, initializer_range=0.5, **sizes, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("compute_mode", ["default", "chunk", "dynamic_chunk"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma2", "cohere", "qwen3_moe"])
def test_stock_models_give_their_own_loss_and_gradients(tmp_path, recwarn, compute_mode, family):
    options = {
        "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
        "qwen3_moe": {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 8,
            "router_aux_loss_coef": 0.5,
        },
    }.get(family, {})
    stock = tiny_model() if family == "qwen2_5_vl" else text_model(family, **options)
    batch = make_batch(0, images=[(1, 4, 4)] if family == "qwen2_5_vl" else [])
    batch = batch if family == "qwen2_5_vl" else {name: batch[name] for name in ("input_ids", "labels")}
    coefficient, widths = options.get("router_aux_loss_coef", 0), []
    with loaded(stock, tmp_path, {"compute_mode": compute_mode, "router_aux_loss_coef": coefficient}):
        model = TransformersModel(None)
        model.model.register_forward_hook(lambda _module, _args, output: widths.append(output.logits.shape[-1]))
        result = model(**batch)
        expected = stock(**batch, **({"output_router_logits": True} if coefficient else {}))
        assert torch.allclose(model(**{**batch, "labels": None})["logits"], expected.logits, atol=1e-5)
    for loss in (result["loss"], expected.loss):
        loss.backward()
    torch.testing.assert_close(result["loss"], expected.loss)
    torch.testing.assert_close(gradients(model.model), gradients(stock), rtol=1e-4, atol=1e-4)
    assert set(result) == {"loss", "loss_mask", *["aux_loss"] * bool(coefficient)} and model.model.training
    is_fused = compute_mode != "default" and family != "cohere"
    assert (widths[-2] == 1) == is_fused and model.fully_shard(None, None) is False
    assert any("changes its head's logits" in str(w.message) for w in recwarn) == (
        compute_mode != "default" and not is_fused
    )


def in_chunk_mode(stock):
    with tempfile.TemporaryDirectory() as folder, loaded(stock, folder, {"compute_mode": "chunk"}):
        return TransformersModel(None)


@pytest.mark.parametrize(
    "softcap, change", [(None, lambda x: x.clamp(-10, 10)), (None, lambda x: x[..., :50]), (30.0, lambda x: x)]
)
def test_logits_that_are_clamped_cut_or_left_uncapped_are_not_fused(softcap, change):
    model, ids = in_chunk_mode(text_model("llama", final_logit_softcapping=softcap)), torch.randint(50, (2, 7))
    model.model.register_forward_hook(lambda _module, _args, output: SimpleNamespace(logits=change(output.logits)))
    with pytest.warns(RuntimeWarning, match="changes its head's logits"):
        loss = model(ids, labels=ids)["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(model(ids)["logits"][:, :-1].mT, ids[:, 1:]))


def test_the_first_step_with_its_trial_call_equals_the_second():
    model, ids, steps = in_chunk_mode(text_model("llama", attention_dropout=0.5)), torch.randint(101, (2, 7)), []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ids, labels=ids)["loss"]
        steps.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*steps, rtol=0, atol=0)


@on_ranks(2)
def test_fsdp2_gathers_a_separate_fp16_head_again_for_the_backward_pass():
    stock, ids = text_model("llama"), torch.randint(101, (2, 2, 7))[dist.get_rank()]
    model, policy = in_chunk_mode(stock), MixedPrecisionPolicy(param_dtype=torch.float16, reduce_dtype=torch.float32)
    for each in (model.model, stock):
        shard_by_block(each, mp_policy=policy)
    for loss in (model(ids, labels=ids)["loss"], stock(ids, labels=ids).loss):
        loss *= 8  # Megatron scales it in place.
        loss.backward()
    torch.testing.assert_close(gradients(model.model), gradients(stock), rtol=0.02, atol=0.05)


@on_ranks(2)
def test_a_stock_model_gives_each_context_parallel_rank_its_share():
    stock, ids = text_model("llama"), torch.randint(101, (2, 7))
    expected = stock(ids, labels=ids).loss
    expected.backward()
    for compute_mode in ("default", "chunk"):
        with tempfile.TemporaryDirectory() as folder, loaded(stock, folder, {"compute_mode": compute_mode}):
            model = TransformersModel(None)
        with configured(cp_group=dist.group.WORLD, dp_group=grid(1)["inner"]):
            result = model(ids, labels=ids)
        result["loss"].backward()
        found = [result["loss"].detach(), *gradients(model.model).values()]
        for share in found:
            dist.all_reduce(share)
        torch.testing.assert_close(found, [expected, *gradients(stock).values()], rtol=1e-4, atol=1e-4)
        assert result.get("token_nums") == (12 if compute_mode == "default" else None)


@pytest.mark.parametrize("without_weights", [False, True])
def test_a_class_that_takes_loss_ctx(tmp_path, without_weights):
    class Own(transformers.LlamaForCausalLM):
        @staticmethod
        def overwrite_transformer_config(config):
            config.overwritten = True
            return config

        def freeze(self, config):
            self.model.requires_grad_(not config.freezes)

        def fully_shard(self, *, process_group, fsdp2_config_path):
            return fsdp2_config_path

        def forward(self, input_ids, use_cache, loss_ctx=None):
            return SimpleNamespace(loss=loss_ctx(self.model(input_ids)[0], self.lm_head.weight, None))

    stock, ids, hub = text_model("llama"), torch.randint(101, (2, 6)), SimpleNamespace(build=lambda *_: Own)
    with loaded(stock, tmp_path, {"compute_mode": "chunk"}, hub, init_model_with_meta_device=without_weights):
        model = TransformersModel(SimpleNamespace(freezes=True))
        loss = model(ids, labels=ids)["loss"]
    assert torch.allclose(loss, stock(ids, labels=ids).loss) != without_weights
    assert model.transformer_config.overwritten and model.fully_shard(None, "path") == "path"
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["model.lm_head.weight"]
    with loaded(stock, tmp_path, {"compute_mode": "fast"}), pytest.raises(NotImplementedError, match="got 'fast'"):
        TransformersModel(None)
