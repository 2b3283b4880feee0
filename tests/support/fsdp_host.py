"""Toy models that call their encoders as those of MindSpeed-MM's FSDP2 back end do, and the class that shards them.

Under Ulysses an encoder works on a shard of the patches, keeps its lengths in globals that checkpointed blocks read,
and returns its deepstack features in shards.
"""

import copy
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling

from tests.support.stock_models import AUDIO, MELS, MODELS
from tests.support.tiny_qwen import IMAGE, PATCH_WIDTH, VIDEO, VOCABULARY
from tests.support.training import ddp

MODULE, WIDTH, IS_NPU_AVAILABLE = "mindspeed_mm.fsdp.models.toy", 8, True
live = SimpleNamespace(ulysses=None, lengths={}, patches=0)
get_seq_len, set_seq_len = live.lengths.__getitem__, live.lengths.__setitem__


def own_rows(x):
    return x.tensor_split(live.ulysses.size())[live.ulysses.rank()]


def all_rows(shard, total):
    whole = shard.new_zeros(total, *shard.shape[1:])
    assert len(own_rows(whole)) == len(shard), "the recorded length is not that of these shards"
    own_rows(whole).copy_(shard)
    dist.all_reduce(whole, group=live.ulysses)
    return whole


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard, total):
        return all_rows(shard, total)

    @staticmethod
    def backward(ctx, gradient):
        return own_rows(gradient) * live.ulysses.size(), None


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx, whole):
        ctx.total = len(whole)
        return own_rows(whole).clone()

    @staticmethod
    def backward(ctx, gradient):
        return all_rows(gradient, ctx.total) / live.ulysses.size()


def gather(x):
    return x if live.ulysses is None else Gather.apply(x, get_seq_len("visual"))


def split(x):
    return x if live.ulysses is None else Split.apply(x)


class Block(nn.Linear):
    def forward(self, x):
        # The host's blocks are given the frames' lengths, and read the globals only under Ulysses.
        return checkpoint(self.mix, x, None if live.ulysses else get_seq_len("per_visual"), use_reentrant=False)

    def mix(self, x, lengths):
        frames = gather(super().forward(x)).split((get_seq_len("per_visual") if lengths is None else lengths).tolist())
        return split(torch.cat([(frame + frame.mean(0)).tanh() for frame in frames]))


class Encoder(nn.Module):
    def __init__(self, has_deepstack):
        super().__init__()
        self.embed, self.block = nn.Linear(PATCH_WIDTH, WIDTH), Block(WIDTH, WIDTH)
        self.mergers = nn.ModuleList(nn.Linear(4 * WIDTH, WIDTH) for _ in range(1 + has_deepstack))

    def forward(self, hidden_states, grid_thw, **kwargs):
        live.patches += len(hidden_states)
        set_seq_len("visual", len(hidden_states))
        set_seq_len("per_visual", grid_thw[:, 1:].prod(1).repeat_interleave(grid_thw[:, 0]))
        x = self.block(split(self.embed(hidden_states.to(self.embed.weight.dtype))))
        merged = split(gather(x).view(-1, 4 * WIDTH))
        features, *deepstack = (merger(merged) for merger in self.mergers)
        set_seq_len("visual", len(hidden_states) // 4)
        if deepstack:
            return gather(features), deepstack
        return BaseModelOutputWithPooling(last_hidden_state=x, pooler_output=gather(features))


class AudioEncoder(nn.Linear):
    """Like the host's, it does not cast its input, and a clip's features depend on the other clips."""

    def forward(self, input_features, feature_lens=None):
        x = super().forward(input_features.T)
        tokens = (feature_lens // 100 * 13 + (feature_lens % 100 + 7) // 8).sum()
        return BaseModelOutput(last_hidden_state=(x + x.sum(0).tanh())[:tokens])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, inputs_embeds, visual_pos_masks=None, deepstack_visual_embeds=()):
        x = self.layers[0](inputs_embeds).tanh()
        for features in deepstack_visual_embeds:
            x = self._deepstack_process(x, visual_pos_masks, features)
        return self.layers[1](x.cumsum(1) / 8).tanh()

    def _deepstack_process(self, hidden_states, visual_pos_masks, visual_embeds):
        return hidden_states.index_put((visual_pos_masks,), gather(visual_embeds), accumulate=True)


class Parts:
    def get_image_features(self, pixel_values, image_grid_thw=None):
        return self.visual(pixel_values, grid_thw=image_grid_thw)

    def get_audio_features(self, input_features, feature_attention_mask=None):
        frames = input_features.transpose(1, 2)[feature_attention_mask.bool()]
        return self.audio_tower(frames.T, feature_lens=feature_attention_mask.sum(1)).last_hidden_state

    def run(self, decoder, embeds_first, input_ids, **batch):
        x, features, deepstack = decoder.embed_tokens(input_ids) if embeds_first else None, {}, {}
        if "input_features" in batch:
            features[AUDIO] = self.get_audio_features(batch["input_features"], batch["feature_attention_mask"])
        for token, pixels, kind in ((IMAGE, "pixel_values", "image"), (VIDEO, "pixel_values_videos", "video")):
            if pixels in batch:
                output = self.get_image_features(batch[pixels], batch[f"{kind}_grid_thw"])
                if isinstance(output, tuple):
                    features[token], (deepstack[token],) = output
                else:
                    features[token] = output.pooler_output
        x = decoder.embed_tokens(input_ids) if x is None else x
        for token, rows in features.items():
            x = x.masked_scatter((input_ids == token)[..., None], rows)
        if not deepstack:
            return decoder(inputs_embeds=x)
        marks, levels = (input_ids == IMAGE) | (input_ids == VIDEO), list(deepstack.values())
        if len(levels) == 2:  # As in the host, this needs whole features, and not shards.
            joint = levels[0].new_zeros(int(marks.sum()), WIDTH)
            for token, rows in deepstack.items():
                joint[input_ids[marks] == token] = rows
            levels = [joint]
        return decoder(inputs_embeds=x, visual_pos_masks=marks, deepstack_visual_embeds=levels)


class Base(Parts, nn.Module):
    def __init__(self, has_deepstack):
        super().__init__()
        self.visual, self.language_model = Encoder(has_deepstack), Decoder()

    def forward(self, **batch):
        return self.run(self.language_model, len(self.visual.mergers) > 1, **batch)


class Model(Parts, transformers.PreTrainedModel):
    base_model_prefix = "model"

    def __init__(self, name):
        kind, config = MODELS[name]
        super().__init__(kind.config_class(**copy.deepcopy(config), attn_implementation="eager"))
        if name == "omni3":
            self.audio_tower, self.visual, self.model = AudioEncoder(MELS, WIDTH), Encoder(True), Decoder()
        else:
            self.model = Base(has_deepstack=name == "qwen3_vl_moe")
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, labels, **batch):
        x = self.model(**batch) if isinstance(self.model, Base) else self.run(self.model, True, **batch)
        return nn.functional.cross_entropy(self.lm_head(x)[0, :-1].float(), labels[0, 1:])


for part in (Encoder, Decoder):
    part.__module__ = MODULE


def toy(name, called=None):
    """Named as the host's copy of the stock model `name`, unless it is `called` something else."""
    torch.manual_seed(0)
    return type(called or MODELS[name][0].__name__, (Model,), {"__module__": MODULE})(name).train()


class ParallelApplier:
    def __init__(self, mesh=None, sharded=True, ring=1, param_dtype=None):
        """`mesh` has the dims dp and ulysses."""
        self.config, self.sharded = SimpleNamespace(fsdp_plan=SimpleNamespace(param_dtype=param_dtype)), sharded
        self.parallel_state = SimpleNamespace(
            ring_attention_size=ring,
            fully_shard_parallel_size=mesh.size() if mesh is not None and sharded else 1,
            ulysses_parallel_size=1 if mesh is None else mesh["ulysses"].size(),
            get_dp_group=lambda: mesh.get_group("dp"),
            get_ulysses_group=lambda: mesh.get_group("ulysses"),
        )

    def __call__(self, model):
        if not self.sharded:
            return ddp(model, find_unused_parameters=True)
        policy = MixedPrecisionPolicy(self.config.fsdp_plan.param_dtype and torch.bfloat16, cast_forward_inputs=False)
        names = ("block", "visual", "audio_tower", "embed_tokens", "layers.0", "layers.1", "language_model", "lm_head")
        for unit in (*(module for name, module in list(model.named_modules())[::-1] if name.endswith(names)), model):
            fully_shard(unit, mp_policy=policy)
        return model


def flash_attention_forward(module, query, key, value, attention_mask, cu_seq_lens_q=None, input_layout="1NTD", **_):
    """Like the host's on an NPU, it loses the bounds of equally long sequences in its default layout."""
    lengths = cu_seq_lens_q.diff().tolist()
    if input_layout == "1TND":
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    elif len(set(lengths)) == 1:
        lengths = [sum(lengths)]
    sequences = zip(*(x.split(lengths, 2) for x in (query, key, value)), strict=True)
    return torch.cat([nn.functional.scaled_dot_product_attention(*each) for each in sequences], 2).transpose(1, 2), None


@contextmanager
def fsdp_host():
    attention = ModuleType("mindspeed_mm.fsdp.ops.flash_attn.flash_attn")
    attention.flash_attention_forward = flash_attention_forward
    parallelize = ModuleType("mindspeed_mm.fsdp.distributed.torch_parallelize")
    parallelize.ParallelApplier = ParallelApplier
    added = {MODULE: sys.modules[__name__], parallelize.__name__: parallelize, attention.__name__: attention}
    sys.modules.update(added)
    try:
        yield attention
    finally:
        for name in added:
            del sys.modules[name]


def under_ulysses(group):
    return mock.patch.object(live, "ulysses", group if group.size() > 1 else None)
