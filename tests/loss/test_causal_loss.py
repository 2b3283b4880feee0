"""The causal-LM loss in one process."""

import pytest
import torch
import torch.nn.functional as F

from pymmperf import SequenceSharding, causal_lm_loss, linear_cross_entropy, loss_denominator, ulysses_attention
from pymmperf.distributed.groups import SOLO
from tests.support.helpers import assert_same_error
from tests.support.loss_reference import problem, relative_error
from tests.support.parallel_reference import MODES, assert_close, samples_of, step_loss


def with_gradients(loss, *operands):
    return [loss, *torch.autograd.grad(loss, operands)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "logits"])
@pytest.mark.parametrize("cu_seqlens", [None, [0, 4, 4, 5, 11]], ids=["padded", "packed"])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_every_mode_with_every_option(backend, mode, fused, cu_seqlens, ignore_index):
    hidden, weight, bias, labels = problem((3, 11), dtype=torch.float64)
    labels[1] = -100
    labels[labels == -100] = ignore_index
    options = {"ignore_index": ignore_index, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}
    expected = step_loss(mode, [[samples_of(hidden, weight, labels, cu_seqlens, bias=bias, **options)]])
    head = (hidden, weight) if fused else (F.linear(hidden, weight, bias), None)
    loss, logged = causal_lm_loss(
        *head, labels, mode=mode, cu_seqlens=cu_seqlens, bias=bias if fused else None, workspace_bytes=24_000, **options
    )
    assert_close(with_gradients(loss, hidden, weight, bias), with_gradients(expected, hidden, weight, bias))
    assert logged == loss and not logged.requires_grad


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tokens", [(2, 5), (2, 0), (0, 5)], ids=str)
def test_no_labels_give_zero_with_gradients(backend, mode, tokens):
    hidden, weight, _, labels = problem(tokens, ignored=1)
    loss, logged = causal_lm_loss(hidden, weight, labels, mode=mode)
    assert logged == 0 and not any(x.any() for x in with_gradients(loss, hidden, weight))


@pytest.mark.parametrize("mode", MODES)
def test_accumulated_micro_batches_make_one_step(backend, mode):
    hidden, weight, _, labels = problem((3, 10), dtype=torch.float64, ignored=0)
    labels[0, 2:] = -100
    parts, packings = [slice(0, 1), slice(1, 3)], [None, [0, 3, 10]]
    batches = [(hidden[part], labels[part], packing) for part, packing in zip(parts, packings, strict=True)]
    denominator = loss_denominator([labels[part] for part in parts], mode=mode, cu_seqlens=packings)
    loss = sum(causal_lm_loss(x, weight, y, mode=mode, cu_seqlens=c, denominator=denominator)[0] for x, y, c in batches)
    expected = step_loss(mode, [[samples_of(x, weight, y, c) for x, y, c in batches]], one_denominator=True)
    assert_close(with_gradients(loss, hidden, weight), with_gradients(expected, hidden, weight))


def test_counts_are_exact_beyond_fp32():
    labels = torch.zeros(2**20 + 1, dtype=torch.int8)
    assert loss_denominator([labels] * 16 + [labels[:2]], mode="token_mean") == 2**24 + 1


def test_rows_may_be_packed_differently():
    hidden, weight, _, labels = problem((2, 6), dtype=torch.float64)
    samples = samples_of(hidden[:1], weight, labels[:1], [0, 2, 6]) + samples_of(hidden[1:], weight, labels[1:])
    loss, _ = causal_lm_loss(hidden, weight, labels, mode="sample_mean", cu_seqlens=[0, 2, 6, 12])
    assert_close([loss], [step_loss("sample_mean", [[samples]])])


def test_a_denominator_must_suit_the_loss():
    hidden, weight, _, labels = problem((1, 6), dtype=torch.float64, ignored=0)
    sharding = SequenceSharding(6, None, cu_seqlens=[0, 2, 6])
    unpacked = loss_denominator([labels], mode="token_mean")
    for options, pattern in (
        ({"denominator": 5}, "needs a mode"),
        ({"denominator": unpacked, "mode": "sample_mean"}, "counted for mode='token_mean'"),
        ({"denominator": unpacked, "mode": "token_mean", "sharding": sharding}, "not given cu_seqlens"),
    ):
        with pytest.raises(ValueError, match=pattern):
            causal_lm_loss(hidden, weight, labels, **options)
    assert (unpacked, loss_denominator([labels], mode="token_mean", cu_seqlens=[sharding])) == (5, 4)


def test_a_shifted_label_does_not_cross_a_documents_end():
    hidden, weight, _, labels = problem((6,), dtype=torch.float64, ignored=0)
    loss, _ = causal_lm_loss(hidden, weight, labels, shifted=True, cu_seqlens=[0, 2, 6])
    assert_close([loss], [F.cross_entropy(hidden @ weight.T, labels.where(torch.arange(6) != 1, -100))])


def test_shifted_labels_are_taken_as_they_are():
    hidden, weight, _, labels = problem((9,), dtype=torch.float64)
    loss, logged = causal_lm_loss(
        hidden, weight, labels, shifted=True, mode="micro_batch_mean", denominator=torch.tensor(4), gradient_scale=2
    )
    expected = F.cross_entropy(hidden @ weight.T, labels) / 4
    assert_close([loss, logged], [2 * expected, expected])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_logits_are_left_alone_and_lose_no_more_than_in_plain_torch(backend, dtype):
    logits, labels = (4 * torch.randn(2, 9, 301)).to(dtype).requires_grad_(), torch.randint(301, (2, 9))
    logits.data[:, -1], before = torch.inf, logits.detach()[:, :-1].clone()

    def plain(x):
        return F.cross_entropy(x[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = causal_lm_loss(logits, None, labels)
    exact = with_gradients(1024 * plain(wide := logits.double()), wide)
    ours, theirs = with_gradients(1024 * loss, logits), with_gradients(1024 * plain(logits.float()), logits)
    assert loss.dtype == torch.float32 and torch.equal(logits[:, :-1], before)
    for actual, stock, expected in zip(ours, theirs, exact, strict=True):
        assert (
            relative_error(actual.detach(), expected.detach())
            <= 1.1 * relative_error(stock.detach(), expected.detach()) + 1e-6
        )


def test_it_breaks_the_graph_of_compiled_code_cleanly():
    torch.compiler.reset()
    hidden, weight, _, labels = problem()

    def step(hidden):
        sharding = SequenceSharding(hidden.shape[1], None, pad_multiple=4)
        shard = sharding.split(hidden.sin())
        shard = ulysses_attention(torch.addcmul, shard, shard, shard, sharding, sequence_dim=1, head_dim=0)
        of_shard, _ = causal_lm_loss(shard, weight, labels, sharding=sharding)
        return of_shard + linear_cross_entropy(sharding.gather(shard), weight, labels, vocab_group=SOLO)

    graphs = []
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(with_gradients(compiled(hidden), hidden), with_gradients(step(hidden), hidden), 1e-6)
    traced = [node.name for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")]
    assert traced == ["sin", "addcmul", "add"]


H, W, LABELS = torch.zeros(2, 3, 4), torch.zeros(5, 4), torch.zeros(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    "changes, kind, pattern",
    [
        ({"mode": "per_token"}, ValueError, "mode must be 'micro_batch_mean' or .* got 'per_token'"),
        ({"labels": LABELS[:, :2]}, ValueError, r"hidden has shape \[2, 3, 4\], but labels has shape \[2, 2\]"),
        (
            {"labels": LABELS[0], "weight": None},
            ValueError,
            r"logits has shape \[2, 3, 4\], but labels has shape \[3\]",
        ),
        ({"labels": LABELS[0, 0]}, ValueError, r"labels must be .* \[..., tokens\]"),
        ({"labels": LABELS.float()}, TypeError, "labels .*float32"),
        ({"labels": None}, TypeError, "labels must be a tensor"),
        ({"labels": torch.tensor([[0, 0, 0], [0, 0, 5]])}, IndexError, r"labels\[1, 2\] = 5 .* \[0, 5\)"),
        ({"ignore_index": -1, "labels": LABELS - 100}, IndexError, r"labels\[0, 1\] = -100 .* ignore_index=-1"),
        ({"weight": W.T}, ValueError, "weight has width 5"),
        ({"weight": None, "bias": W[0]}, ValueError, "bias needs a weight"),
        ({"cu_seqlens": [0, 4]}, ValueError, "cu_seqlens ends at 4, but the sequence has 3 tokens, and the 2 .* 6"),
        ({"cu_seqlens": [0, 4, 6]}, ValueError, "crosses the end of row 0, at 3"),
        ({"denominator": 0, "mode": "token_mean"}, ValueError, "denominator must be positive, .* got 0"),
        ({"denominator": torch.ones(2), "mode": "token_mean"}, ValueError, "denominator must be one constant number"),
        ({"gradient_scale": 0}, ValueError, "gradient_scale must be positive"),
        ({"sharding": "zigzag"}, TypeError, "sharding must be a SequenceSharding"),
        ({"sharding": SequenceSharding(6, None)}, ValueError, "labels, which must not be sharded, has length 3"),
        ({"sharding": SequenceSharding(3, None, pad_multiple=2)}, ValueError, r"this rank's shard is \[2, 4\]"),
        (
            {"sharding": SequenceSharding(3, None, cu_seqlens=[0, 1, 3]), "cu_seqlens": [0, 2, 3]},
            ValueError,
            "cu_seqlens differs from the sharding's",
        ),
    ],
)
def test_bad_input(changes, kind, pattern):
    assert_same_error(lambda: causal_lm_loss(**{"hidden": H, "weight": W, "labels": LABELS, **changes}), kind, pattern)


def test_bad_lists_of_micro_batches():
    with pytest.raises(TypeError, match="a tensor for each micro-batch"):
        loss_denominator(LABELS, mode="token_mean")
    with pytest.raises(ValueError, match="cu_seqlens has 2 entries, but labels has 1"):
        loss_denominator([LABELS], mode="token_mean", cu_seqlens=[0, 3])
    with pytest.raises(ValueError, match="got 'mean'"):
        loss_denominator([], mode="mean")
