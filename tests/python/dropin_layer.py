"""A small MoE layer, around which the tests make each framework's calls."""

import torch

from dropin import Work

EXPERTS, LOCAL, HIDDEN, TOPK, MOST = 8, 4, 512, 3, 16


class Layer:
    """Expert e multiplies by e + 1."""

    def __init__(self, rank, tokens=(11, 5), seed=0):
        self.x, self.ids, self.weights = Work(list(tokens), EXPERTS, HIDDEN, TOPK, seed=seed).arguments(rank)
        self.gains = torch.arange(1.0, LOCAL + 1, device=rank.device) + rank.index * LOCAL

    def by_token(self, rows, local_ids, weights):
        factors = (self.gains[local_ids.clamp(0, LOCAL - 1)] * weights).where(local_ids >= 0, 0)
        return (rows * factors.sum(1, keepdim=True)).bfloat16()

    def by_expert(self, rows, ends, weights):
        owners = torch.searchsorted(
            ends.to(rows.device).long(), torch.arange(len(rows), device=rows.device), right=True
        )
        return (rows * (self.gains[owners.clamp(max=LOCAL - 1)] * weights)[:, None]).bfloat16()

    def masked(self, rows):
        return (rows * self.gains[:, None, None]).bfloat16()

    def dense(self):
        return self.x * ((self.ids + 1) * self.weights).sum(1, keepdim=True)

    def check(self, out, tolerance=0.02):
        assert_near(out, self.dense(), tolerance)

    def check_gradients(self, out):
        got, want = (torch.autograd.grad(each.sum(), (self.x, self.weights)) for each in (out, self.dense()))
        self.check(out)
        for mine, theirs in zip(got, want, strict=True):
            assert_near(mine, theirs, 0.02)

    def trainable(self):
        self.x.requires_grad_()
        self.weights.requires_grad_()
        return self


def assert_near(got, want, tolerance):
    assert got.shape == want.shape
    assert (got.float() - want).norm() <= tolerance * want.float().norm()
