"""A small model with experts, its unsharded reference, and a training loop that takes either."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import silu

import ferry_ep.nn

HIDDEN, INNER, TOPK = 16, 8, 2
CLOSE = {"atol": 2e-5, "rtol": 1e-3}
# Gloo cannot gather a DTensor that is on a GPU, and NCCL does not take several ranks on one.
ONLY_ON_CPU = pytest.mark.parametrize("device", ["cpu"])


class Net(torch.nn.Module):
    def __init__(self, ex, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = torch.nn.Linear(HIDDEN, HIDDEN, device=ex.status.device)
        self.layers = torch.nn.ModuleList(ferry_ep.nn.MoE(ex, INNER) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + 4 * layer(x)
        return x.square().mean()


class AllExperts(torch.nn.Module):
    def __init__(self, gate_up_proj, down_proj):
        super().__init__()
        self.gate_up_proj, self.down_proj = torch.nn.Parameter(gate_up_proj), torch.nn.Parameter(down_proj)

    def forward(self, x, ids, weights):
        gate, up = torch.einsum("th,tkih->tki", x, self.gate_up_proj[ids]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", silu(gate) * up, self.down_proj[ids], weights)


def gathered(tensor, group=None):
    parts = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, tensor.detach().cpu(), group)
    return torch.cat(parts).to(tensor.device)


def unsharded(model, group=None):
    reference = copy.deepcopy(model)
    for layer in reference.layers:
        layer.experts = AllExperts(*(gathered(shard, group) for shard in layer.experts.parameters()))
    return reference


def tokens(rank, index, step=0):
    generator = torch.Generator().manual_seed(100 * step + index)
    return torch.randn(5 + index, HIDDEN, generator=generator, device="cpu").to(rank.device)


def own_loss(rank, model, step=0):
    return model(tokens(rank, rank.index, step))


def mean_loss(rank, reference, step=0):
    return sum(reference(tokens(rank, index, step)) for index in range(rank.size)) / rank.size


def train(rank, model, optimiser, steps, group=None):
    for step in steps:
        own_loss(rank, model, step).backward()
        ferry_ep.nn.average_gradients(model, group)
        optimiser.step()
        optimiser.zero_grad()


def train_reference(rank, reference, optimiser, steps):
    for step in steps:
        mean_loss(rank, reference, step).backward()
        optimiser.step()
        optimiser.zero_grad()


def adam(model, **options):
    """Its large epsilon keeps rounding errors from deciding the sign of a step."""
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, **options)


def assert_same(model, reference, ex, of=lambda parameter: parameter.detach()):
    """Compares something of each parameter with the same of the unsharded model's."""
    local = slice(ex.local_experts.start, ex.local_experts.stop)
    got = {name: of(parameter) for name, parameter in model.named_parameters()}
    got = {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in got.items()}
    want = {name: of(parameter) for name, parameter in reference.named_parameters()}
    want = {name: each[local] if name.endswith("_proj") else each for name, each in want.items()}
    torch.testing.assert_close(got, want, **CLOSE)


def assert_same_gradients(model, reference, ex):
    assert_same(model, reference, ex, lambda parameter: parameter.grad)
