"""The scores that stand in for logits, against real ones. tests/stacks runs the trainers that read them."""

import pytest
import torch

from pymmperf.integrations.transformers.scores import ScoredOutput

LOGITS = torch.arange(4 * 5 * 7.0).sin().view(4, 5, 7)
MASK = LOGITS[:2, 1:, 0] > 0


def scores(temperature=1.0):
    scaled = LOGITS / temperature
    return ScoredOutput(None, None, temperature, top1=scaled.argmax(-1), mean_logits=scaled.mean(-1)).logits


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.argmax(dim=-1),
        lambda x: x[..., :-1, :].contiguous().detach().chunk(2, dim=0)[1][MASK].mean(-1),
        lambda x: x[:, :-1, :][:, -2:].argmax(-1),
        lambda x: x[1, ...].mean(-1),
    ],
)
def test_they_give_what_the_logits_give(read):
    assert torch.equal(read(scores()), read(LOGITS))
    assert torch.equal(read(scores(0.7) / 0.7), read(LOGITS / 0.7))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[..., 0],
        lambda x: x[:, :, :3],
        lambda x: x.argmax(1),
        lambda x: x.chunk(2, dim=-1),
        lambda x: (x / 2).mean(-1),
        lambda x: x.entropy_from_logits(),
        lambda x: x.softmax(-1),
        lambda x: torch.logsumexp(x, -1),
    ],
)
def test_any_other_use_says_how_to_get_logits(read):
    with pytest.raises((TypeError, AttributeError), match="fuse_loss=False"):
        read(scores())
