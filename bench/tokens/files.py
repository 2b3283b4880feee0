"""The benchmark's job as a user would have it: a LLaVA data set, and a model's folder without weights."""

import json
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from bench.tokens import job

_SPECIAL = ["<|pad|>", "<|image_pad|>", "<|vision_start|>", "<|end|>"]
# One token comes before each image, and one ends each answer.
_TEMPLATE = (
    "{% for turn in messages %}{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|>' if part.type == 'image' else part.text }} "
    "{% endfor %}{{ '<|end|>' if turn.role == 'assistant' }}{% endfor %}"
)


def write_model(folder: Path, name: str = "3B") -> Path:
    model = job.make_model(name)
    model.config.architectures, side = [type(model).__name__], model.config.vision_config.patch_size
    model.config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*_SPECIAL, "word"])}, "word"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(_SPECIAL)
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<|pad|>", chat_template=_TEMPLATE).save_pretrained(
        folder
    )
    images = {
        "processor_class": "Qwen2_5_VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": side,
        "size": {"shortest_edge": (2 * side) ** 2, "longest_edge": job.MAX_IMAGE_TOKENS * (2 * side) ** 2},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def write_data_set(path: Path, samples: Sequence[job.Sample]) -> Path:
    """Images of one size share a file."""
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    records = []
    for sample in samples:
        names = [f"images/{width}x{height}.png" for height, width in sample.images]
        for name, (height, width) in zip(names, sample.images, strict=True):
            if not (path.parent / name).exists():
                Image.new("1", (2 * job.PATCH_SIZE * width, 2 * job.PATCH_SIZE * height)).save(path.parent / name)
        turns = [
            {"from": "human", "value": "<image>\n" * len(names) + " ".join(["word"] * sample.question)},
            {"from": "gpt", "value": " ".join(["word"] * (sample.answer - 1))},
        ]
        images = {"image": names[0] if len(names) == 1 else names} if names else {}
        records.append({"id": sample.seed, **images, "conversations": turns})
    path.write_text(json.dumps(records, indent=1))
    return path
