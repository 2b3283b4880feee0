"""Where documents begin, for the loss and for transformers' attention."""

import numpy as np
import pytest
import torch

from pymmperf.context_parallel.documents import find_documents

PACKED = [[0, 1, 2, 0, 1, 2]]
FLASH = {"cu_seq_lens_q": [0, 2, 6], "cu_seq_lens_k": [0, 2, 6], "max_length_q": 4, "max_length_k": 4}
BLOCKS = torch.block_diag(torch.ones(2, 2), torch.ones(3, 3), torch.zeros(1, 1)).tril().bool()[None, None]

# The fields, then the bounds for the loss, for SDPA and for flash attention.
CASES = [
    ({}, [0, 6], [0, 6], [0, 6]),
    ({"position_ids": PACKED}, [0, 3, 6], [0, 3, 6], [0, 3, 6]),
    ({"position_ids": [PACKED] * 4}, [0, 3, 6], [0, 3, 6], [0, 3, 6]),
    ({"position_ids": [PACKED] * 3}, [0, 6], [0, 6], [0, 6]),
    ({"position_ids": [[0, 1, 2, 3, 0, 0]]}, [0, 4, 5, 6], [0, 4, 5, 6], [0, 4, 5, 6]),
    ({"position_ids": [[0, 1, 2, 7, 8, 9]]}, [0, 3, 6], [0, 3, 6], [0, 6]),
    ({"position_ids": PACKED, "attention_mask": [[1] * 6]}, [0, 3, 6], [0, 6], [0, 3, 6]),
    ({"position_ids": PACKED, "attention_mask": [[1] * 5 + [0]]}, [0, 3, 6], [0, 6], [0, 6]),
    ({"position_ids": [[1, 1, 0, 1, 2, 3]], "attention_mask": [[0, 0, 1, 1, 1, 1]]}, [0, 6], [0, 6], [0, 6]),
    ({"position_ids": [[0, 1, 2, 3, 4, 5]], "attention_mask": [[1, 1, 0, 0, 1, 1]]}, [0, 6], [0, 6], [0, 6]),
    ({"attention_mask": [[1, 1, 2, 2, 2, 0]]}, [0, 2, 6], [0, 6], [0, 6]),
    ({"attention_mask": [[1, 0, 0, 0, 0, 0]]}, [0, 1, 2, 3, 4, 5, 6], [0, 6], [0, 6]),
    ({"attention_mask": BLOCKS}, [0, 2, 6], [0, 2, 6], None),
    ({"attention_mask": torch.where(BLOCKS, 0, -torch.inf)}, [0, 2, 6], [0, 2, 6], None),
    (FLASH, [0, 2, 6], [0, 6], [0, 2, 6]),
    ({"cu_seq_lens_q": [0, 2, 6], "position_ids": PACKED}, [0, 2, 6], [0, 3, 6], [0, 3, 6]),
    ({"cu_seqlens": [0, 2, 4, 6], "attention_mask": [[1, 1, 1, 1, 0, 0]]}, [0, 2, 6], [0, 6], [0, 6]),
    ({"cu_seqlens": [0, 2, 5], "attention_mask": [[0, 1, 1, 1, 1, 1]]}, [0, 3, 6], [0, 6], [0, 6]),
]


def batch_of(fields):
    return {"input_ids": torch.arange(6)[None], **{name: torch.as_tensor(x) for name, x in fields.items()}}


@pytest.mark.parametrize(("fields", "loss", "sdpa", "flash"), CASES)
def test_each_sign(fields, loss, sdpa, flash):
    for attention, expected in {None: loss, "sdpa": sdpa, "flash": flash}.items():
        if expected is not None:
            assert find_documents(batch_of(fields), attention=attention).bounds.tolist() == expected


@pytest.mark.parametrize("has_cache", [False, True])
def test_sdpa_documents_are_what_the_stock_attention_connects(has_cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=6, **sizes))
    for fields, *_ in CASES:
        batch = batch_of(fields)
        if np.ndim(fields.get("position_ids")) == 3:
            continue
        bounds, is_real = find_documents(batch, attention="sdpa", has_cache=has_cache)
        embeds = model.embed_tokens(batch.pop("input_ids"))
        outputs = model(inputs_embeds=embeds, use_cache=has_cache, **batch).last_hidden_state
        for token in np.flatnonzero(is_real):
            (gradient,) = torch.autograd.grad(outputs[0, token, 0], embeds, retain_graph=True)
            expected = [key for key in range(bounds[bounds <= token][-1], token + 1) if is_real[0, key]]
            assert gradient[0].any(-1).nonzero()[:, 0].tolist() == expected, fields


def test_rows_share_positions_and_never_a_document():
    batch = {"inputs_embeds": torch.zeros(2, 6, 4), "position_ids": torch.tensor(PACKED)}
    assert find_documents(batch).bounds.tolist() == [0, 3, 6, 9, 12]
    assert find_documents(batch, attention="flash").bounds.tolist() == [0, 6, 12]
    assert find_documents({"input_ids": torch.zeros(0, 6)}).bounds.tolist() == [0]
    with pytest.raises(ValueError, match="attention_mask must be a 2-D or 4-D tensor"):
        find_documents({**batch, "attention_mask": {"full_attention": None}}, attention="sdpa")
