"""What the examples share: a small model, and the start of a rank under torchrun."""

import argparse
import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

import ferry_ep.nn

VOCABULARY, CONTEXT, HIDDEN, EXPERTS, TOPK, LAYERS = 8, 2, 64, 8, 2, 2


class Model(torch.nn.Module):
    """Predicts a token from those before it. It has the same weights on any number of ranks."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.exchange = ferry_ep.Exchange(None, EXPERTS, HIDDEN, TOPK, max_tokens=256, device=device)
        self.embedding = torch.nn.Embedding(VOCABULARY, HIDDEN // CONTEXT, device=device)
        self.layers = torch.nn.ModuleList(ferry_ep.nn.MoE(self.exchange, 2 * HIDDEN) for _ in range(LAYERS))
        self.head = torch.nn.Linear(HIDDEN, VOCABULARY, device=device)

    def forward(self, context: torch.Tensor) -> torch.Tensor:
        x = self.embedding(context).flatten(1)
        for layer in self.layers:
            x = x + layer(torch.nn.functional.layer_norm(x, [HIDDEN]))
        logits: torch.Tensor = self.head(x)
        return logits


def own_part(batch: torch.Tensor) -> torch.Tensor:
    return batch.tensor_split(dist.get_world_size())[dist.get_rank()]


@contextlib.contextmanager
def start(description: str | None) -> Iterator[tuple[torch.device, int]]:
    """Joins the other ranks, and yields this rank's device and the number of steps."""
    has_gpu = ferry_ep.built_with_cuda() and torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; use 1 or more")
    if options.device == "cuda" and not has_gpu:
        parser.error("--device is cuda, but there is no GPU or Ferry was built without CUDA; use cpu")
    if "LOCAL_RANK" not in os.environ:
        parser.error("LOCAL_RANK is not set; start this with torchrun --standalone --nproc-per-node=2")
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # Unlike NCCL, gloo lets ranks share a GPU. The tokens travel through Ferry with either.
    dist.init_process_group("gloo")
    yield device, options.steps
    dist.destroy_process_group()
