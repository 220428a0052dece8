"""Wrote the files beside it, with Ferry 0.1.0 (commit 292f992). Do not write them again with a later one.

torchrun --standalone --nproc-per-node=2 write.py
"""

import copy
from pathlib import Path

import torch
import torch.distributed as dist

import ferry_ep.nn

dist.init_process_group("gloo")
with ferry_ep.Exchange(None, num_experts=3, hidden=8, topk=2, max_tokens=16, device="cpu") as ex:
    torch.manual_seed(0)
    model = ferry_ep.nn.MoE(ex, 4)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    for _ in range(3):
        saved = copy.deepcopy({"model": model.state_dict(), "optimiser": optimiser.state_dict(), "x": x})
        model(x).square().mean().backward()
        ferry_ep.nn.average_gradients(model)
        optimiser.step()
        optimiser.zero_grad()
    saved["after the next step"] = model.state_dict()
    torch.save(saved, Path(__file__).with_name(f"rank{dist.get_rank()}.pt"))
dist.destroy_process_group()
