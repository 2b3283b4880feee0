"""The estimate as the object that `--json` prints, and that object as text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pymmperf.balance.costs import FloatArray
from pymmperf.cli.estimate.data_set import DataSet
from pymmperf.cli.estimate.samples import Sample
from pymmperf.cli.estimate.steps import Outcome

FORMAT_VERSION = 1
PARTS = {
    "encoder": "Encoder",
    "decoder": "Decoder",
    "head": "Head",
    "unlabelled": "Head without labels",
    "padding": "Padding",
    "waiting": "Waiting",
}
_MIN_GAIN = 1.05  # The exchanges are not counted, and may take this much.
_PROBLEMS_SHOWN = 3


def describe_data(data: DataSet, rows: Sequence[Sample], truncated: int) -> dict[str, Any]:
    tokens = np.array([sum(row.lengths) for row in rows])
    return {
        "records": data.records,
        "read": data.read,
        "used": len(data.samples),
        "truncated": truncated,
        "left_out": data.problems,
        "is_packed": any(len(row.lengths) > 1 for row in rows),
        "tokens": {"mean": float(tokens.mean()), "min": int(tokens.min()), "max": int(tokens.max())},
        "images": sum(len(row.pictures) for row in rows),
        "image_token_share": sum(picture.tokens for row in rows for picture in row.pictures) / int(tokens.sum()),
        "label_share": sum(row.labels for row in rows) / int(tokens.sum()),
    }


def describe_variants(useful: FloatArray, outcomes: dict[str, Outcome]) -> dict[str, Any]:
    """Each variant's `parts` are shares of the stock step, and add up to its own."""
    stock, variants = outcomes["stock"].duration, {}
    for name, outcome in outcomes.items():
        _, padding, extra_head = np.maximum(outcome.executed - useful, 0)
        head, unlabelled = (useful[2], extra_head) if name == "stock" else (outcome.executed[2], 0)
        parts = [*useful[:2], head, unlabelled, padding, max(outcome.duration - outcome.executed.sum(), 0)]
        variants[name] = {
            "speed_up": stock / outcome.duration,
            "busiest_over_useful": outcome.busiest / float(useful.sum()),
            "activation_bytes": round(outcome.peak_bytes),
            "parts": {part: float(work / stock) for part, work in zip(PARTS, parts, strict=True)},
        }
    return variants


def advise(variants: dict[str, Any], skipped: dict[str, str], is_packed: bool, accumulation: int) -> dict[str, Any]:
    """A balancer is advised only if it beats everything simpler by a margin."""
    chosen, notes = "fuse_loss", [f"{name} does not apply: {reason}." for name, reason in skipped.items()]
    rejected = {}
    for name in ("balance_encoder", "balance_tokens"):
        if name in variants and (gain := variants[name]["speed_up"] / variants[chosen]["speed_up"]) >= _MIN_GAIN:
            chosen = name
        elif name in variants:
            rejected[name] = gain
    if chosen != "balance_tokens":
        for name, gain in rejected.items():
            if accumulation > 1 and gain < 1:
                reason = "accumulation evens out the ranks already, and its exchanges would make them wait more often"
            elif name == "balance_encoder":
                reason = "the ranks hardly wait for each other's encoders"
            else:
                reason = "the data is packed already" if is_packed else "little padding or waiting can be removed"
            notes.append(f"{name} would not pay ({gain:.2f}x): {reason}.")
    if (gain := variants["fuse_loss"]["speed_up"]) < _MIN_GAIN:
        saves = variants["fuse_loss"]["activation_bytes"] * _MIN_GAIN < variants["stock"]["activation_bytes"]
        notes.append(f"fuse_loss saves little time ({gain:.2f}x)" + (", but it saves memory." if saves else "."))
    options = "" if chosen == "fuse_loss" else f", {chosen}=True"
    options += ", balance_encoder=False" if chosen == "fuse_loss" and "balance_encoder" in variants else ""
    return {"variant": chosen, "line": f"pymmperf.patch_model(model{options})", "notes": notes}


def as_lines(result: dict[str, Any]) -> Iterator[str]:
    data, job, variants, advice = result["data"], result["job"], result["variants"], result["advice"]
    yield f"Model: {result['model']['name']} ({result['model']['class']})"
    part = (
        "all"
        if data["read"] == data["records"]
        else f"{'the first' if job['in_order'] else 'a random'} {data['read']:,}"
    )
    yield f"Data:  {data['records']:,} records; read {part}, used {data['used']:,}, with {data['images']:,} images"
    tokens, row = data["tokens"], "packed row" if data["is_packed"] else "sample"
    yield (
        f"       {tokens['min']:,} to {tokens['max']:,} tokens a {row}, mean {tokens['mean']:,.0f}; "
        f"{data['image_token_share']:.0%} are images', and {data['label_share']:.0%} have labels"
    )
    if data["truncated"]:
        yield f"       {data['truncated']:,} were cut to --max-length"
    if not result["model"]["has_chat_template"]:
        yield "       The model has no chat template, so turns were joined by its end token"
    shape = f"{job['ranks']:,} x {job['micro_batch']:,} (ranks x micro-batch)"
    options = f"--train {job['train']} --attention {job['attention']} --dtype {job['dtype']}"
    options += " --checkpointing" * job["checkpointing"] + f" --accumulation {job['accumulation']}"
    yield f"Job:   {job['steps']:,} steps of {shape}, {options}"
    for kind, found in data["left_out"].items():
        yield ""
        yield f"Left out, {kind}: {len(found):,} of the {data['read']:,} records read"
        yield from (f"  {each}" for each in found[:_PROBLEMS_SHOWN])
        if len(found) > _PROBLEMS_SHOWN:
            yield f"  and {len(found) - _PROBLEMS_SHOWN:,} more, which --json lists"

    yield from ("", "The stock step")
    yield from (f"  {PARTS[part]:<20}{share:>7.1%}" for part, share in variants["stock"]["parts"].items())
    yield from ("", f"{'':<20}{'Speed-up':>9}{'Activations':>14}{'Busiest rank over useful work':>32}")
    for name, variant in variants.items():
        size, unit = variant["activation_bytes"] / 2**20, "MiB"
        memory = f"{size:,.0f} {unit}" if variants["stock"]["activation_bytes"] < 2**31 else f"{size / 1024:,.1f} GiB"
        yield f"{label_of(name):<20}{variant['speed_up']:>8.2f}x{memory:>14}{variant['busiest_over_useful']:>32.2f}"
    yield from ("", f"For about {variants[advice['variant']]['speed_up']:.1f}x, add this before DDP or FSDP2:")
    yield from (f"    {advice['line']}", *advice["notes"], "")
    yield "Time is taken to follow multiply-adds. The optimiser, the loader and all communication are not counted."


def label_of(variant: str) -> str:
    return "Stock" if variant == "stock" else f"+ {variant}"
