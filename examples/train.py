"""Trains a small MoE model to add two tokens. The losses are the same on any number of ranks.

torchrun --standalone --nproc-per-node=4 examples/train.py
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from common import CONTEXT, VOCABULARY, Model, own_part, start

import ferry_ep.nn

BATCH = 96


def train(device: torch.device, steps: int) -> Iterator[float]:
    model = Model(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8)
    data = torch.Generator().manual_seed(1)
    with model.exchange:
        for _ in range(steps):
            context = own_part(torch.randint(VOCABULARY, (BATCH, CONTEXT), generator=data)).to(device)
            target = context.sum(1) % VOCABULARY
            share = torch.nn.functional.cross_entropy(model(context), target, reduction="sum") / BATCH
            # The mean of this over the ranks is the batch's loss, even if their parts differ in size.
            (share * dist.get_world_size()).backward()
            ferry_ep.nn.average_gradients(model)
            optimiser.step()
            optimiser.zero_grad()
            loss = share.detach().cpu()
            dist.all_reduce(loss)
            yield loss.item()


if __name__ == "__main__":
    with start(__doc__) as (device, steps):
        for step, loss in enumerate(train(device, steps)):
            if dist.get_rank() == 0:
                print(f"step {step:3} loss {loss:.6f}")
