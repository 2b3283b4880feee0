"""Per-token results from the stock model's logits, and a loss that uses them as preference training does."""

from types import SimpleNamespace

import torch
from torch.distributions import Categorical

EVERYTHING = {"return_entropy": True, "return_metrics": True, "temperature": 0.7}


def stock_scores(model, labels, temperature=1.0, **batch):
    inputs = {name: x for name, x in batch.items() if not name.startswith("return_")}
    logits = model(**inputs).logits[:, :-1].double() / temperature
    targets, distribution = labels[:, 1:], Categorical(logits=logits)

    def like_labels(x, fill=0):
        x = x.float() if x.is_floating_point() else x
        return torch.nn.functional.pad(x.masked_fill(targets == -100, fill), (1, 0), value=fill)

    return SimpleNamespace(
        log_probs=like_labels(distribution.log_prob(targets.clamp(min=0))),
        entropy=like_labels(distribution.entropy()),
        top1=like_labels(logits.argmax(-1), -1),
        mean_logits=like_labels(logits.mean(-1).detach()),
    )


def preference_loss(output):
    """It is not linear in the log-probabilities, and each token's entropy has a weight of its own."""
    weights = torch.arange(output.entropy.shape[1]).cos()
    return (output.log_probs.sum(1) / 50).square().mean() + (output.entropy * weights).mean()


def assert_same_scores(output, expected, names=("log_probs", "entropy", "top1", "mean_logits")):
    for name in names:
        torch.testing.assert_close(getattr(output, name), getattr(expected, name), rtol=1e-4, atol=1e-4)
