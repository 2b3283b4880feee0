"""How a kind of model is described to `patch_model`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import Tensor

from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.ops.checks import as_int, check_tensor


@dataclass(frozen=True)
class Modality:
    """An argument of the model's `forward`, such as "pixel_values", that makes one call of an encoder if given.

    Example:
        >>> pymmperf.Modality("pixel_values", sizes="image_grid_thw", item_sizes=lambda pixels, grid: grid).data
        'pixel_values'
    """

    data: str
    _: KW_ONLY
    sizes: str | None = None
    """The integer argument that has to come with it, such as "image_grid_thw"."""
    token_id: int | None = None
    """The placeholder in `input_ids` that its features replace."""
    count: Callable[[Tensor, Any], int] | None = None
    """From the data and the sizes (on the CPU, or None) to the number of placeholders. It may raise for bad ones."""
    item_sizes: Callable[[Tensor, Any], Any] | None = None
    """From the same two, to the sizes [items] or [items, k] that the encoder will be given. With this, its call needs
    no all-gather of its own."""
    can_move: Callable[[Tensor, Any], bool] | None = None
    """From the same two: whether each item's features are the same beside any other items. If that fails on one rank,
    every rank encodes its own items in that call."""
    max_dims: int | None = None
    """Leading dims of the data beyond this many are flattened. The default is the number that the blank has."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, str):
            raise TypeError(f"data must be the name of an argument, got {self.data!r}")
        for name in ("count", "item_sizes", "can_move"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"{name} must be a function of the data and the sizes, got {function!r}")


@dataclass(frozen=True, kw_only=True)
class Tower:
    """One encoder of a model. Modules and methods go by their paths from the model, such as "model.visual".

    Raises:
        TypeError, ValueError: if a field has the wrong type, or `blank` lacks the first modality.

    Example:
        >>> tower = pymmperf.Tower(
        ...     encoder="model.vision_tower",
        ...     spec=pymmperf.EncoderSpec(inputs={"pixel_values": pymmperf.Rows()}),
        ...     modalities=[pymmperf.Modality("pixel_values")],
        ...     features="model.get_image_features",
        ...     blank={"pixel_values": torch.ones(1, 3, 224, 224)},
        ... )
    """

    encoder: str
    spec: EncoderSpec
    """The call that the model makes of the encoder."""
    modalities: Sequence[Modality]
    features: str
    """The method that takes the first modality through the encoder and the projector."""
    blank: Mapping[str, Tensor]
    """Arguments of `features` for one small item. A rank that lacks the modality calls it with these."""
    projector: str | None = None
    """The module after the encoder, if `features` has one."""
    options: Sequence[str] = ()
    """Arguments of the model that `features` takes too, and that change what the encoder returns."""
    balance: bool = True
    """False keeps every item on its rank. Ranks that have none still call the encoder, as FSDP2 needs."""
    uniform_dims: int = 0
    """Ranks can trade items only if this many last dims of their data are equal; else each encodes its own."""
    unused: Sequence[str] = ()
    """Modules that never get a gradient, and are given zeros for DDP's sake. They are found without this list, except
    under FSDP1 and under reentrant checkpointing other than transformers' own."""

    def __post_init__(self) -> None:
        if not isinstance(self.spec, EncoderSpec):
            raise TypeError(f"spec must be an EncoderSpec, got {self.spec!r}")
        _check_list("modalities", self.modalities, Modality)
        if not self.modalities:
            raise ValueError("a tower needs at least one Modality")
        if not isinstance(self.blank, Mapping) or self.modalities[0].data not in self.blank:
            raise ValueError(f"blank must hold a tensor for {self.modalities[0].data!r}, the first modality")
        for name, value in self.blank.items():
            check_tensor(f"blank[{name!r}]", value)
        as_int("uniform_dims", self.uniform_dims, minimum=0)


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """What `patch_model` has to know of one transformers class.

    Raises:
        TypeError, ValueError: if the fields contradict each other.

    Example:
        >>> family = pymmperf.ModelFamily(decoder="model", trust_head=True, context_parallel=True)
    """

    decoder: str = "model"
    """The path of the stack of decoder layers. A model with towers calls it with the keyword `inputs_embeds`."""
    towers: Sequence[Tower] = ()
    """In the order in which the model calls them."""
    trust_head: bool = False
    """Nothing but the loss reads the head's logits, after any `softcap`. By default a short trial call finds out."""
    softcap: str | None = None
    """The attribute of the text config that holds the soft cap of the logits."""
    context_parallel: bool = False
    """The decoder's `layers` take `position_embeddings`, and mix tokens only through the attention interface."""
    marked_rows: Mapping[str, str] = field(default_factory=dict)
    """An argument of the decoder that lists tensors with a row for some tokens -> the mask that marks those."""
    check: Callable[[Mapping[str, Any]], None] | None = None
    """Raises for a batch that the model would refuse later, when the other ranks could no longer be told."""
    balance_tokens: bool = False
    """The decoder takes `inputs_embeds`, `position_ids` and the batch's mask, and passes other keywords on to its
    layers. These mix tokens only in `recurrent_modules`, and in causal attention that is told any `sliding_window`."""
    position_axes: int = 1
    """3 for M-RoPE."""
    hides_text_positions: bool = False
    """Attention does not see `position_ids` of shape [rows, tokens], so they separate no documents."""
    marked_layers: int = 0
    """The number of tensors that each argument in `marked_rows` lists."""
    recurrent_modules: Sequence[str] = ()
    """Attributes of layers, such as "linear_attn", that map `hidden_states` causally to a tensor, and whose state
    padding leaves empty. `balance_tokens` then cuts no document."""
    after_towers: Sequence[str] = ()
    """Modules that the model calls between its towers and its decoder. Dummy calls are made before them, since FSDP2
    needs one order of modules on all ranks."""
    makes_masks: bool = False
    """The model makes the decoder's masks before there is a cache, so positions separate documents even with one."""
    two_way_tokens: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """An argument with token types -> the types whose runs may attend both ways. It needs `makes_masks`: the masks, by
    layer type, tell in which layers they do."""
    token_inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """An argument [rows, tokens, ...] that the model makes for the decoder, in the embeddings' dtype -> its other
    sizes. It travels with the tokens."""
    relative_positions: bool = False
    """Only the differences between positions count, as with RoPE. `share_prefixes` then also shares beginnings that
    padding on the left has shifted."""

    def __post_init__(self) -> None:
        _check_list("towers", self.towers, Tower)
        _check_list("recurrent_modules", self.recurrent_modules, str)
        _check_list("after_towers", self.after_towers, str)
        if self.balance_tokens and self.marked_rows and not self.marked_layers:
            raise ValueError(
                "balance_tokens with marked_rows needs marked_layers, for the ranks that have no such rows"
            )
        if self.two_way_tokens and not self.makes_masks:
            raise ValueError("two_way_tokens needs makes_masks=True, since the model's masks show how far they attend")
        if self.softcap is not None and not self.trust_head:
            raise ValueError("softcap needs trust_head=True: a trial call cannot tell a soft cap from other changes")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Models that an earlier release has pickled lack the later fields."""
        vars(self).update(vars(ModelFamily()), **state)


def _check_list(name: str, values: Any, kind: type) -> None:
    if (
        isinstance(values, str)
        or not isinstance(values, Sequence)
        or not all(isinstance(value, kind) for value in values)
    ):
        raise TypeError(f"{name} must be a list of {kind.__name__}, got {values!r}")


def resolve(model: Any, path: str) -> Any:
    """Looked up at each use, since wrappers may have replaced a module since the patch."""
    found = model
    for name in path.split("."):
        if not hasattr(found, name):
            raise ValueError(f"the family names {path!r}, but {type(found).__name__} has no {name!r}")
        found = getattr(found, name)
    return found
