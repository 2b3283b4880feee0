"""Training a model beside a reference that runs every replica's batches in one process."""

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.support.helpers import gradients


def ddp(model, **options):
    """Small buckets make DDP's reductions interleave with the collectives of the backward pass."""
    return DistributedDataParallel(model, bucket_cap_mb=0.0005, **options)


def assert_same_gradients(model, reference, tolerance=5e-5, *, atol=None, by_name=True):
    """Without `by_name`, parameters are matched by their order, since wrappers change their names."""
    found, expected = gradients(model), gradients(reference)
    if not by_name:
        found = dict(zip(expected, found.values(), strict=True))
    assert any(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance if atol is None else atol)


def beside_one_process(model, reference, steps, loss_of, lr=0.02):
    """Yields each step's batches and the reference's loss on each, with the gradients of their mean in `reference`.

    The caller runs its own batch through `model` and compares. Both models then take a step of SGD.
    """
    for batches in steps:
        losses = torch.stack([loss_of(batch) for batch in batches])
        losses.mean().backward()
        yield batches, losses
        trained = {name: p for name, p in model.named_parameters() if type(p.grad) is torch.Tensor}
        with torch.no_grad():
            for parameter in (*model.parameters(), *reference.parameters()):
                if parameter.grad is not None:
                    parameter -= lr * parameter.grad
                parameter.grad = None
            # The gradients have been compared. Their last bits, left in the weights, can grow a hundredfold a step.
            for name, parameter in reference.named_parameters():
                if name in trained:
                    parameter.copy_(trained[name])
