"""FlashAttention's documented convention in plain torch, for the CPU."""

import itertools
from contextlib import contextmanager

import pytest
import torch


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """On [tokens, heads, dim]. Masks are aligned with the bottom right corner."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1], dropout_p) == (len(q), len(k), 0)
    assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outputs = []
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (cu_seqlens_q.tolist(), cu_seqlens_k.tolist())), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        is_hidden = (causal & (behind < 0)) | ((window_size[0] >= 0) & (behind > window_size[0]))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(is_hidden, -torch.inf).softmax(-1), v[c:d]))
    return torch.cat(outputs)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """On [batch, tokens, heads, dim]."""
    bounds = [torch.arange(len(x) + 1, dtype=torch.int32) * x.shape[1] for x in (q, k)]
    options = dropout_p, softmax_scale, causal, window_size, softcap
    flat = (x.flatten(0, 1) for x in (q, k, v))
    return flash_attn_varlen_func(*flat, *bounds, q.shape[1], k.shape[1], *options).unflatten(0, q.shape[:2])


def npu_fusion_attention(q, k, v, head_num, input_layout, *, scale, sparse_mode, atten_mask, **options):
    """Huawei's sparse_mode 3 aligns the causal mask with the bottom right corner, and 2 with the top left."""
    assert head_num == q.shape[-2] and atten_mask.shape == (2048, 2048)
    if input_layout == "BSND":
        return (flash_attn_func(q, k, v, 0, scale, True),)
    bounds = [torch.tensor([0, *options[name]], dtype=torch.int32) for name in ("actual_seq_qlen", "actual_seq_kvlen")]
    assert input_layout == "TND" and (sparse_mode == 3 or torch.equal(*bounds))
    return (flash_attn_varlen_func(q, k, v, *bounds, *(x.diff().max() for x in bounds), 0, scale, True),)


@contextmanager
def as_flash_attention(npu_sparse_mode=None):
    """transformers' own FlashAttention code then ends in these references, through its NPU code if there is a mode."""
    from transformers import modeling_flash_attention_utils as flash
    from transformers.integrations import npu_flash_attention as npu

    functions = flash_attn_func, flash_attn_varlen_func
    if npu_sparse_mode is not None:
        functions = npu.npu_flash_attn_func, npu.npu_flash_attn_varlen_func
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash, "_lazy_imports", lambda *_, **__: (*functions, None, flash._pad_input, flash._unpad_input))
        patch.setattr(flash, "_loaded_implementation", None)
        patch.setattr(npu, "npu_fusion_attention", npu_fusion_attention, raising=False)
        patch.setattr(npu, "SPARSE_MODE", npu_sparse_mode)
        patch.setattr(npu, "is_torch_npu_available", lambda: npu_sparse_mode is not None)
        yield


def with_flash_attention(model):
    """In the decoder alone."""
    model.config.get_text_config()._attn_implementation = "flash_attention_2"
    return model
