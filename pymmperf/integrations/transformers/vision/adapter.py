"""What has to be known of a kind of encoder to run its stock `forward` on pieces of images."""

import inspect
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.pieces import Geometry, Share
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.ops.checks import IntArray


class Adapter(ABC):
    """The stock code sees one strip of patches, and gets each patch's true position in place of its own index math."""

    arguments: tuple[str, str]
    """The names of the pixels and the sizes, which are the first two parameters of `forward`."""

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder

    @abstractmethod
    def geometry(self) -> Geometry: ...

    @abstractmethod
    def feature_width(self) -> int:
        """Return the number of values that the encoder gives for one cell."""

    @abstractmethod
    def fits(self, spec: EncoderSpec) -> bool:
        """Whether a family's description of the call is the one that pieces need."""

    @abstractmethod
    def is_known(self) -> bool:
        """Whether `prepare` replaces everything that this release's `forward` derives from the sizes."""

    @abstractmethod
    def attentions(self) -> list[tuple[nn.Module, bool]]:
        """Return each block's attention, and whether it spans the whole image."""

    @abstractmethod
    def embedding(self) -> nn.Module:
        """Return the module that embeds [patches, ...], each patch by itself."""

    def convolutions(self) -> list[nn.Module]:
        """Return the modules that hold convolutions."""
        return [self.embedding()]

    @abstractmethod
    def take_images(self, arguments: Arguments) -> IntArray | None:
        """Turn a stock call's pixels into patches, and return the images' shapes in cells. None is for a bad call."""

    @abstractmethod
    def prepare(self, stack: ExitStack, arguments: Arguments, share: Share, order: Tensor) -> None:
        """Set the arguments and the overrides of one call. The blocks must get the share's cells in `order`."""

    def give_to_blocks(self, stack: ExitStack, arguments: Arguments, name: str, value: Any) -> None:
        arguments.set(name, value)


def names_in_forward(module: nn.Module) -> set[str]:
    """Return the globals and attributes that the class's `forward` uses."""
    return set(getattr(_code_of(module), "co_names", ()))


def takes_keywords(module: nn.Module) -> bool:
    return bool(getattr(_code_of(module), "co_flags", 0) & inspect.CO_VARKEYWORDS)


def _code_of(module: nn.Module) -> Any:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)
