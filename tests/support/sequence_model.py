"""A one-layer transformer that uses every piece of context parallelism, and packed batches for it."""

import torch
from torch import nn

from pymmperf import SequenceSharding, causal_lm_loss, shard_batch, ulysses_attention
from tests.support.parallel_reference import document_attention, samples_of

VOCABULARY = 17


class Model(nn.Module):
    """The embedding comes before the cut, and the head is tied to it."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCABULARY, 8), nn.Embedding(16, 8)
        self.projection, self.output = nn.Linear(8, 12), nn.Linear(8, 8)

    def states(self, embeddings, positions, attend):
        x = embeddings + self.positions(positions)
        query, key, value = self.projection(x).unflatten(-1, (6, 2)).transpose(1, 2).split([4, 1, 1], dim=1)
        return x + self.output(attend(query, key, value).transpose(1, 2).flatten(2))

    def samples(self, ids, labels, cu_seqlens):
        positions = torch.cat([torch.arange(n) for n in torch.tensor(cu_seqlens).diff()])
        hidden = self.states(self.embedding(ids), positions, document_attention(ids.shape[1], cu_seqlens))
        return samples_of(hidden, self.embedding.weight, labels, cu_seqlens)

    def forward(self, ids, labels, cu_seqlens, cp_group, order, **options):
        sharding = SequenceSharding(ids.shape[1], cp_group, order=order, cu_seqlens=cu_seqlens)
        shard, attend = shard_batch({"inputs_embeds": self.embedding(ids)}, sharding), document_attention(0, cu_seqlens)
        hidden = self.states(
            shard["inputs_embeds"], shard["position_ids"], lambda *inputs: ulysses_attention(attend, *inputs, sharding)
        )
        return causal_lm_loss(hidden, self.embedding.weight, labels, sharding=sharding, **options)


def random_micro_batch():
    length = int(torch.randint(7, 16, ()))
    ids = torch.randint(VOCABULARY, (1, length))
    labels = ids.masked_fill(torch.arange(length) < torch.randint(length + 1, ()), -100)
    return ids, labels, [0, int(torch.randint(1, length, ())), length]
