"""`check_family`: does a family's description fit its model?"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pymmperf._utils.overrides import Override, forward_like
from pymmperf._utils.tree import tensors_in
from pymmperf._utils.versions import takes_return_dict
from pymmperf.balance.encoder.arguments import Arguments, Parameters
from pymmperf.balance.encoder.dummy import run_dummy
from pymmperf.balance.encoder.inputs import read_own_sizes
from pymmperf.balance.encoder.outputs import find_leaves, with_tensors
from pymmperf.balance.encoder.runner import EncoderRunner
from pymmperf.balance.plans import Placement
from pymmperf.balance.rows import read_sizes
from pymmperf.distributed.groups import SOLO
from pymmperf.integrations.transformers import patch_model
from pymmperf.integrations.transformers.batch import on_host, present_modalities
from pymmperf.integrations.transformers.family import ModelFamily, Tower, resolve
from pymmperf.integrations.transformers.handle import remove_patch
from pymmperf.integrations.transformers.registry import find_model
from pymmperf.integrations.transformers.releases import check_paths, without_unsupported
from pymmperf.ops.checks import as_float

__all__ = ["check_family"]

_TEXT_LENGTHS, _PADDING = (24, 22, 7), 3


def check_family(model: nn.Module, batches: Sequence[Mapping[str, Any]], *, tolerance: float = 1e-3) -> None:
    """Compare a model's family, built in or registered, with the stock model, and name each mismatch in an error.

    It runs in one process, on a copy of the model in fp32, so a model with few layers and random weights is best. It
    rehearses what each rank would do: the dummy call of a text-only rank, encoding every item apart from the others,
    the fused loss, `balance_tokens` and `share_prefixes`. To the given batches it adds padded ones and ones with text
    alone. It cannot check `context_parallel` or `after_towers`, which need several ranks.

    Args:
        model: a transformers model without dropout, not yet sharded. It is left as it is.
        batches: keyword arguments with `input_ids` and `labels`, as your collator makes them. Together they must hold
            every tower's data. Give several items of different sizes in one batch.
        tolerance: of the loss, and of each parameter's gradient relative to its norm.

    Raises:
        AssertionError: with a line for each mismatch, which names the field to correct.
        TypeError, ValueError: if the model has no family, or if the stock model fails on a batch or is random.
        RuntimeError: in a job with several ranks.

    Example:
        >>> import pymmperf.testing, transformers
        >>> config = transformers.LlamaConfig(hidden_size=64, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> ids = torch.arange(6)[None]  # [samples, tokens]
        >>> pymmperf.testing.check_family(transformers.LlamaForCausalLM(config), [{"input_ids": ids, "labels": ids}])
    """
    tolerance = as_float("tolerance", tolerance)
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError("check_family runs in one process; call it before init_process_group, or in a test")
    if isinstance(batches, Mapping) or not batches or not all(map(_is_labelled, batches)):
        raise TypeError("batches must be a list of one or more dicts, each with the tensors input_ids and labels")
    target, stock_class, family = find_model(model)
    if family is None:
        raise ValueError(f"{type(target).__name__} has no family; describe it with register_family first")
    remove_patch(target := copy.deepcopy(target))
    family = without_unsupported(target, stock_class, family)[0]
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "patch_model|pymmperf")
        mismatches = _Check(target.float().train().requires_grad_(), family, tolerance).run(batches)
    if mismatches:
        raise AssertionError(
            "\n- ".join([f"The family of {type(target).__name__} does not fit the model:", *mismatches])
        )


def _is_labelled(batch: Any) -> bool:
    return isinstance(batch, Mapping) and all(isinstance(batch.get(key), Tensor) for key in ("input_ids", "labels"))


class _Result(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]
    """Of the parameters that have one."""


class _Case(NamedTuple):
    name: str
    batch: dict[str, Any]
    stock: _Result
    calls: list[tuple[int, Arguments]]
    """Each call that the stock model makes of an encoder, with the index of its tower."""


class _Mismatch(Exception):
    """A finding, whose message needs no class name in front of it."""


class _Check:
    def __init__(self, model: Any, family: ModelFamily, tolerance: float) -> None:
        self._model, self._family, self._tolerance = model, family, tolerance
        self._mismatches: dict[str, str] = {}

    def run(self, batches: Sequence[Mapping[str, Any]]) -> list[str]:
        family = self._family
        with self._noting("a path is wrong"):
            check_paths(self._model, family)
            self._parameters = [
                Parameters.of(resolve(self._model, tower.encoder), tower.spec.argument_keys) for tower in family.towers
            ]
        if self._mismatches:
            return list(self._mismatches.values())

        given = [self._case(f"batch {index}", batch) for index, batch in enumerate(batches)]
        if self._difference(self._step(given[0].batch), given[0].stock) is not None:
            raise ValueError("two steps of the stock model differ; set every dropout in its config to 0")
        made = [self._case(name, batch) for name, batch in _more_batches(family, [case.batch for case in given])]
        for case in (*given, *made):
            with self._noting("the towers and modalities do not describe the model's calls", case):
                self._check_calls(case)
        for index, tower in enumerate(family.towers):
            used = [case for case in given if any(called == index for called, _ in case.calls)]
            if not used and not self._mismatches:
                raise ValueError(f"no batch has {' or '.join(each.data for each in tower.modalities)}")
            with self._noting(f"the blank or features of {tower.encoder} would fail on a text-only rank"):
                self._check_blank(index, tower)
            for case in used:
                with self._noting(f"the spec of {tower.encoder} fails when each item is encoded alone", case):
                    self._check_items(index, tower, case)
        if not self._mismatches:
            with self._noting("DDP would wait on a text-only rank"):
                self._check_coverage(given, made[-1])
        has_wrong_calls = any("calls" in topic for topic in self._mismatches)
        for case in (*given, *made):
            with self._noting("the fused loss is wrong, so check trust_head and softcap", case):
                self._check_patch(case)
            if family.balance_tokens and not has_wrong_calls:
                with self._noting("balance_tokens is wrong, so check the fields that describe the decoder", case):
                    self._check_patch(case, balance_tokens=True, fuse_loss=False)
        if family.balance_tokens and not self._mismatches:
            with self._noting("share_prefixes is wrong, so check relative_positions", made[0]):
                self._check_patch(made[0], share_prefixes=True, fuse_loss=False)
        return list(self._mismatches.values())

    @contextmanager
    def _noting(self, topic: str, case: _Case | None = None) -> Iterator[None]:
        """Keep the first mismatch of each kind."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, _Mismatch) else f"{type(error).__name__}: {error}"
            self._mismatches.setdefault(topic, f"{topic}{'' if case is None else f' (on {case.name})'}: {cause}")

    def _step(self, batch: Mapping[str, Any]) -> _Result:
        loss = self._model(**batch).loss
        return _Result(loss.detach(), self._gradients(loss))

    def _gradients(self, loss: Tensor) -> dict[str, Tensor]:
        self._model.zero_grad(set_to_none=True)
        loss.backward()
        return {name: each.grad for name, each in self._model.named_parameters() if each.grad is not None}

    def _case(self, name: str, given: Mapping[str, Any]) -> _Case:
        batch = {key: x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for key, x in given.items()}
        calls: list[tuple[int, Arguments]] = []

        def record(index: int, forward: Callable[..., Any], arguments: Arguments) -> Any:
            calls.append((index, arguments))
            return forward(*arguments.args, **arguments.kwargs)

        with ExitStack() as stack:
            for index in range(len(self._family.towers)):
                stack.enter_context(self._encoding(index, partial(record, index)))
            try:
                stock = self._step(batch)
            except Exception as error:
                raise ValueError(f"the stock model fails on {name}: {error}") from error
        if not stock.loss.isfinite():
            raise ValueError(f"the stock model's loss on {name} is not finite; give it some labels")
        return _Case(name, batch, stock, calls)

    def _encoding(self, index: int, run: Callable[[Callable[..., Any], Arguments], Any]) -> Override:
        """Until the block ends, `run` gets the encoder's stock `forward` and the arguments of each call."""
        encoder = resolve(self._model, self._family.towers[index].encoder)
        stock = encoder.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            return run(stock, Arguments(self._parameters[index], args, kwargs))

        return Override(encoder, "forward", forward_like(forward, stock))

    def _check_calls(self, case: _Case) -> None:
        """Ranks plan from the batch, so they hang if the model then makes other calls."""
        towers, inputs = self._family.towers, dict(case.batch)
        if self._family.check is not None:
            self._family.check(inputs)
        host = on_host(inputs, towers, ())
        planned = [(index, each) for index, x in enumerate(towers) for each in present_modalities(x, inputs, host)]
        expected, found = ([towers[index].encoder for index, _ in calls] for calls in (planned, case.calls))
        if expected != found:
            raise _Mismatch(f"they promise the calls {expected}, in this order, but the model makes {found}")
        for (index, modality), (_, arguments) in zip(planned, case.calls, strict=True):
            if modality.item_sizes is not None:
                said = read_sizes(
                    "item_sizes", modality.item_sizes(inputs[modality.data], host.get(modality.sizes or ""))
                )
                if not np.array_equal(said, seen := read_own_sizes(towers[index].spec, arguments)):
                    raise _Mismatch(
                        f"item_sizes of {modality.data} gives {said.tolist()}, but the encoder gets {seen.tolist()}"
                    )

    def _check_blank(self, index: int, tower: Tower) -> None:
        calls = []

        def encode(forward: Callable[..., Any], arguments: Arguments) -> Any:
            calls.append(arguments)
            return forward(*arguments.args, **arguments.kwargs)

        with self._encoding(index, encode):
            features = self._dummy_features(tower)
        if len(calls) != 1:
            raise _Mismatch(f"{tower.features} calls the encoder {len(calls)} times, and not once")
        runner, encoder = _runner_of(tower), resolve(self._model, tower.encoder)
        with self._encoding(index, lambda forward, arguments: run_dummy(runner, encoder, forward, arguments, None)):
            features += self._dummy_features(tower)
        if not all(x.isfinite().all() for x in self._gradients(_zero_from(features)).values()):
            raise _Mismatch("its gradients are not finite")

    def _dummy_features(self, tower: Tower) -> list[Tensor]:
        device, features = self._model.get_input_embeddings().weight.device, resolve(self._model, tower.features)
        item = {name: x.to(device) for name, x in tower.blank.items()}
        output = features(**item, **({"return_dict": True} if takes_return_dict(features) else {}))
        # Older releases set the projector's result as an attribute, which is not among the output's keys.
        output = [output, getattr(output, "pooler_output", None)]
        return [x for _, x in tensors_in(output) if x.requires_grad]

    def _check_coverage(self, given: list[_Case], text: _Case) -> None:
        reached = set(text.stock.gradients)
        for tower in self._family.towers:
            reached |= set(self._gradients(_zero_from(self._dummy_features(tower))))
        # Experts of the decoder may get no token, as they may in the stock model.
        skipped = set(map(id, resolve(self._model, self._family.decoder).parameters()))
        needed = {name for case in given for name in case.stock.gradients} - reached
        missed = [name for name, each in self._model.named_parameters() if name in needed and id(each) not in skipped]
        if missed and self._family.towers:
            raise _Mismatch(f"media give {missed[0]} a gradient, but no tower's features reach it")

    def _check_items(self, index: int, tower: Tower, case: _Case) -> None:
        inputs, host = dict(case.batch), on_host(case.batch, [tower], ())
        for each in (each for each in tower.modalities if inputs.get(each.data) is not None):
            if each.can_move is not None and not each.can_move(inputs[each.data], host.get(each.sizes or "")):
                return
        with self._encoding(index, partial(self._encode_apart, index, tower)):
            self._compare(case)

    def _encode_apart(self, index: int, tower: Tower, forward: Callable[..., Any], whole: Arguments) -> Any:
        """Any item may be the only one that a rank encodes."""
        spec, runner, encoder = tower.spec, _runner_of(tower), resolve(self._model, tower.encoder)
        sizes = read_own_sizes(spec, whole)
        if spec.split_slices:
            sizes = np.repeat(sizes, sizes[:, 0], axis=0)
            sizes[:, 0] = 1
        parts = {
            key: x.split(rows.counts(whole.label(key), sizes).tolist(), rows.dim)
            for key, rows in spec.inputs.items()
            if (x := whole.get(key)) is not None
        }
        outputs = []
        for item in range(len(sizes)):
            own = Arguments(self._parameters[index], whole.args, whole.kwargs)
            for key, split in parts.items():
                own.set(key, split[item])
            if spec.sizes_key is not None:
                size, like = sizes[item : item + 1].tolist(), whole.get(spec.sizes_key)
                own.set(spec.sizes_key, like.new_tensor(size) if isinstance(like, Tensor) else size)
            outputs.append(runner.run(encoder, forward, own))
        leaves, fields = [find_leaves(spec, output) for output in outputs], list(spec.output_fields.values())
        joined = [torch.cat([x.tensor for x in same], fields[same[0].field].dim) for same in zip(*leaves, strict=True)]
        return with_tensors(outputs[0], leaves[0], joined)

    def _check_patch(self, case: _Case, **options: Any) -> None:
        handle = patch_model(self._model, balance_encoder=True, **options)
        try:
            if "balance_tokens" in handle.skipped:
                raise _Mismatch(f"it cannot be applied, because {handle.skipped['balance_tokens']}")
            self._compare(case)
        finally:
            handle.remove()

    def _compare(self, case: _Case) -> None:
        if (difference := self._difference(self._step(case.batch), case.stock)) is not None:
            raise _Mismatch(difference)

    def _difference(self, found: _Result, stock: _Result) -> str | None:
        if not (found.loss - stock.loss).abs() <= self._tolerance * stock.loss.abs():
            return f"the loss is {float(found.loss):.6g}, but the stock model's is {float(stock.loss):.6g}"
        # A gradient that cancels to zero, such as that of a key's bias, holds only rounding.
        floor = 1e-3 * max(float(x.norm()) for x in stock.gradients.values())
        for name in {**stock.gradients, **found.gradients}:
            ours, theirs = (each.gradients.get(name, stock.loss.new_zeros(())) for each in (found, stock))
            if (
                not (share := float((ours - theirs).norm()) / max(float(theirs.norm()), floor, 1e-30))
                <= self._tolerance
            ):
                return f"the gradient of {name} differs from the stock model's by {share:.2g} of its norm"
        return None


def _runner_of(tower: Tower) -> EncoderRunner:
    return EncoderRunner(tower.encoder, tower.spec, Placement.data_parallel(1), SOLO)


def _zero_from(tensors: list[Tensor]) -> Tensor:
    return sum((x.flatten()[:0].sum() for x in tensors), torch.zeros((), requires_grad=True))


def _more_batches(family: ModelFamily, batches: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The given batches with padding, and text alone. The first has equal beginnings, and the last is plain text."""
    modalities = [each for tower in family.towers for each in tower.modalities]
    media = {name for each in modalities for name in (each.data, each.sizes)}
    placeholders = {each.token_id for each in modalities}
    ids = batches[0]["input_ids"]
    labelled = (word for batch in batches for word in batch["labels"].flatten().tolist())
    words = ids.new_tensor([word for word in labelled if word >= 0 and word not in placeholders] or [0])

    longest = max(_TEXT_LENGTHS)
    places = torch.arange(len(_TEXT_LENGTHS) * longest, device=ids.device).view(-1, longest)
    text, mask = words[places % len(words)], (places[0] < ids.new_tensor(_TEXT_LENGTHS)[:, None]).long()
    depths = mask.flip(1).cumsum(1)
    equal = {"input_ids": text[0][depths - 1], "attention_mask": mask.flip(1)}
    yield "rows with equal beginnings", equal | {"labels": equal["input_ids"].masked_fill(depths < 2, -100)}

    for index, batch in enumerate(batches):
        shape = batch["input_ids"].shape
        own = torch.ones_like(batch["input_ids"]) if batch.get("attention_mask") is None else batch["attention_mask"]
        if getattr(own, "shape", None) == shape and batch.get("cu_seq_lens_q") is None:
            fills = {"input_ids": int(words[0]), "labels": -100, "shift_labels": -100}
            padded = batch | {"attention_mask": own}
            for key, x in padded.items():
                if isinstance(x, Tensor) and x.shape[-2:] == shape and key not in media:
                    padded[key] = nn.functional.pad(x, (0, _PADDING), value=fills.get(key, 0))
            yield f"batch {index} with padding", padded

    for side, real in (("left", mask.flip(1)), ("right", mask)):
        labels = text.masked_fill(real * real.cumsum(1) < 2, -100)  # Nothing predicts a row's first token.
        yield f"text that is padded on the {side}", {"input_ids": text, "attention_mask": real, "labels": labels}
    positions = torch.cat([places[0, :length] for length in _TEXT_LENGTHS])[None]
    row = {"input_ids": text[mask == 1][None], "labels": text[mask == 1][None].masked_fill(positions == 0, -100)}
    for use_cache in (False, True):
        yield f"packed text with {use_cache=}", row | {"position_ids": positions, "use_cache": use_cache}
    yield "text alone", {"input_ids": text, "attention_mask": torch.ones_like(text), "labels": text}
