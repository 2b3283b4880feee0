"""An image and an audio encoder with the signatures that MindSpeed-MM hooks, and their inputs."""

import torch
from torch import nn


def sizes(tp=1, cp=1, pp=1):
    return {"tp": tp, "cp": cp, "pp": pp}


class Images(nn.Linear):
    def forward(self, pixels, grid):
        self.seen = grid.tolist()
        cells = super().forward(pixels.view(-1, 12)).split((grid.prod(1) // 4).tolist())
        return torch.cat([x.cumsum(0).sin() for x in cells])


class Audio(nn.Linear):
    def forward(self, features, mask):
        rows = self._get_feat_extract_output_lengths(mask.sum(1))[1].tolist()
        return torch.cat([x[:n].cumsum(0).sin() for x, n in zip(super().forward(features.mT), rows, strict=True)])

    def _get_feat_extract_output_lengths(self, frames):
        return frames, (frames + 1) // 2


def model():
    torch.manual_seed(0)
    return nn.ModuleDict({"image_encoder": Images(12, 2), "audio_encoder": Audio(3, 2)})


def images(replica, count):
    generator = torch.Generator().manual_seed(replica)
    sides = 2 * torch.randint(1, 4, (count, 2), generator=generator)
    return torch.randn(int(sides.prod(1).sum()), 3, generator=generator), nn.functional.pad(sides, (1, 0), value=1)


def clips(replica, count):
    generator, width = torch.Generator().manual_seed(replica), 5 + 2 * replica
    frames = torch.randint(1, width, (count, 1), generator=generator)
    return torch.randn(count, 3, width, generator=generator), (torch.arange(width) < frames).long()
