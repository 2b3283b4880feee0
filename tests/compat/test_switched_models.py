"""What `install` does to the Megatron back end's models and calls, on stand-ins around megatron-core's own head."""

import itertools
import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from pymmperf.compat import _host
from pymmperf.compat.mindspeed._deferred_logits import DeferredLogits, Product
from pymmperf.compat.mindspeed.utils import EncoderBalanceComm
from pymmperf.compat.mindspeed.vlm_model import Qwen3_5TextModel, VLMModel
from tests.support.grid import grid
from tests.support.helpers import gradients
from tests.support.hosts import calls, configured, stubs, switched
from tests.support.megatron_core import ColumnParallelLinear, ModelParallelConfig, mpu
from tests.support.ranks import counted_collectives, on_ranks

VOCABULARY, WIDTH = 12, 4
MODES = (None, "calculate_per_sample_loss", "calculate_per_token_loss")
VLM_LOSSES = ("compute_language_model_loss", "compute_loss_with_tensor_parallel", "compute_loss_with_context_parallel")


def inputs(length=8):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(VOCABULARY, (2, length), generator=generator)
    labels[0, :3] = labels[1, 6] = -100
    hidden, weight = (torch.randn(shape, generator=generator) for shape in ((2, length, WIDTH), (VOCABULARY, WIDTH)))
    return hidden.requires_grad_(), weight.requires_grad_(), labels


def token_losses(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none"), labels[:, 1:] >= 0


def vlm_loss(mode, logits, labels):
    losses, mask = token_losses(logits, labels)
    means = {None: losses.sum() / mask.sum(), MODES[1]: (losses.sum(1) / mask.sum(1)).mean()}
    return means.get(mode, losses)


@contextmanager
def vlm(weight, args=(), tied=False, sequence_parallel=False, **sizes):
    """A model that is only Megatron's head, and treats its logits as the host's does."""

    def forward(self, input_ids, pixel_values=None, image_grid_thw=None, attention_mask=None, labels=None):
        logits, _ = self.text_decoder.output_layer(input_ids.transpose(0, 1), weight=self.tied)
        logits = logits.transpose(0, 1).contiguous().float()
        if labels is None:
            return {"logits": logits}
        if mpu.get_context_parallel_world_size() > 1:
            loss, count = self.compute_loss_with_context_parallel(logits, labels)
            return {"loss": loss, "count": count, "logits": logits}
        method = getattr(self, VLM_LOSSES[mpu.get_tensor_model_parallel_world_size() > 1])
        return {"loss": method(logits[..., :-1, :].contiguous(), labels[..., 1:]), "logits": logits}

    methods = stubs(*(f"{name}(self, logits, labels)" for name in VLM_LOSSES))
    model = type("VLMModel", (nn.Module,), {"forward": forward, **methods})()
    mpu.initialize_model_parallel(**sizes)
    try:
        config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
        head = ColumnParallelLinear(WIDTH, VOCABULARY, config=config, init_method=None, bias=False)
        head.sequence_parallel, model.text_decoder = sequence_parallel, nn.ModuleDict({"output_layer": head})
        ranks, rank = mpu.get_tensor_model_parallel_world_size(), mpu.get_tensor_model_parallel_rank()
        own = nn.Parameter(weight.detach().chunk(ranks)[rank].clone())
        model.tied, head.weight = (own, None) if tied else (None, own)
        with (
            switched({"models.vlm_model": {"VLMModel": type(model)}}) as (installation, _),
            configured(args=dict(args)),
            mock.patch("torch.cuda.current_device", return_value="cpu"),
        ):
            yield model, own, installation
    finally:
        mpu.destroy_model_parallel()


@on_ranks(2)
def test_vlm_losses_are_fused_with_a_whole_or_sharded_head():
    hidden, weight, labels = inputs()
    layouts = (1, False, False), (2, True, False), (2, False, True)
    for mode, (ranks, tied, is_split) in itertools.product(MODES, layouts):
        expected, rank = vlm_loss(mode, hidden @ weight.T, labels), dist.get_rank() % ranks
        grad_output = torch.linspace(1, 2, expected.numel()).view(expected.shape)
        of_hidden, of_weight = torch.autograd.grad(expected, (hidden, weight), grad_output)
        tokens = slice(4 * rank, 4 * rank + 4) if is_split else slice(None)
        with vlm(weight, {mode: True}, tied, is_split, tensor_model_parallel_size=ranks) as (model, own, switch):
            result = model(own_hidden := hidden[:, tokens], None, None, None, labels)
            assert result["logits"].shape == (2, 8, VOCABULARY // ranks) and result["logits"].device.type == "cpu"
            assert result["loss"].shape == (expected.flatten() if mode == MODES[2] and ranks == 1 else expected).shape
            found = torch.autograd.grad(loss := result["loss"].view(expected.shape), (own_hidden, own), grad_output)
            assert_close((loss, *found), (expected, of_hidden[:, tokens], of_weight.chunk(ranks)[rank]))
            assert calls(switch) == {"fused_loss": 1} and "value" not in vars(result["logits"].product)
            if dist.get_rank() == 0:  # One rank alone may look at them.
                assert_close(result["logits"].argmax(2), (hidden @ own.T).argmax(2))


@on_ranks(4)
def test_vlm_losses_under_each_context_parallelism():
    hidden, weight, labels = inputs()
    ulysses, ring = grid(2).get_group("inner"), grid(2).get_group("outer")
    groups = SimpleNamespace(
        get_context_parallel_group_for_hybrid_ulysses=lambda: ulysses,
        get_context_parallel_group_for_hybrid_ring=lambda: ring,
    )
    shards = {
        "ulysses_cp_algo": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "megatron_cp_algo": [[0, 7], [1, 6], [2, 5], [3, 4]],
        "hybrid_cp_algo": [[0, 3], [4, 7], [1, 2], [5, 6]],
    }
    for mode, (algorithm, tokens) in itertools.product(MODES, shards.items()):
        expected, own_tokens = vlm_loss(mode, hidden @ weight.T, labels), tokens[dist.get_rank()]
        of_hidden, of_weight = torch.autograd.grad(expected.sum(), (hidden, weight))
        if mode == MODES[2] and algorithm != "ulysses_cp_algo":
            expected = F.pad(expected, (0, 1))[:, torch.tensor(tokens).flatten()]
        with (
            vlm(weight, {mode: True, "context_parallel_algo": algorithm}, context_parallel_size=4) as (model, own, _),
            mock.patch.dict(sys.modules, {"mindspeed.core.context_parallel.model_parallel_utils": groups}),
        ):
            with counted_collectives() as counts:
                result = model(shard := hidden[:, own_tokens], labels=labels)
                found = torch.autograd.grad(result["loss"].sum() / 4, (shard, own))
            dist.all_reduce(found[1])
            assert_close((result["loss"], *found), (expected, of_hidden[:, own_tokens], of_weight))
            assert result["count"].tolist() == dict(zip(MODES, (11, 5.5, [5, 6]), strict=True))[mode]
            assert counts == {"all_gather": 1}


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@on_ranks(2)
def test_logits_that_something_reads_have_their_values_and_gradients():
    hidden, weight, labels = inputs()
    readers = (Squared.apply, lambda x: torch.cat([x, x])[..., :2], lambda x: x[:, 1:, :].sin(), lambda x: x.add_(1))
    for read in readers:
        expected = vlm_loss(None, hidden @ weight.T, labels) + read(hidden @ weight.T).sum()
        expected = expected, torch.autograd.grad(expected, (hidden, weight))
        with vlm(weight) as (model, own, switch), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            for _ in range(2):
                result = model(hidden, labels=labels)
                loss = result["loss"] + read(result["logits"]).sum()
                assert_close((loss, torch.autograd.grad(loss, (hidden, own))), expected)
            assert (
                calls(switch) == {"fused_loss": 1, "logits_loss": 1} and type(model(hidden)["logits"]) is torch.Tensor
            )
            assert any("reads the logits" in str(warning.message) for warning in caught)


def test_the_loss_sees_logits_that_were_changed_in_place():
    hidden, weight, labels = inputs()
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            logits = DeferredLogits.of(Product(hidden, weight, hidden.dtype, F.linear, torch.is_grad_enabled()))
            (shifted := logits[:, :-1, :]).div_(3)
            found = VLMModel().compute_language_model_loss(shifted, labels[:, 1:])
            assert_close(found, vlm_loss(None, hidden @ weight.T / 3, labels))


def test_vocabulary_parallel_losses_ignore_every_negative_label():
    hidden, weight, labels = inputs()
    logits, given = hidden @ weight.T, labels.clamp(min=-1)
    found = (
        VLMModel().compute_loss_with_tensor_parallel(logits[:, :-1], given[:, 1:]),
        VLMModel().compute_loss_with_context_parallel(logits, given)[0],
        Qwen3_5TextModel().compute_language_model_loss(given, logits.transpose(0, 1)),
    )
    assert_close(found, (vlm_loss(None, logits, labels),) * 3)


@on_ranks(2)
def test_a_head_that_cannot_be_fused_says_so_and_keeps_its_loss():
    hidden, weight, labels = inputs()
    for args, scale, reason in (({"use_torch_fsdp2": True}, 1, "--use-torch-fsdp2"), ({}, 2, "has hooks")):
        with vlm(weight, args, tensor_model_parallel_size=2) as (model, _, switch):
            if scale == 2:
                model.text_decoder.output_layer.register_forward_hook(lambda _, __, output: (2 * output[0], None))
            with pytest.warns(RuntimeWarning, match=reason):
                loss = model(hidden, labels=labels)["loss"]
            assert_close(loss, vlm_loss(None, scale * hidden @ weight.T, labels))
            assert calls(switch) == {"logits_loss": 1}


def test_the_loss_of_qwen3_5_on_megatron():
    hidden, weight, labels = inputs()
    kind = type("Model", (), stubs("compute_language_model_loss(self, labels, logits, ignore_index=-100)"))
    with switched({"mcore.models.qwen3_5.modeling_qwen3_5": {"Qwen3_5TextModel": kind}}):
        found = kind().compute_language_model_loss(labels, hidden.transpose(0, 1) @ weight.T)
    expected = vlm_loss(None, hidden @ weight.T, labels)
    assert_close(*((loss, torch.autograd.grad(loss, (hidden, weight))) for loss in (found, expected)))


@contextmanager
def transformers_model(inner, loss_type="default"):
    def forward(self, input_ids, labels=None):
        if self.loss_compute_mode == "chunk":
            loss = self.model(input_ids=input_ids, loss_ctx=self.build_loss_ctx(labels, chunk_size=4)[0]).loss
        else:
            loss = self.build_loss_ctx(labels, chunk_size=None)[0](self.model(input_ids=input_ids).logits)
        loss += 0.0  # The routers' loss is added in place.
        return loss

    methods = stubs("build_loss_ctx(self, labels, ignore_index=-100, chunk_size=1024, **kwargs)")
    model = type("TransformersModel", (nn.Module,), {"forward": forward, **methods})()
    model.model, model.loss_compute_mode, model.loss_type = inner, "default", loss_type
    with switched({"models.transformers_model": {"TransformersModel": type(model)}}) as (installation, _):
        yield model, installation


class HeadWithLoss(nn.Linear):
    def forward(self, hidden, loss_ctx=None):
        return super().forward(hidden) if loss_ctx is None else loss_ctx(hidden, self.weight, self.bias)


class ModelWithLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, loss_ctx=None):
        output = self.lm_head(self.model(input_ids)[0], loss_ctx)
        return transformers.modeling_outputs.CausalLMOutputWithPast(**{"loss" if loss_ctx else "logits": output})


def llama(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = kind(transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.5, use_cache=False, **sizes))
    if kind is ModelWithLoss:
        model.lm_head.__class__ = HeadWithLoss
    return model


@on_ranks(2)
def test_the_default_compute_mode_is_fused_under_fsdp2_unless_a_hook_reads_the_logits():
    labels = inputs()[2]
    for kind, is_read in itertools.product((ModelWithLoss, transformers.LlamaForCausalLM), (False, True)):
        stock, inner, seen = llama(kind), llama(kind), []
        (expected := vlm_loss(None, stock(labels.abs() % VOCABULARY).logits, labels)).backward()
        for module in (inner.lm_head, inner):
            fully_shard(module, mesh=grid(2)["inner"])
        if is_read:
            inner.lm_head.register_forward_hook(lambda _, __, logits, seen=seen: seen.append(logits.shape))
        with transformers_model(inner) as (model, switch), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            (loss := model(labels.abs() % VOCABULARY, labels)).backward()
            assert calls(switch)["logits_loss" if is_read else "fused_loss"] == 1
        assert_close((loss, gradients(inner)), (expected, gradients(stock)))
        assert seen == [(2, 8, VOCABULARY)] * is_read and model.model is inner and model.loss_compute_mode == "default"
        assert any("unfused" in str(warning.message) for warning in caught) == is_read


@on_ranks(4)
def test_switched_loss_contexts_make_only_the_originals_collectives():
    hidden, weight, labels = inputs()
    cp_group, dp_group = grid(2).get_group("inner"), grid(2).get_group("outer")
    batches = labels, labels.index_fill(1, torch.tensor([4, 5]), -100)
    losses, mask = token_losses(hidden @ weight.T, own := batches[dp_group.rank()])
    roots = [(batch >= 0).sum(1, keepdim=True) ** -0.5 * (batch[:, 1:] >= 0) for batch in batches]
    weights = {
        "default": 1 / mask.sum(),
        "per_sample_loss": 1 / (2 * mask.sum(1, keepdim=True)),
        "per_token_loss": 1 / 7.5,
        "token_loss": 2 / sum((batch[:, 1:] >= 0).sum() for batch in batches),
        "square_loss": roots[dp_group.rank()] * 2 / sum(each.sum() for each in roots),
    }
    shards = {"ulysses_cp_algo": [[0, 1, 2, 3], [4, 5, 6, 7]], "megatron_cp_algo": [[0, 1, 6, 7], [2, 3, 4, 5]]}
    for (loss_type, factor), algorithm in itertools.product(weights.items(), shards):
        tokens = shards[algorithm][cp_group.rank()]
        with (
            transformers_model(None, loss_type) as (model, _),
            configured(args={"context_parallel_algo": algorithm}, cp_group=cp_group, dp_group=dp_group),
            counted_collectives() as counts,
        ):
            count = {"avg_per_step_token_num": torch.tensor(7.0 + dp_group.rank())}
            found = model.build_loss_ctx(own, **count)[0](hidden[:, tokens], weight, None)
        assert_close(found, F.pad(losses * factor, (0, 1))[:, tokens].sum())
        assert counts == ({} if loss_type in ("default", "per_sample_loss") else {"all_gather": 1})


@on_ranks(2)
def test_sizes_are_exchanged_only_while_they_are_unknown():
    names = (
        "all_to_all(input_, process_group, scatter_dim=2, gather_dim=1, scatter_sizes=None, gather_sizes=None)",
        "split_forward_gather_backward(input_, process_group, dim, grad_scale='down', split_sizes=None, shift=False)",
        "gather_forward_split_backward(input_, process_group, dim, grad_scale=None, gather_sizes=None)",
    )

    def exchanges_in_a_layer(length, is_split):
        whole = torch.arange(length * 4.0).view(1, length, 4)
        sizes = [len(part) for part in torch.arange(length).tensor_split(2)]
        x = whole.split(sizes, 1)[dist.get_rank()]
        x = host.split_forward_gather_backward(whole, None, 1, split_sizes=sizes) if is_split else x
        with counted_collectives() as counts:
            query, _, _ = (host.all_to_all(x, None) for _ in range(3))
            joined = host.gather_forward_split_backward(host.all_to_all(query, None, 1, 2), None, 1)
        assert torch.equal(joined, whole) and counts["all_to_all"] == 4
        return counts["all_gather"] - 1

    with switched({"models.common.communications": stubs(*names)}) as (_, host):
        assert [exchanges_in_a_layer(*case) for case in ((10, True), (12, False), (12, False))] == [0, 1, 0]
        with mock.patch.object(_host.defaults, "check_sizes", True), configured():
            assert exchanges_in_a_layer(10, True) == 5
        with configured(check_sizes=False):
            assert exchanges_in_a_layer(14, False) == 0
        # Rank 0 has 5 tokens of 9, as it had of 10.
        assert [exchanges_in_a_layer(*case) for case in ((9, True), (10, False), (9, False))] == [5, 5, 5]


@on_ranks(2)
def test_switched_rows_return_without_a_size_exchange():
    x = torch.randn(7, 3)[: 7 - 5 * dist.get_rank()].requires_grad_()
    name = "all_to_all(input_, process_group, scatter_dim=2, gather_dim=1, scatter_sizes=None, gather_sizes=None)"
    with switched({"models.common.communications": stubs(name)}):
        even, plan = EncoderBalanceComm.apply(x, None)
        with counted_collectives() as counts:
            back = EncoderBalanceComm.apply(F.pad(even.square(), (0, 0, 0, 1)), None, plan)
    assert not counts["all_gather"] and counts["all_to_all"] == 1
    assert_close((back, *torch.autograd.grad(back.sum(), x)), (x.square(), 2 * x))
