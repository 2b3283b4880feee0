"""`ModuleLayouts`: a parallel layout for each module of a model, on the same ranks."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from pymmperf.balance.encoder import EncoderBalancer, attach_balancer
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.plans import Placement
from pymmperf.distributed.groups import resolve_group, separate_group
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.layouts.config import DECODER, read_layouts
from pymmperf.layouts.layout import DIMS, Layout, arrange_ranks, own_group_among


class ModuleLayouts(Mapping[str, Layout]):
    """Each module's `Layout`, by name. Every rank builds it alike, after `init_process_group`.

    That takes one metadata all-gather over all ranks, and then creates each layout's process groups.

    Args:
        modules: for each name, a dict of "tp", "cp" and "pp" (default 1; dp is the rest), or a named DeviceMesh.
        decoder: the module whose ranks hold the batches. Its layout is the active one unless another is in use.
        order: from the dim whose ranks are neighbours to the one whose ranks lie furthest apart, as in Megatron.

    Raises:
        ValueError: if a layout does not fit the ranks, or their arguments differ. Any rank's error is raised on all.

    Example:
        >>> dist = torch.distributed
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> layouts = pymmperf.ModuleLayouts({"image_encoder": {}, "text_decoder": {"tp": 1}})
        >>> with layouts.use("image_encoder"):
        ...     layouts.active
        Layout('image_encoder', tp=1, cp=1, pp=1, dp=1)
    """

    def __init__(
        self,
        modules: Mapping[str, Mapping[str, int] | DeviceMesh],
        *,
        decoder: str = DECODER,
        order: str = "tp-cp-dp-pp",
    ) -> None:
        self._create(modules, decoder, order, is_config=False)

    @classmethod
    def from_config(cls, config: object, *, order: str = "tp-cp-dp-pp") -> "ModuleLayouts":
        """Read the layouts from a JSON or YAML file, a nested dict or parsed arguments. All ranks raise if one does."""
        layouts = cls.__new__(cls)
        layouts._create(config, DECODER, order, is_config=True)
        return layouts

    def _create(self, given: Any, decoder: str, order: str, *, is_config: bool) -> None:
        if not dist.is_initialized():
            raise RuntimeError("layouts need torch.distributed: call init_process_group first")
        with all_gather_metadata(resolve_group(None)) as metadata:
            if not isinstance(modules := read_layouts(given) if is_config else given, Mapping):
                raise TypeError(f"modules must map names to sizes, got {modules!r}; from_config reads a file")
            if decoder not in modules:
                raise ValueError(f"the decoder, {decoder!r}, is not among the modules {list(modules)}")
            arranged = {
                name: arrange_ranks(name, modules[name], order, dist.get_world_size()) for name in sorted(modules)
            }
            self.order = "-".join(dim for dim in order.lower().split("-") if dim != "ep")
            metadata.same = {
                "the set of layouts": {name: dict(zip(DIMS, x.shape, strict=True)) for name, x in arranged.items()},
                "the decoder": decoder,
                "order": self.order,
                "the checksum of the ranks' order": [zlib.crc32(ranks.tobytes()) for ranks in arranged.values()],
            }
        alone = own_group_among(np.arange(dist.get_world_size())[:, None])
        meshes = {name: given for name, given in modules.items() if isinstance(given, DeviceMesh)}
        self._layouts = {name: Layout(name, ranks, alone, meshes.get(name)) for name, ranks in arranged.items()}
        self._crossing_group = separate_group(None)
        self.decoder = self._active = self._layouts[decoder]
        self._listeners: list[Callable[[Layout], None]] = []

    def __getitem__(self, name: str) -> Layout:
        if name not in self._layouts:
            raise KeyError(f"no module is named {name!r}; there are {list(self._layouts)}")
        return self._layouts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def __deepcopy__(self, memo: dict[int, object]) -> "ModuleLayouts":
        return self  # Process groups cannot be copied; copies of a model share them.

    @property
    def active(self) -> Layout:
        return self._active

    @contextmanager
    def use(self, name: str) -> Iterator[Layout]:
        """Make a module's layout the active one for the block, for instance while building that module."""
        earlier = self._active
        self._activate(self[name])
        try:
            yield self._active
        finally:
            self._activate(earlier)

    def on_switch(self, listener: Callable[[Layout], None]) -> None:
        """Call `listener` with the layout that becomes active, to keep a framework's global state in step."""
        self._listeners.append(listener)

    def attach(
        self, name: str, encoder: nn.Module | None, spec: EncoderSpec, *, tolerance: float = 0.01
    ) -> EncoderBalancer:
        """Run `encoder` in the layout `name`, forward and backward, while it is called in the decoder's.

        Items are balanced on the way. The rules of `balance_encoder` hold, with all ranks as the group. The ranks of
        one decoder replica pass the same items. If each module averages its gradients over its own "dp_cp" group,
        they equal one process's. This call makes two metadata all-gathers over all ranks.

        Returns:
            The same handle as `balance_encoder`.

        Raises:
            KeyError, TypeError, ValueError: on all ranks, if an argument is wrong on one or differs between them.
        """
        with all_gather_metadata(self._crossing_group) as metadata:
            metadata.same["the layout's name"] = self[name].name
        placement = Placement(self.decoder.ranks, self[name].ranks)
        return attach_balancer(encoder, name, spec, placement, self._crossing_group, tolerance, partial(self.use, name))

    def _activate(self, layout: Layout) -> None:
        if layout is not self._active:
            self._active = layout
            for listener in self._listeners:
                listener(layout)
