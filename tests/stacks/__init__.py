"""The real training stacks, each in a folder of packages of its own. They report nothing and download nothing."""

import os

for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "DO_NOT_TRACK", "USE_HF"):
    os.environ[name] = "1"
os.environ.update(WANDB_MODE="disabled", TOKENIZERS_PARALLELISM="false", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
