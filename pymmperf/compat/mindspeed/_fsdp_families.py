"""MindSpeed-MM's own copies of the Qwen3 models, described to `patch_model`."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.family import ModelFamily, Tower
from pymmperf.integrations.transformers.models import qwen, qwen3_omni


class HostModel(NamedTuple):
    base: str = "model."
    """The path of the module that holds `visual` and `get_image_features`."""
    decoder: str = "model.language_model"
    has_deepstack: bool = True
    """The encoder returns the pair (features, deepstack features), and not a `pooler_output`."""
    has_audio: bool = False
    after_encoder: tuple[str, ...] = ()

    @property
    def encoder(self) -> str:
        return f"{self.base}visual"

    def family(self, config: Any, ulysses_size: int, dtype: torch.dtype) -> ModelFamily:
        """`dtype` is the one to which the trainer casts its batches."""
        (tower,), merge = qwen.qwen2_5_vl(config).towers, config.vision_config.spatial_merge_size
        merged = Rows(lambda grid: grid.prod(1) // merge**2)
        spec = replace(
            tower.spec,
            outputs=merged if self.has_deepstack else {"pooler_output": merged},
            blank=(1, merge, merge * ulysses_size),  # Each of the encoder's Ulysses ranks needs a feature.
        )
        tower = replace(tower, encoder=self.encoder, features=f"{self.base}get_image_features", spec=spec)
        towers = [_audio_tower(config, dtype), tower] if self.has_audio else [tower]
        return ModelFamily(decoder=self.decoder, towers=towers, after_towers=self.after_encoder)


def _audio_tower(config: Any, dtype: torch.dtype) -> Tower:
    """Clips stay where they are, since the host's features of one depend on the others in its call."""
    tower = qwen3_omni.qwen3_omni_thinker(config).towers[0]
    blank = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tower.blank.items()}
    spec = replace(tower.spec, derived={})  # The host's encoder takes no precomputed arguments.
    return replace(tower, encoder="audio_tower", features="get_audio_features", spec=spec, blank=blank, balance=False)


_QWEN3_5 = HostModel(has_deepstack=False, after_encoder=("model.language_model.embed_tokens",))
_HOST_MODELS = {
    "Qwen3VLMoeForConditionalGeneration": HostModel(),
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5,
    "Qwen3OmniMoeThinkerForConditionalGeneration": HostModel(base="", decoder="model", has_audio=True),
}


def host_model_of(kind: type) -> HostModel | None:
    """A subclass or a namesake from elsewhere may call its encoder in another way, so it is not known."""
    return _HOST_MODELS.get(kind.__name__) if kind.__module__.startswith("mindspeed_mm.fsdp.models.") else None
