"""DPO and GRPO on a miniature Qwen2.5-VL, on two CPU ranks with DDP. Nothing is downloaded.

    python examples/train_dpo_grpo.py

`dpo_loss` and `grpo_loss` are the recipes, and `train` has the two calls of `patch_model` that they need. No call of
theirs makes logits or computes padding, and each image and prompt is computed once for all its answers.
"""

import argparse
import copy
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import pymmperf

sys.path.append(str(Path(__file__).resolve().parents[1]))  # The model and the prompts are the benchmark's.
from bench.tokens import job

RANKS, GROUP, ANSWER_TOKENS, TEMPERATURE = 2, 8, 8, 0.8
Batch = dict[str, Tensor]


def dpo_loss(policy: Any, reference: Any, batch: Batch, beta: float = 0.1) -> Tensor:
    """The rows of `batch` are pairs: a chosen answer, and then the rejected one."""
    with torch.no_grad():
        baseline = reference(**batch, return_log_probs=True).log_probs
    rewards = beta * (policy(**batch, return_log_probs=True).log_probs - baseline).sum(1)
    return -F.logsigmoid(rewards[0::2] - rewards[1::2]).mean()


def grpo_loss(
    policy: Any,
    reference: Any,
    batch: Batch,
    rewards: Tensor,
    old_log_probs: Tensor | None = None,
    clip: float = 0.2,
    beta: float = 0.04,
    entropy_bonus: float = 0.001,
) -> Tensor:
    """`rewards` is [prompts, answers]. Pass `old_log_probs` if the policy has changed since it gave the answers."""
    with torch.no_grad():
        baseline = reference(**batch, return_log_probs=True, temperature=TEMPERATURE).log_probs
    output = policy(**batch, return_entropy=True, temperature=TEMPERATURE)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    ratio = (output.log_probs - (output.log_probs.detach() if old_log_probs is None else old_log_probs)).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    gap = baseline - output.log_probs
    losses = beta * (gap.exp() - gap - 1) - gain - entropy_bonus * output.entropy
    is_answer = batch["labels"] != -100
    return ((losses * is_answer).sum(1) / is_answer.sum(1).clamp(min=1)).mean()


def repeated_prompt(seed: int, copies: int) -> Batch:
    """An image, whose size depends on the seed, and a question."""
    batch = job.collate([job.Sample(seed, ((2 + 4 * (seed % 2), 6),), question=10, answer=0)] * copies)
    return {name: x for name, x in batch.items() if name != "labels"}


def with_answers(prompts: Batch, answers: Tensor) -> Batch:
    ids = torch.cat([prompts["input_ids"], answers], 1)
    labels = F.pad(answers, (prompts["input_ids"].shape[1], 0), value=-100)
    marks = {"attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == job.IMAGE).int()}
    return prompts | marks | {"input_ids": ids, "labels": labels}


def sample_answers(model: Any, prompts: Batch) -> Tensor:
    options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "suppress_tokens": [job.PAD, job.IMAGE]}
    ids = model.eval().generate(**prompts, **options, max_new_tokens=ANSWER_TOKENS, use_cache=True)
    model.train()
    return ids[:, -ANSWER_TOKENS:]


def reward_of(answers: Tensor) -> Tensor:
    """The task is to answer with low token ids."""
    return (answers < 1024).float().mean(1)


def train(rank: int, store: str, steps: int) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), RANKS, rank)
    for method in ("DPO", "GRPO"):
        model = job.make_model()
        reference = copy.deepcopy(model).eval().requires_grad_(False)
        handle = pymmperf.patch_model(model, balance_tokens=True, share_prefixes=True)
        pymmperf.patch_model(reference, balance_tokens=True, share_prefixes=True, parallel_evaluation=True)
        policy, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), lr=1e-3)
        torch.manual_seed(rank)
        for step in range(steps):
            prompts = repeated_prompt(RANKS * step + rank, 2 if method == "DPO" else GROUP)
            if method == "DPO":
                answers = torch.randint(job.FIRST_WORD, 16, (2, ANSWER_TOKENS)) + torch.tensor([[0], [1024]])
                loss, note = dpo_loss(policy, reference, with_answers(prompts, answers)), ""
            else:
                rewards = reward_of(answers := sample_answers(model, prompts))
                loss = grpo_loss(policy, reference, with_answers(prompts, answers), rewards.view(-1, GROUP))
                note = f", reward {rewards.mean():.2f}"
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                print(f"{method} step {step}: loss {loss.item():.4f}{note}")
        if rank == 0:
            print(f"{method}: sharing spared rank 0 {handle.shared.total.tokens} tokens; calls: {handle.calls}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10, help="steps of each method (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    pymmperf.active_backend()  # Compiles once, before the ranks start.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/store", options.steps), RANKS, start_method="fork")


if __name__ == "__main__":
    main()
