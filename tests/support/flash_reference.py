"""FlashAttention's documented convention in plain torch, for the CPU."""

import itertools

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
