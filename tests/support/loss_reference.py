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
    class_weights=None,
    low_memory=False,
):
    logits = F.linear(hidden, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    losses = F.cross_entropy(
        logits.view(-1, len(weight)),
        labels.flatten().long(),
        weight=None if class_weights is None else class_weights.to(logits.dtype),
        reduction="none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    ).view(labels.shape)
    weights = (labels != ignore_index).to(losses.dtype) * (1 if token_weights is None else token_weights)
    by_class = weights if class_weights is None else weights * class_weights[labels.clamp(0, len(weight) - 1)]
    losses = weights * losses + by_class * z_loss * logits.logsumexp(-1) ** 2
    return losses if reduction == "none" else losses.sum() / (by_class.sum() if reduction == "mean" else 1)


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


def plain_logits(hidden, weight, bias=None, temperature=1.0, softcap=None):
    logits = F.linear(hidden, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    return (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature


def plain_log_probs(hidden, weight, labels, *, return_entropy=True, ignore_index=-100, **options):
    every = plain_logits(hidden, weight, **options).log_softmax(-1)
    counts = labels != ignore_index
    entropy = -(every.exp() * every.clamp(min=-1e30)).sum(-1)
    return torch.where(counts, every.gather(-1, (labels * counts)[..., None])[..., 0], 0), entropy * counts


def stacked(function):
    """Makes the log-probabilities and the entropy one result, for `loss_and_gradients`."""
    return lambda *args, **options: torch.stack(function(*args, return_entropy=True, **options))


def exact_log_probs(hidden, weight, bias, labels, upstream, **options):
    doubled = [None if x is None else x.detach().double().requires_grad_() for x in (hidden, weight, bias)]
    return loss_and_gradients(stacked(plain_log_probs), *doubled, labels, upstream, **options)
