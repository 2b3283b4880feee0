"""The encoders that are called as Qwen2-VL's is: with patches [rows, width] and a grid (t, h, w) for each item."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pymmperf._utils.overrides import Override
from pymmperf._utils.upload import upload
from pymmperf.balance.encoder.arguments import Arguments, innermost_module
from pymmperf.balance.encoder.pieces import Geometry, Share
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows
from pymmperf.integrations.transformers.vision.adapter import Adapter, names_in_forward, takes_keywords
from pymmperf.ops.checks import IntArray

# Newer releases call these functions, which take results that are made beforehand from the keywords.
_POSITIONS, _WINDOWS = "get_vision_position_ids", "get_vision_window_index"
_TAPS, _BILINEAR_TAPS = "get_vision_interpolation_indices_and_weights", "get_vision_bilinear_indices_and_weights"
_FUNCTIONS = {_POSITIONS, _WINDOWS, _TAPS, _BILINEAR_TAPS, "get_vision_cu_seqlens", "get_vision_attention_seqlens"}
# Older ones call these methods, which return a row for each patch.
_METHODS = ("rot_pos_emb", "fast_pos_embed_interpolate")


class QwenAdapter(Adapter):
    arguments = "hidden_states", "grid_thw"

    def geometry(self) -> Geometry:
        encoder, merge = self.encoder, self.encoder.spatial_merge_size
        window = encoder.window_size // merge // encoder.patch_size if hasattr(encoder, "window_size") else None
        width = getattr(encoder.config, "embed_dim", encoder.config.hidden_size)
        return Geometry(merge, window, len(self._full_blocks()), width)

    def feature_width(self) -> int:
        config = self.encoder.config
        outputs = 1 + len(getattr(config, "deepstack_visual_indexes", ()))
        return int(outputs * getattr(config, "out_hidden_size", config.hidden_size))

    def fits(self, spec: EncoderSpec) -> bool:
        merge = self.encoder.spatial_merge_size
        if not spec.split_slices or dict(spec.inputs) != {"hidden_states": Rows()} or spec.sizes != "grid_thw":
            return False
        grid = np.array([[1, 2 * merge, 3 * merge]])
        return all(rows.counts("the output", grid)[0] == 6 for rows in spec.output_fields.values())

    def is_known(self) -> bool:
        names = names_in_forward(self.encoder)
        functions = {name for name in names if name.startswith("get_vision")}
        return functions <= _FUNCTIONS and (_POSITIONS in names) != ("rot_pos_emb" in names)

    def attentions(self) -> list[tuple[nn.Module, bool]]:
        full = self._full_blocks()
        return [(innermost_module(block.attn), index in full) for index, block in enumerate(self.encoder.blocks)]

    def _full_blocks(self) -> set[int]:
        blocks = set(range(len(self.encoder.blocks)))
        return blocks & set(getattr(self.encoder, "fullatt_block_indexes", blocks))

    def embedding(self) -> nn.Module:
        return self.encoder.patch_embed

    def convolutions(self) -> list[nn.Module]:
        return [getattr(self.encoder, name) for name in ("patch_embed", "downsample") if hasattr(self.encoder, name)]

    def take_images(self, arguments: Arguments) -> IntArray | None:
        pixels, grid = map(arguments.get, self.arguments)
        if not isinstance(grid, Tensor) or grid.dim() != 2 or grid.shape[1] != 3 or grid.is_floating_point():
            return None
        sizes, merge = grid.numpy(force=True).astype(np.int64), self.encoder.spatial_merge_size
        if sizes.min(initial=1) < 1 or (sizes[:, 1:] % merge).any() or not 0 < sizes.prod(axis=1).sum() == len(pixels):
            return None
        return np.repeat(sizes[:, 1:] // merge, sizes[:, 0], axis=0)

    def give_to_blocks(self, stack: ExitStack, arguments: Arguments, name: str, value: Any) -> None:
        if takes_keywords(self.encoder):
            arguments.set(name, value)
        else:  # GLM-4V in 4.57. An attribute hides the child of the same name, which stays registered.
            vars(self.encoder)["blocks"] = [partial(block, **{name: value}) for block in self.encoder.blocks]
            stack.callback(vars(self.encoder).pop, "blocks")

    def prepare(self, stack: ExitStack, arguments: Arguments, share: Share, order: Tensor) -> None:
        encoder, device, names = self.encoder, arguments.get("hidden_states").device, names_in_forward(self.encoder)
        grids, merge = torch.from_numpy(share.grids()), share.geometry.merge
        rows = torch.from_numpy(share.rows()) if share.is_cut.any() else None
        bounds = torch.tensor([0, share.patches], dtype=torch.int32, device="cpu")

        def own_rows(whole: Any, dim: int = 0) -> Any:
            """From a result for whole images, keep what belongs to this rank's patches."""
            if isinstance(whole, tuple):
                return tuple(own_rows(x, dim) for x in whole)
            kept = whole if rows is None else whole.index_select(dim, upload(rows, whole.device))
            return upload(kept, device)

        if _POSITIONS in names:
            stock = inspect.unwrap(type(encoder).forward).__globals__
            given = {"position_ids": upload(share.positions(), device), "cu_seqlens": bounds, "max_seqlen": 0}
            if _WINDOWS in names:
                given |= {"window_index": order, "cu_window_seqlens": bounds, "max_window_seqlen": 0}
            if _TAPS in names:
                mode = {"mode": encoder.interpolation_mode, "align_corners": encoder.interpolation_align_corners}
                taps = stock[_TAPS](grids, encoder.num_grid_per_side, spatial_merge_size=merge, **mode)
                given["interp_indices"], given["interp_weights"] = own_rows(taps)
            if _BILINEAR_TAPS in names:
                taps = stock[_BILINEAR_TAPS](grids, encoder.num_grid_per_side, merge)
                given["bilinear_indices"], given["bilinear_weights"] = own_rows(taps, 1)
            arguments.kwargs |= given
            arguments.set("grid_thw", None)  # Whatever still reads it raises, and gives no wrong result.
        else:
            arguments.set("grid_thw", torch.tensor([[1, merge, share.patches // merge]], device="cpu"))
            for name in filter(names.__contains__, _METHODS):
                method = getattr(encoder, name)
                stack.enter_context(Override(encoder, name, lambda _, method=method: own_rows(method(grids))))
            if "get_window_index" in names:
                windows = order, bounds.tolist()
                stack.enter_context(Override(encoder, "get_window_index", lambda _: windows))
        if "embeddings" in names:  # GLM-4V fits its table of positions to the image of each patch.
            embed, sizes = encoder.embeddings.forward, (upload(share.counts * merge**2, device), upload(grids, device))
            stack.enter_context(Override(encoder.embeddings, "forward", lambda x, _, __, *at: embed(x, *sizes, *at)))
