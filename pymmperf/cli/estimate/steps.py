"""Training steps on paper: batches are drawn as a loader would, and planned by the planners that `patch_model` uses."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pymmperf.balance.costs import FloatArray, costs_of
from pymmperf.balance.plans import Items, Placement, assign_by_cost
from pymmperf.balance.tokens.head import HeadPlan
from pymmperf.cli.estimate.costs import Costs
from pymmperf.cli.estimate.samples import Sample
from pymmperf.integrations.transformers.packed_decoder import CallFormat
from pymmperf.integrations.transformers.tokens import TokenBalancer, why_not_balanced
from pymmperf.integrations.transformers.vision import PackedEncoders
from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table import plan_tokens

_RANKS_PER_NODE = 8


class Job(NamedTuple):
    ranks: int
    micro_batch: int
    accumulation: int


class Load(NamedTuple):
    """What each rank does in one part of the model in one micro-batch."""

    work: FloatArray
    memory: FloatArray


class Outcome(NamedTuple):
    """A variant's mean step, in multiply-adds."""

    executed: FloatArray
    """By the mean rank, in the encoder, the decoder and the head."""
    busiest: float
    """By the rank that does most."""
    duration: float
    """With the waits at each exchange."""
    peak_bytes: float
    """On the fullest rank in any step."""


def draw_batches(samples: Sequence[Sample], job: Job, steps: int, seed: int | None) -> Iterator[list[Sample]]:
    """Yield all ranks' rows of each micro-batch. Each epoch is shuffled, unless `seed` is None."""
    size, random = job.ranks * job.micro_batch, np.random.default_rng(seed)
    count = steps * job.accumulation * size
    epochs = [np.arange(len(samples)) for _ in range(-(-count // len(samples)))]
    order = np.concatenate(epochs if seed is None else [random.permutation(epoch) for epoch in epochs])
    for indices in order[:count].reshape(-1, size):
        yield [samples[index] for index in indices]


class Simulation:
    """Each variant adds one feature to the one before."""

    def __init__(self, costs: Costs, job: Job) -> None:
        self._costs, self._job, model, training = costs, job, costs.model, costs.training
        self._placement, self._nodes = Placement.data_parallel(job.ranks), np.arange(job.ranks) // _RANKS_PER_NODE
        self.skipped: dict[str, str] = {}
        if model.encoder is None or job.ranks == 1:
            self.skipped["balance_encoder"] = "there is no " + ("other rank" if model.encoder else "encoder")
        cuttings = PackedEncoders(model.module, model.family).cuttings
        self._cutting = cuttings.get(model.encoder.tower.encoder) if model.encoder else None
        if reason := model.refused.get("balance_tokens") or why_not_balanced(model.module, model.family):
            self.skipped["balance_tokens"] = reason
        else:
            call_format = CallFormat(training.kernel, training.dtype, None, ())
            balancer = TokenBalancer(model.module, model.family)
            self._decoder_cost = balancer.cost(model.module, model.family, call_format, training.is_cpu)

    def run(self, batches: Iterable[list[Sample]]) -> tuple[FloatArray, dict[str, Outcome]]:
        """Return the mean rank's useful work in each part in a step, and each variant's outcome."""
        useful: list[FloatArray] = []
        found: dict[str, list[FloatArray]] = {}
        for rows in batches:
            work, variants = self._micro_batch(rows)
            useful.append(work)
            for name, loads in variants.items():
                found.setdefault(name, []).append(np.array(loads))
        accumulation = self._job.accumulation
        return np.mean(useful, axis=0) * accumulation, {name: self._outcome(name, x) for name, x in found.items()}

    def _outcome(self, name: str, loads: list[FloatArray]) -> Outcome:
        # Both are [steps, micro-batches, parts, ranks].
        work, memory = np.moveaxis(np.reshape(loads, (-1, self._job.accumulation, 3, 2, self._job.ranks)), 3, 0)
        busiest = work.sum(axis=(1, 2)).max(axis=1)
        # Without exchanges, ranks wait for each other only when they average their gradients.
        phases = {"balance_encoder": ([0], [1, 2]), "balance_tokens": ([0], [1], [2])}.get(name)
        duration = sum(work[:, :, parts].sum(axis=2).max(axis=2).sum(axis=1) for parts in phases) if phases else busiest
        executed = work.sum(axis=1).mean(axis=(0, 2))
        return Outcome(executed, float(busiest.mean()), float(np.mean(duration)), float(memory.sum(axis=2).max()))

    def _micro_batch(self, rows: list[Sample]) -> tuple[FloatArray, dict[str, tuple[Load, Load, Load]]]:
        costs, (ranks, micro_batch, _) = self._costs, self._job
        row_owners = np.arange(len(rows)) // micro_batch
        lengths = np.array([length for row in rows for length in row.lengths])
        owners = np.repeat(row_owners, [len(row.lengths) for row in rows])
        labels = self._by_rank(row_owners, np.array([row.labels for row in rows]))
        widths = np.reshape([row.width for row in rows], (ranks, micro_batch)).max(axis=1)
        padded, real = micro_batch * widths.astype(np.float64), self._by_rank(owners, lengths)

        documents = self._by_rank(owners, costs.of_beginnings(lengths))
        work = documents + (padded - real) * costs.per_token
        if costs.training.kernel == "sdpa":
            has_mask = (padded > real) | (np.bincount(owners) > micro_batch)
            work = np.where(has_mask, padded * costs.per_token + costs.of_masked_pairs(padded * widths), work)
        decoder, per_logit_row = Load(work, costs.decoder_bytes(padded)), costs.head_products * costs.model.head
        fused = Load(labels * per_logit_row, costs.fused_bytes(labels))
        encoder, by_items, by_pieces = self._encoder(rows, row_owners)

        variants = {
            "stock": (encoder, decoder, Load(padded * per_logit_row, costs.logit_bytes(padded))),
            "fuse_loss": (encoder, decoder, fused),
        }
        if "balance_encoder" not in self.skipped:
            variants["balance_encoder"] = by_items, decoder, fused
        if "balance_tokens" not in self.skipped:
            if HeadPlan.pays(labels.astype(np.int64), costs.head_products == 3):
                even = np.full(ranks, labels.mean())
                fused = Load(even * (per_logit_row + costs.model.head), costs.fused_bytes(even, by_token=True))
            variants["balance_tokens"] = by_pieces, self._balanced_decoder(lengths, owners), fused
        return np.array([encoder.work.mean(), documents.mean(), labels.mean() * per_logit_row]), variants

    def _balanced_decoder(self, lengths: IntArray, owners: IntArray) -> Load:
        costs = self._costs
        plan = plan_tokens(lengths, owners, self._job.ranks, nodes=self._nodes, **self._decoder_cost._asdict())
        tokens, work = plan.stops - plan.starts, costs.of_beginnings(plan.stops) - costs.of_beginnings(plan.starts)
        if costs.training.kernel == "sdpa" and costs.training.is_cpu:  # A later piece runs under a mask there.
            work = work + costs.of_masked_pairs(tokens * (tokens - 1) / 2 * (plan.starts > 0))
        return Load(self._by_rank(plan.ranks, work), costs.decoder_bytes(self._by_rank(plan.ranks, tokens)))

    def _encoder(self, rows: list[Sample], row_owners: IntArray) -> tuple[Load, Load, Load]:
        """Return the loads as drawn, with whole items balanced, and as `balance_tokens` leaves them."""
        costs, pictures = self._costs, np.array([picture for row in rows for picture in row.pictures])
        if costs.model.encoder is None or not len(pictures):
            return (Load(np.zeros(self._job.ranks), np.zeros(self._job.ranks)),) * 3
        _, features, counts, heights, widths = pictures.T
        owners = np.repeat(np.repeat(row_owners, [len(row.pictures) for row in rows]), counts)
        grids = np.repeat(np.stack([np.ones_like(heights), heights, widths], axis=1), counts, axis=0)
        patches = grids.prod(axis=1)
        work = costs.of_items(patches, np.repeat(features / counts, counts))

        def load(ranks: IntArray, items: IntArray | slice = slice(None), shares: FloatArray | int = 1) -> Load:
            held = self._by_rank(ranks, patches[items] * shares)
            return Load(self._by_rank(ranks, work[items] * shares), costs.encoder_bytes(held))

        if "balance_encoder" in self.skipped:
            return (load(owners),) * 3
        encoder, cutting, training = costs.model.encoder, self._cutting, costs.training
        spec, rows_of_items = encoder.tower.spec, patches[None]
        sizes = grids if cutting is None or spec.split_slices else grids[:, 1:] * cutting.geometry.patch
        planned = costs_of(spec.cost, sizes) if spec.split_slices or cutting else work
        items = Items(owners, sizes, planned, rows_of_items, rows_of_items, np.arange(len(owners)), owners[:0])
        by_items = load(assign_by_cost(self._placement, items).after)
        if cutting is None:
            return load(owners), by_items, by_items
        pixels = encoder.embedding // encoder.blocks.width
        runs = cutting.plan(items, self._job.ranks, pixels, training.dtype, training.is_cpu)
        shares = runs.lengths * cutting.geometry.merge**2 / patches[runs.images]
        return load(owners), by_items, load(runs.ranks, runs.images, shares)

    def _by_rank(self, ranks: IntArray, values: np.ndarray) -> FloatArray:
        return np.bincount(ranks, values, self._job.ranks).astype(np.float64)
