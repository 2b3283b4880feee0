"""`mindspeed_mm.models.transformers_model`: a transformers model with MindSpeed-MM's losses."""

import importlib
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._default_mode import run_fused, why_not_fused
from pymmperf.compat.mindspeed._model_losses import LOSS_KEYWORDS, Losses
from pymmperf.compat.mindspeed.chunkloss import calculate_chunk_size
from pymmperf.integrations.transformers.lm_head import warn_unfused

__all__ = ["TransformersModel"]

_COMPUTE_MODES = ("default", "chunk", "dynamic_chunk")


def _model_class(config: Any, hf_config: Any) -> Any:
    import transformers

    hub = _host.settings.model_hub
    if hub is None and "mindspeed_mm" in sys.modules:
        hub = importlib.import_module("mindspeed_mm.models.transformers.modelhub").ModelHub
    if hub is not None:
        return hub.build(config, hf_config)
    names = hf_config.architectures or []
    if (found := next(filter(None, (getattr(transformers, name, None) for name in names)), None)) is None:
        raise ValueError(f"transformers has no class among the architectures {names}; pass a model_hub to configure")
    return found


class TransformersModel(Losses, nn.Module):
    """Loads the model at `args.mm.model.init_from_hf_path` in fp32 on the CPU, or builds it without weights."""

    def __init__(self, config: Any) -> None:
        import transformers

        super().__init__()
        self.loss_compute_mode = _host.argument("mm.model.loss_cfg.compute_mode", "default")
        if self.loss_compute_mode not in _COMPUTE_MODES:
            raise NotImplementedError(
                f"loss_cfg.compute_mode must be one of {_COMPUTE_MODES}, got {self.loss_compute_mode!r}"
            )
        usual_size = 4096 if self.loss_compute_mode == "dynamic_chunk" else 1024
        self.loss_chunk_size = _host.argument("mm.model.loss_cfg.chunk_size", usual_size)
        self.router_aux_loss_coef = _host.argument("mm.model.loss_cfg.router_aux_loss_coef", 0.0)
        if (path := _host.argument("mm.model.init_from_hf_path")) is None:
            raise ValueError("args.mm.model.init_from_hf_path is not set; without Megatron, pass args to configure")
        trust = {"trust_remote_code": _host.argument("trust_remote_code", False)}
        self.config, self.transformer_config = config, transformers.AutoConfig.from_pretrained(path, **trust)
        model_class = _model_class(config, self.transformer_config)
        if hasattr(model_class, "overwrite_transformer_config"):
            self.transformer_config = model_class.overwrite_transformer_config(self.transformer_config)
        if _host.argument("init_model_with_meta_device"):
            # The caller chooses the device.
            self.model = versions.build_without_weights(model_class, self.transformer_config).float()
        else:
            self.model = model_class.from_pretrained(path, config=self.transformer_config, dtype=torch.float32, **trust)
        if hasattr(self.model, "freeze"):
            self.model.freeze(config)
        self.model.train()
        self.model.config.use_cache = self.model.config.get_text_config().use_cache = False
        self._takes_loss_ctx = "loss_ctx" in inspect.signature(self.model.forward).parameters

    def forward(
        self,
        input_ids: Tensor,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache_position: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """`{loss, loss_mask}`, and `token_nums` for logits under context parallelism. Without labels, `{logits}`."""
        given = {
            "input_ids": input_ids,
            "pixel_values": pixel_values,
            "image_grid_thw": image_grid_thw,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "cache_position": cache_position,
        }
        for_loss = {name: kwargs.get(name) for name in LOSS_KEYWORDS}
        if not self._takes_loss_ctx:  # A stock model would hand them to its encoder.
            kwargs = {name: value for name, value in kwargs.items() if name not in LOSS_KEYWORDS}
        inputs = {**{name: x for name, x in given.items() if x is not None}, **kwargs, "use_cache": False}
        if labels is None:
            return {"logits": self.model(**inputs).logits.float()}
        if self.router_aux_loss_coef:
            inputs["output_router_logits"] = True

        outputs = loss = None
        if self.loss_compute_mode != "default":
            total_size = self.loss_chunk_size if self.loss_compute_mode == "dynamic_chunk" else None
            loss_ctx, mask = self.build_loss_ctx(labels, -100, self.loss_chunk_size, total_size=total_size, **for_loss)
            if self._takes_loss_ctx:
                outputs = self.model(**inputs, loss_ctx=loss_ctx)
                loss = outputs.loss
            elif (reason := why_not_fused(self, self.model, inputs)) is None:
                outputs, loss = run_fused(self.model, inputs, loss_ctx)
            else:
                warn_unfused(reason)
        if loss is None:
            loss_ctx, mask = self.build_loss_ctx(labels, -100, None, **for_loss)
            outputs = self.model(**inputs)
            loss = loss_ctx(outputs.logits)
        result = {"loss": loss, "loss_mask": mask}
        if self.loss_compute_mode == "default" and _host.group("cp").size() > 1:
            result["token_nums"] = mask.sum()

        if self.router_aux_loss_coef:
            if (aux_loss := getattr(outputs, "aux_loss", None)) is None:
                raise ValueError(f"router_aux_loss_coef is set, but {type(self.model).__name__} returns no aux_loss")
            result |= {"loss": loss + self.router_aux_loss_coef * aux_loss, "aux_loss": aux_loss}
        return result

    def calculate_chunk_size(self, batch_size: int, total_size: int = 4096) -> int:
        return calculate_chunk_size(batch_size, total_size)

    def fully_shard(self, process_group: Any, fsdp2_config_path: Any, **kwargs: Any) -> Any:
        """The model's own method, or False if it has none."""
        if not hasattr(self.model, "fully_shard"):
            return False
        return self.model.fully_shard(process_group=process_group, fsdp2_config_path=fsdp2_config_path, **kwargs)
