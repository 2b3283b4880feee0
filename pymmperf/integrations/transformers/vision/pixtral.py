"""Pixtral's encoder, which takes padded images [items, channels, height, width] and their sizes in pixels."""

from contextlib import ExitStack

from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf._utils.overrides import Override
from pymmperf._utils.upload import upload
from pymmperf.balance.encoder import crops
from pymmperf.balance.encoder.arguments import Arguments, innermost_module
from pymmperf.balance.encoder.pieces import Geometry, Share
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import read_sizes
from pymmperf.integrations.transformers.attention import _View
from pymmperf.integrations.transformers.vision.adapter import Adapter, names_in_forward, takes_keywords
from pymmperf.ops.checks import IntArray


class PixtralAdapter(Adapter):
    """The projector merges patches later, on the owner's rank, so a cell is one patch here."""

    arguments = "pixel_values", "image_sizes"

    def geometry(self) -> Geometry:
        config = self.encoder.config
        return Geometry(1, None, config.num_hidden_layers, config.hidden_size, config.patch_size)

    def feature_width(self) -> int:
        return int(self.encoder.config.hidden_size)

    def fits(self, spec: EncoderSpec) -> bool:
        return list(spec.inputs) == ["pixel_values"] and tuple(spec.sized_dims) == (2, 3)

    def is_known(self) -> bool:
        names = names_in_forward(self.encoder)
        has_positions = "rotary_emb" in names or {"patch_positional_embedding", "position_ids_in_meshgrid"} <= names
        layers = self.encoder.transformer.layers
        modules = self.encoder, *map(innermost_module, (self.encoder.transformer, *layers))
        return has_positions and all(map(takes_keywords, modules))

    def attentions(self) -> list[tuple[nn.Module, bool]]:
        return [(innermost_module(layer.attention), True) for layer in self.encoder.transformer.layers]

    def embedding(self) -> nn.Module:
        return self.encoder.patch_conv

    def take_images(self, arguments: Arguments) -> IntArray | None:
        pixels, given = map(arguments.get, self.arguments)
        sizes, side = read_sizes("image_sizes", given), self.encoder.patch_size
        if sizes.shape != (len(pixels), 2) or sizes.min() < side or (sizes > pixels.shape[2:]).any():
            return None
        arguments.set("pixel_values", crops.as_patches(pixels, sizes, side))
        return sizes // side

    def prepare(self, stack: ExitStack, arguments: Arguments, share: Share, order: Tensor) -> None:
        encoder, config, positions = self.encoder, self.encoder.config, share.positions()
        if "rotary_emb" in names_in_forward(encoder):
            rotary = encoder.rotary_emb
        else:  # Older releases look a position up in a table for the largest image.
            rotary, positions = (
                encoder.patch_positional_embedding,
                positions @ [config.image_size // config.patch_size, 1],
            )
        embed, rotate = encoder.patch_conv.forward, rotary.forward
        ids = upload(positions, arguments.get("pixel_values").device)

        def embed_as_strip(patches: Tensor) -> Tensor:
            return embed(patches).flatten(1).T[None, :, None]

        arguments.set("image_sizes", [(config.patch_size, config.patch_size * share.patches)])
        stack.enter_context(Override(encoder.patch_conv, "forward", embed_as_strip))
        stack.enter_context(Override(rotary, "forward", lambda x, _: rotate(x, ids)))
        # Under this name the encoder builds no dense mask. Its layers still see the true config.
        stack.enter_context(
            Override(encoder, "config", _View(config, **{versions.ATTENTION_NAME: "flash_attention_2"}))
        )
