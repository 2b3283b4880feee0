"""The check that the first use of an op runs on a GPU: its usual kernels, against plain torch on the host."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from pymmperf.backend.kernels import Kernels, Op
from pymmperf.backend.library import NativeUnavailableError


def quick_check(device: torch.device, kernels: Kernels, op: Op) -> None:
    check = {"segments": _check_segments, "loss": _check_loss}[op]
    try:
        # A new thread has none of the caller's autocast, default device, checkpointing or dispatch modes.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(check, device, kernels).result()
    except torch.OutOfMemoryError:  # Not a lasting error, so it must not be remembered as one.
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise NativeUnavailableError(f"The cuda kernels for the {op} failed their quick check: {cause}") from error


def _random(rows: int, columns: int) -> Tensor:
    """From a generator of its own, so that the program's random numbers do not depend on whether this ran."""
    generator = torch.Generator().manual_seed(0)
    return (3 * torch.randn(rows, columns, dtype=torch.float32, generator=generator)).bfloat16()


def _expect(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    torch.testing.assert_close(actual.cpu().double(), expected.double(), rtol=tolerance, atol=1e-30)


def _check_segments(device: torch.device, kernels: Kernels) -> None:
    x = _random(300, 128)
    # The second call reuses the kernel that the first one compiled.
    for split, scale in ((100, 1.0), (7, 1.0), (100, 0.25)):
        table = torch.tensor([[split, 0, 300 - split], [0, 305 - split, split]])
        expected = torch.cat([x[split:] * scale, x.new_full((5, 128), -1), x[:split] * scale])
        _expect(kernels.copy_segments(x.to(device), table, 0, 1, [305], -1.0, scale), expected, 0)


def _check_loss(device: torch.device, kernels: Kernels) -> None:
    assert kernels.unnormalized_gradient_ is not None and kernels.scale_rows_ is not None
    logits, labels, rounding = _random(3, 9001), torch.tensor([0, 4500, 9000]), torch.finfo(torch.bfloat16).eps
    logits[1, 8500] = 50  # A late peak makes the kernels rescale what came before it.
    losses = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
    gradient = logits.double().softmax(1) - torch.nn.functional.one_hot(labels, logits.shape[1])
    in_two_passes, in_one_pass, for_entropy = (logits.to(device, copy=True) for _ in range(3))
    labels = labels.to(device)

    row_max, sum_exp, target_logit, _ = kernels.softmax_statistics(in_two_passes, labels, 0.0).unbind(1)
    _expect(row_max - target_logit + sum_exp.log(), losses, 1e-4)
    factors = torch.stack([row_max, 1 / sum_exp, torch.zeros_like(row_max), torch.ones_like(row_max)], dim=1)
    kernels.softmax_gradient_(in_two_passes, labels, factors, 0.0)
    _expect(in_two_passes, gradient, rounding)

    row_max, sum_exp, target_logit, _ = kernels.unnormalized_gradient_(in_one_pass, labels).unbind(1)
    _expect(row_max - target_logit + sum_exp.log(), losses, 1e-4)
    kernels.scale_rows_(in_one_pass, 1 / sum_exp)
    _expect(in_one_pass, gradient, 2 * rounding)

    shifted = logits.double() - logits.double().amax(1, keepdim=True)
    row_max, _, _, _, moment = kernels.softmax_statistics(for_entropy, labels, 0.0, True).unbind(1)
    _expect(moment, (shifted.exp() * shifted).sum(1), 1e-4)
    only_tilt = torch.stack([row_max, *[torch.zeros_like(row_max)] * 3, torch.ones_like(row_max)], dim=1)
    kernels.softmax_gradient_(for_entropy, labels, only_tilt, 0.0)
    _expect(for_entropy, shifted.exp() * shifted, rounding)
