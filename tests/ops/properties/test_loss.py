"""The fused loss against the plain one in fp64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from pymmperf import linear_cross_entropy
from tests.support.loss_reference import exact, loss_and_gradients
from tests.support.strategies import FLOATS, on_every_setting, quick, tensors

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}
OPTIONS = st.fixed_dictionaries(
    {"reduction": st.sampled_from(["mean", "sum", "none"]), "ignore_index": st.sampled_from([-100, 0])},
    optional={
        "label_smoothing": st.sampled_from([0.1, 1.0]),
        "z_loss": st.just(0.01),
        "softcap": st.sampled_from([2.0, 50.0]),
    },
)


@quick
@given(
    st.data(),
    st.lists(st.sampled_from([0, 1, 2, 3, 5, 7]), max_size=2),
    st.sampled_from([1, 3, 16, 33]),
    st.sampled_from([1, 2, 15, 17, 64, 257, 2051]),
    st.sampled_from(FLOATS),
    OPTIONS,
    st.sampled_from([3, 40, 10**6, None, None]),
)
def test_loss_and_gradients(data, tokens, width, vocabulary, dtype, options, rows_of_workspace):
    shapes = ([*tokens, width], 1), ([vocabulary, width], width**-0.5), ([vocabulary], 1)
    hidden, weight, bias = (data.draw(tensors(shape, dtype, spread)).requires_grad_() for shape, spread in shapes)
    bias = data.draw(st.sampled_from([bias, None]))
    labels = data.draw(tensors(tokens, torch.int64)) * 977 % vocabulary
    labels = labels.masked_fill(data.draw(tensors(tokens, torch.float32)) > 0.5, options["ignore_index"])
    labels = labels.to(data.draw(st.sampled_from([torch.int64, torch.int16])))
    weights = data.draw(st.one_of(st.none(), tensors(tokens, torch.int32).map(lambda x: x % 3 / 2)))
    upstream = data.draw(tensors(tokens if options["reduction"] == "none" else [], torch.float32))
    inputs, options = (hidden, weight, bias, labels, upstream), {**options, "token_weights": weights}

    expected = exact(*inputs, **options)
    if not ((labels != options["ignore_index"]) * (1 if weights is None else weights)).any():
        expected = [torch.zeros_like(tensor) for tensor in expected]  # The plain mean of nothing is NaN.
    budget = rows_of_workspace and rows_of_workspace * 8 * vocabulary
    for found in on_every_setting(
        lambda: loss_and_gradients(linear_cross_entropy, *inputs, workspace_bytes=budget, **options)
    ):
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.shape == theirs.shape
            # A gradient is a difference of terms near 1, so its error does not shrink with it.
            assert (ours.double() - theirs).norm() <= TOLERANCE[dtype] * (theirs.norm() + 1)
