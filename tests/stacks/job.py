"""A tiny Qwen2.5-VL checkpoint with a real processor, conversations for it, and the comparison of two runs."""

import json
import os
import re
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.helpers import ROOT, run_python

SPECIAL = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
        *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Three steps of plain SGD, each with two micro-batches of two samples on each of two ranks.
SAMPLES = 24
ARGUMENTS = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_steps": 3, "use_cpu": True}
ARGUMENTS |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
ARGUMENTS |= {"report_to": "none", "logging_steps": 1, "disable_tqdm": True, "bf16": False}


def write_checkpoint(folder, words=256):
    """The first special token has the id `words`."""
    tokens = [*sorted(ByteLevel.alphabet()), *(f"word{n}" for n in range(256, words)), *SPECIAL]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[], eos_token="<|im_end|>"
    )
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL[1:]})
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 28**2, "longest_edge": 280**2})
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(folder)
    ids = {token.strip("<|>"): words + index for index, token in enumerate(SPECIAL)}
    text = {"vocab_size": len(tokens), "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 3, "num_key_value_heads": 1, "initializer_range": 0.2, "bos_token_id": None}
    text |= {"eos_token_id": ids["im_end"], "pad_token_id": ids["endoftext"]}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 24}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"fullatt_block_indexes": [1], "window_size": 56, "initializer_range": 0.05},
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    torch.manual_seed(0)
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def conversation(seed):
    """Images, a question and two answers. Half have no image, so some micro-batches have none."""
    random = np.random.default_rng(seed)
    shapes = [(28 * random.integers(2, 7), 28 * random.integers(2, 7), 3) for _ in range([0, 2, 0, 1][seed % 4])]
    images = [Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]
    return images, *("".join(random.choice(list("abcdefg"), random.integers(2, 40))) for _ in range(3))


def write_conversations(folder):
    """In the format that LLaMA-Factory and ms-swift share."""
    rows = []
    for seed in range(SAMPLES):
        images, question, answer, _ = conversation(seed)
        paths = [str(folder / f"{seed}-{index}.png") for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        turns = {"user": "<image>" * len(images) + question, "assistant": answer}
        rows.append({"messages": [{"role": role, "content": text} for role, text in turns.items()], "images": paths})
    rows.insert(0, rows.pop(1))  # The first row shows the type of the images' column.
    (folder / "data.json").write_text(json.dumps(rows))
    return str(folder / "data.json")


def launch(module, arguments, folder, *flags):
    """Train on two ranks under torchrun, through `pymmperf run` if there are flags. Return the counts of calls."""
    patch = ["pymmperf", "run", *flags, "-m"] if flags else []
    result = run_python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"),
        *(*patch, module, *(f"--{name}={value}" for name, value in arguments.items())),
        cwd=folder,
        PYTHONPATH=os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]),
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
        OMP_NUM_THREADS=1,
        HF_HOME=folder / "cache",
        MODELSCOPE_CACHE=folder / "cache",
    )
    counts = re.findall("each feature ran: (.*)", result.stderr)
    return {name: int(count) for name, count in re.findall(r"(\w+) (\d+)", "".join(counts))}


def saved_run(checkpoint):
    logs = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return load_file(checkpoint / "model.safetensors"), logs


def assert_same_run(found, expected, start, metrics, trained=("visual", "lm_head")):
    """Each run is its weights and its log. `start` holds the weights before, and the log must have `metrics`."""
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=2e-6)
    for part in trained:
        assert max((x - start[name]).abs().max() for name, x in expected[0].items() if part in name) > 1e-4
    assert set(metrics) <= {name for entry in expected[1] for name in entry}
    for own, stock in zip(found[1], expected[1], strict=True):
        assert own.keys() == stock.keys()
        # While the policy equals the reference, every pair is a tie, which rounding may break.
        skipped = "time|second|speed|memory|flos|mfu" + "|rewards/accuracies" * (stock.get("rewards/margins") == 0)
        for name in (name for name in stock if not re.search(skipped, name)):
            assert own[name] == pytest.approx(stock[name], rel=2e-4, abs=2e-4), name
