"""The loss written the obvious way, on the full logits."""

import torch
import torch.nn.functional as F

EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}


def problem(tokens=(3, 7), width=16, vocabulary=53, dtype=torch.float32, ignored=0.3):
    """hidden, weight and bias, which require gradients, and labels."""
    operands = torch.randn(*tokens, width), torch.randn(vocabulary, width) * 2 * width**-0.5, torch.randn(vocabulary)
    labels = torch.randint(vocabulary, tokens).masked_fill(torch.rand(tokens) < ignored, -100)
    return *[operand.to(dtype).requires_grad_() for operand in operands], labels


def plain_loss(
    hidden,
    weight,
    labels,
    *,
    bias=None,
    token_weights=None,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
):
    logits = F.linear(hidden, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    losses = F.cross_entropy(
        logits.view(-1, len(weight)),
        labels.flatten().long(),
        reduction="none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    ).view(labels.shape)
    weights = (labels != ignore_index).to(losses.dtype) * (1 if token_weights is None else token_weights)
    losses = weights * (losses + z_loss * logits.logsumexp(-1) ** 2)
    return losses if reduction == "none" else losses.sum() / (weights.sum() if reduction == "mean" else 1)


def loss_and_gradients(function, hidden, weight, bias, labels, upstream=1.0, **options):
    loss = function(hidden, weight, labels, bias=bias, **options)
    operands = [operand for operand in (hidden, weight, bias) if operand is not None]
    return [loss.detach(), *torch.autograd.grad((loss * upstream).sum(), operands)]


def exact(hidden, weight, bias, labels, upstream=1.0, **options):
    doubled = [None if x is None else x.detach().double().requires_grad_() for x in (hidden, weight, bias)]
    return loss_and_gradients(plain_loss, *doubled, labels, upstream, **options)


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def assert_all_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape and relative_error(ours, theirs) <= tolerance
