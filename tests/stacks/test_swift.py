"""ms-swift's own entry point under `pymmperf run --patch-trainer`, against itself without it."""

from safetensors.torch import load_file

from tests.stacks.job import ARGUMENTS, assert_same_run, launch, saved_run, write_checkpoint, write_conversations

QWEN_WORDS = 151_643  # Its template knows the real model's id for images.


def test_three_steps_of_sft_give_the_stock_weights_and_metrics(tmp_path):
    data = write_conversations(tmp_path)
    arguments = {**ARGUMENTS, "model": write_checkpoint(tmp_path / "model", QWEN_WORDS), "model_type": "qwen2_5_vl"}
    arguments |= {"template": "qwen2_5_vl", "dataset": data, "val_dataset": f"{data}#8", "tuner_type": "full"}
    arguments |= {"freeze_vit": False, "freeze_aligner": False, "save_steps": 3, "eval_steps": 3, "fp16": False}
    arguments |= {"torch_dtype": "float32", "check_model": False, "add_version": False, "ddp_backend": "gloo"}
    arguments |= {"dataloader_num_workers": 0, "device_map": "cpu", "attn_impl": "sdpa"}

    launch("swift.cli.sft", arguments | {"output_dir": "stock"}, tmp_path)
    flags = "--patch-trainer", "--balance-tokens"
    calls = launch("swift.cli.sft", arguments | {"output_dir": "patched"}, tmp_path, *flags)

    runs = (saved_run(tmp_path / name / "checkpoint-3") for name in ("patched", "stock"))
    start = load_file(tmp_path / "model/model.safetensors")
    assert_same_run(*runs, start, ["loss", "grad_norm", "token_acc", "eval_loss", "eval_token_acc"])
    assert calls == {"balance_encoder": 6, "fuse_loss": 6 + 2, "balance_tokens": 6}  # Evaluation is fused too.
