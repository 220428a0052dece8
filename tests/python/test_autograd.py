"""Gradients through dispatch and combine equal those of the same layer on one process."""

import pytest
import torch

from formats import FP8
from ranks import on_ranks
from reference import Job

EXPERTS, HIDDEN, TOPK = 7, 24, 3


def dense_layer(x, ids, weights, experts):
    """Expert e multiplies by its row of `experts`."""
    return ((x[:, None] * experts[ids]).tanh() * weights.where(ids >= 0, 0)[..., None]).sum(1)


def sharded_layer(ex, x, routing, weights, experts, options):
    got = ex.dispatch(x, routing, weights, **options)
    local = experts[list(ex.local_experts)]
    if got.topk_idx is not None:
        return ex.combine(dense_layer(got.x, got.topk_idx, got.weights, local), got.route)
    align = options.get("align", 1)
    owner = torch.repeat_interleave((got.counts.long() + align - 1) // align * align)
    owner = torch.nn.functional.pad(owner, (0, len(got.x) - len(owner)))
    return ex.combine((got.x * local[owner]).tanh(), got.route, got.weights)


@pytest.mark.parametrize("as_map", [False, True])
@pytest.mark.parametrize("options", [{}, {"align": 4}, {"capacity": 400}, {"layout": "rank"}], ids=str)
@on_ranks(3)
def test_gradients_match_one_process(rank, options, as_map):
    job = Job([50, 0, 33], EXPERTS, HIDDEN, TOPK, torch.float32, as_map=as_map)
    experts = torch.randn(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(1)).to(rank.device)
    x, routing, weights = job.arguments(rank)
    inputs = [tensor.requires_grad_() for tensor in (x, weights, experts)]
    upstream = torch.linspace(-1, 1, x.numel(), device=rank.device).view_as(x)

    with rank.exchange(EXPERTS, HIDDEN, TOPK, 4) as ex:
        out = sharded_layer(ex, x, routing, weights, experts, options)
        got = [out, *torch.autograd.grad(out, inputs, upstream)]
    out = dense_layer(x, job.batches[rank.index].ids.to(rank.device), weights, experts)
    want = [out, *torch.autograd.grad(out, inputs, upstream)]
    for gradients in (got, want):
        gradients[-1] = gradients[-1].cpu()
        torch.distributed.all_reduce(gradients[-1])
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@on_ranks(2)
def test_dropped_choices_get_no_gradient(rank):
    job = Job([20, 20], dtype=torch.float32, capacity=9)
    x, ids, weights = job.arguments(rank)
    with rank.exchange() as ex:
        got = ex.dispatch(x.requires_grad_(), ids, weights.requires_grad_(), capacity=9, drop=True)
        ex.combine(got.x, got.route, got.weights).sum().backward()
    kept = torch.zeros_like(weights)
    for origins in job.origins:
        mine = origins.source == rank.index
        kept[origins.token[mine], origins.column[mine]] = 1
    assert rank.index == 1 or 0 < kept.sum() < (ids >= 0).sum()
    torch.testing.assert_close(weights.grad, kept * x.sum(1, keepdim=True), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(x.grad, (kept * weights).sum(1, keepdim=True).expand_as(x))


@on_ranks(2)
def test_weights_of_one_byte_rows_get_gradients(rank):
    x, ids, weights = Job([5, 8], dtype=FP8).arguments(rank)
    with rank.exchange() as ex:
        got = ex.dispatch(x, ids, weights.requires_grad_())
        assert not got.x.requires_grad
        got.weights.square().sum().backward()
    torch.testing.assert_close(weights.grad, 2 * weights.where(ids >= 0, 0))


@on_ranks(2)
def test_gradients_through_a_route_and_direct_memory(rank):
    x, ids, _ = Job([5, 8]).arguments(rank)
    with rank.exchange(direct_bytes=1 << 20) as ex:
        route = ex.dispatch(x, ids).route
        rows = ex.dispatch(x.requires_grad_(), route=route).x
        ex.combine(ex.empty(rows.shape).copy_(rows.mul_(2)), route).sum().backward()
    assert torch.equal(x.grad, 2 * (ids >= 0).sum(1, keepdim=True).expand_as(x).bfloat16())


@on_ranks(3)
def test_gradients_through_halves_and_the_masked_layout(rank):
    job = Job([12, 0, 40], EXPERTS, HIDDEN, TOPK, torch.float32)
    experts = torch.randn(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(1)).to(rank.device)
    x, ids, weights = job.arguments(rank)
    inputs = [x.requires_grad_(), weights.requires_grad_()]
    masked = {"layout": "masked", "capacity": 48}
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        got = ex.send_dispatch(x, ids, weights, **masked).receive()
        y = (got.x * experts[list(ex.local_experts), None]).tanh()
        out = ex.send_combine(y, got.route, got.weights).receive()
        want = dense_layer(x, ids, weights, experts)
        for_halves, for_dense = (torch.autograd.grad(each, inputs, x.detach()) for each in (out, want))
        torch.testing.assert_close([out, *for_halves], [want, *for_dense], atol=1e-4, rtol=1e-4)

        quantised = ex.dispatch(x.detach(), ids, weights, quantize="fp8", **masked)
        assert not quantised.x.requires_grad
        quantised.weights.square().sum().backward()
    assert x.grad is None
    torch.testing.assert_close(weights.grad, 2 * weights.where(ids >= 0, 0))
