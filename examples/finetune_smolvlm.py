"""Fine-tune HuggingFaceTB/SmolVLM-256M-Instruct for a few steps, in one process or on several ranks.

    python examples/finetune_smolvlm.py
    torchrun --standalone --nproc-per-node 2 examples/finetune_smolvlm.py --folder my_pictures --output tuned

Without --folder it draws coloured shapes, to be named in a terse format; a few steps teach only the format. In a
folder, each picture needs a caption in a text file of the same name: cat.jpg and cat.txt. Needs Pillow, and downloads
0.5 GB on first use.
"""

import argparse
import os
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from PIL import Image, ImageDraw, ImageOps
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForImageTextToText, AutoProcessor

import pymmperf

MODEL, TILE_PIXELS = "HuggingFaceTB/SmolVLM-256M-Instruct", 512
COLOURS, SIDES = ("red", "green", "blue", "orange", "purple"), {"triangle": 3, "square": 4, "circle": 64}


class Sample(NamedTuple):
    pictures: list[Image.Image | Path]
    question: str
    answer: str


def drawn_samples(count: int, seed: int = 0) -> list[Sample]:
    """With one, none or two pictures, so that the ranks' work differs."""
    draw, samples = random.Random(seed), []
    for index in range(count):
        shapes = [(draw.choice(COLOURS), draw.choice(list(SIDES))) for _ in range((1, 0, 2, 0, 1)[index % 5])]
        pictures: list[Image.Image | Path] = []
        for colour, shape in shapes:
            picture = Image.new("RGB", (256, 256), "white")
            circle = draw.randint(90, 166), draw.randint(90, 166), draw.randint(50, 85)
            ImageDraw.Draw(picture).regular_polygon(circle, SIDES[shape], fill=colour)
            pictures.append(picture)
        answer = "; ".join(f"shape={shape} colour={colour}" for colour, shape in shapes) or "no picture"
        samples.append(Sample(pictures, "Name the shapes.", answer))
    return samples


def folder_samples(folder: Path) -> list[Sample]:
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))  # macOS adds ._cat.jpg.
    paths = sorted(path for path in visible if path.suffix.lower() in Image.registered_extensions())
    if not paths:
        raise ValueError(f"there are no pictures in {folder}")
    samples = []
    for path in paths:
        caption = path.with_suffix(".txt")
        try:
            text = caption.read_text(encoding="utf-8-sig").strip() if caption.is_file() else ""
        except UnicodeDecodeError:
            raise ValueError(f"{caption} must be saved as UTF-8") from None
        if not text:
            raise ValueError(f"{path.name} needs a caption in {caption}")
        Image.open(path).close()  # A file that is no picture should fail now, and on every rank.
        samples.append(Sample([path], "Describe the picture.", text))
    return samples


def encode(processor: Any, samples: list[Sample], *, with_answers: bool = True) -> dict[str, torch.Tensor]:
    """A padded batch. Only the answers have labels."""
    prompts, texts, pictures = [], [], []
    for sample in samples:
        content = [*({"type": "image"} for _ in sample.pictures), {"type": "text", "text": sample.question}]
        chat = [{"role": "user", "content": content}]
        prompts.append(processor.apply_chat_template(chat, add_generation_prompt=True))
        chat.append({"role": "assistant", "content": [{"type": "text", "text": sample.answer}]})
        texts.append(processor.apply_chat_template(chat) if with_answers else prompts[-1])
        pictures.append([ImageOps.exif_transpose(Image.open(x)) if isinstance(x, Path) else x for x in sample.pictures])
    images = pictures if any(pictures) else None
    batch = dict(processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt"))
    if with_answers:
        batch["labels"] = torch.full_like(batch["input_ids"], -100)
        for row, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
            end = int(batch["attention_mask"][row].sum())
            start = end - len(processor.tokenizer(text[len(prompt) :], add_special_tokens=False)["input_ids"])
            batch["labels"][row, start:end] = batch["input_ids"][row, start:end]
    return batch


def answer(model: Any, processor: Any, sample: Sample) -> str:
    prompt = {name: x.to(model.device) for name, x in encode(processor, [sample], with_answers=False).items()}
    tokens = model.eval().generate(**prompt, max_new_tokens=16, do_sample=False)
    return processor.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def train(options: argparse.Namespace, samples: list[Sample], shown: Sample) -> None:
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))))
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    processor = AutoProcessor.from_pretrained(options.model, size={"longest_edge": options.tiles * TILE_PIXELS})
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32).to(device)

    # "token_mean" weighs every answer token alike, whichever rank has it.
    handle = pymmperf.patch_model(model, loss_mode="token_mean")

    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    if rank == 0:
        print(f"{handle}\nWanted: {shown.answer}\nBefore: {answer(model, processor, shown)}", flush=True)
    model.train()
    for step in range(options.steps):
        start, first = time.perf_counter(), (step * ranks + rank) * options.batch_size
        own = [samples[index % len(samples)] for index in range(first, first + options.batch_size)]
        loss = wrapped(**{name: x.to(device) for name, x in encode(processor, own).items()}, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        if ranks > 1:
            dist.all_reduce(mean)
        if rank == 0:
            balance = f"; {handle.last}" if ranks > 1 else ""
            print(f"step {step + 1}: loss {mean.item():.4f}, {time.perf_counter() - start:.1f} s{balance}", flush=True)
    if rank == 0:
        print(f"After: {answer(model, processor, shown)}")
        if options.output:
            model.save_pretrained(options.output)
            processor.save_pretrained(options.output)
    if ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="pictures with captions (default: drawn shapes)")
    parser.add_argument("--output", type=Path, help="save the model and its processor in this folder")
    parser.add_argument("--model", default=MODEL, help="a SmolVLM's name or folder (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=6, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=1, help="samples for each rank (default: %(default)s)")
    parser.add_argument("--tiles", type=int, default=1, help="along a picture's longer side (default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=5e-5, help="default: %(default)s")
    options = parser.parse_args()
    for name in ("steps", "batch_size", "tiles", "learning_rate"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {getattr(options, name)}")
    if options.output and options.output.is_file():
        parser.error(f"--output must be a folder, but {options.output} is a file")
    try:
        samples = folder_samples(options.folder) if options.folder else drawn_samples(100)
    except (OSError, ValueError) as error:
        parser.error(f"--folder: {error}")
    train(options, samples, samples[0] if options.folder else drawn_samples(1, seed=1)[0])


if __name__ == "__main__":
    main()
