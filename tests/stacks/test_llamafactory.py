"""LLaMA-Factory's own launcher under `pymmperf run --patch-trainer`, against itself without it."""

import json

from safetensors.torch import load_file

from tests.stacks.job import ARGUMENTS, assert_same_run, launch, saved_run, write_checkpoint, write_conversations


def test_three_steps_of_sft_give_the_stock_weights_and_metrics(tmp_path):
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    data = {"file_name": write_conversations(tmp_path), "formatting": "sharegpt", "tags": tags}
    data["columns"] = {"messages": "messages", "images": "images"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"data": data}))
    arguments = {**ARGUMENTS, "model_name_or_path": write_checkpoint(tmp_path / "model"), "template": "qwen2_vl"}
    arguments |= {"stage": "sft", "do_train": True, "finetuning_type": "full", "dataset": "data", "dataset_dir": "."}
    arguments |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False, "save_steps": 3}
    arguments |= {"eval_dataset": "data", "eval_strategy": "steps", "eval_steps": 3, "ddp_backend": "gloo"}

    launch("llamafactory.launcher", arguments | {"output_dir": "stock"}, tmp_path)
    flags = "--patch-trainer", "--balance-tokens"
    calls = launch("llamafactory.launcher", arguments | {"output_dir": "patched"}, tmp_path, *flags)

    runs = (saved_run(tmp_path / name / "checkpoint-3") for name in ("patched", "stock"))
    assert_same_run(*runs, load_file(tmp_path / "model/model.safetensors"), ["loss", "grad_norm", "eval_loss"])
    # Evaluation is fused too. It runs at the third step, and again at the end.
    assert calls == {"balance_encoder": 6, "fuse_loss": 6 + 2 * 6, "balance_tokens": 6}
