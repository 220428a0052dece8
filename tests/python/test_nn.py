"""The layers of ferry_ep.nn equal the same arithmetic on one process."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import silu

import ferry_ep.nn
from ferry_ep.nn._linear import Linear
from ranks import ONLY_ON_GPU, on_ranks
from training import gathered

HIDDEN, INNER, TOPK = 32, 24, 2
CLOSE = {torch.float32: {"atol": 1e-4, "rtol": 1e-4}, torch.bfloat16: {"atol": 0.06, "rtol": 0.03}}


def whole(experts):
    return [gathered(part).float().requires_grad_() for part in (experts.gate_up_proj, experts.down_proj)]


def dense(x, ids, weights, gate_up, down):
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", silu(gate) * up, down[ids], weights)


def batch(rank, tokens, among, seed=0):
    generator = torch.Generator().manual_seed(rank.index + 10 * seed)
    x = torch.randn(tokens, HIDDEN, generator=generator)
    weights, ids = torch.rand(tokens, among, generator=generator).topk(TOPK)
    return [tensor.to(rank.device) for tensor in (x, ids, weights)]


def layer_of(ex, kind=ferry_ep.nn.Experts, dtype=None):
    torch.manual_seed(0)
    return kind(ex, INNER, dtype)


@pytest.mark.parametrize("mode", ["float32", "bfloat16", "autocast", "capacity"])
@pytest.mark.parametrize(
    ("num_experts", "among"),
    [(7, 7), (8, 2), (4, 4)],
    ids=["uneven", "idle experts and ranks", "rank without experts"],
)
@on_ranks(3, across=False)
def test_experts_match_one_process(rank, num_experts, among, mode):
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    x, ids, weights = batch(rank, [21, 0, 6][rank.index], among)
    x, upstream = x.to(dtype).requires_grad_(), x.flip(1).to(dtype)
    weights.requires_grad_()
    with rank.exchange(num_experts, HIDDEN, TOPK, timeout=60) as ex:
        experts = layer_of(ex, dtype=dtype)
        with (
            ferry_ep.nn.fixed_capacity(experts, 27)
            if mode == "capacity"
            else torch.autocast(rank.device.type, torch.bfloat16, enabled=mode == "autocast")
        ):
            out = experts(x, ids, weights)
        got = [out, *torch.autograd.grad(out, [x, weights, *experts.parameters()], upstream)]
        assert ex.stats()["host_waits"] == (mode != "capacity")

    matrices = whole(experts)
    out = dense(x.float(), ids, weights, *matrices).to(dtype)
    want = [out, *torch.autograd.grad(out, [x, weights, *matrices], upstream)]
    for index in (-2, -1):
        want[index] = gathered(want[index][None]).sum(0)[list(ex.local_experts)].to(dtype)
    torch.testing.assert_close(got, want, **CLOSE[torch.bfloat16 if mode == "autocast" else dtype])


@pytest.mark.parametrize("counts", [[1500, 0, 700], [0, 0], []], ids=str)
@on_ranks(1)
def test_the_gradient_of_a_bias_is_summed_in_fp32(rank, counts):
    """Small integers have exact sums in FP32. Added one by one in BF16, these would depend on their order."""
    form = {"dtype": torch.bfloat16, "device": rank.device}
    upstream = torch.randint(4, (sum(counts), 8), generator=torch.Generator().manual_seed(0)).to(**form)
    biases = torch.arange(8 * len(counts), **form).view(-1, 8).requires_grad_()
    linear = Linear(torch.tensor(counts, dtype=torch.int32, device=rank.device), torch.bfloat16)
    out = linear(upstream, torch.zeros(len(counts), 8, 8, **form), biases)
    out.backward(upstream)
    for bias, gradient, rows, parts in zip(
        biases, biases.grad, out.split(counts), upstream.split(counts), strict=True
    ):
        assert (rows == bias).all()
        assert torch.equal(gradient, parts.float().sum(0).bfloat16())


@on_ranks(1)
def test_an_infinite_gradient_stays_with_its_experts_bias(rank):
    biases = torch.zeros(3, 8, device=rank.device, requires_grad=True)
    linear = Linear(torch.tensor([1, 1, 0], dtype=torch.int32, device=rank.device), torch.float32)
    out = linear(biases.new_ones(2, 8), biases.new_zeros(3, 8, 8), biases)
    out.backward(biases.new_tensor([[torch.inf], [1]]).expand(2, 8))
    assert biases.grad[:, 0].tolist() == [torch.inf, 1, 0]


@on_ranks(3)
def test_moe_gets_the_gradients_of_the_mean_loss(rank):
    x = batch(rank, 2 * [5, 0, 9][rank.index], TOPK)[0].view(2, -1, HIDDEN)
    with rank.exchange(7, HIDDEN, TOPK, timeout=60) as ex:
        moe = layer_of(ex, ferry_ep.nn.MoE)
        moe.only_on_rank_0 = torch.nn.Parameter(torch.ones(1, device=rank.device))
        out = moe(x)
        (out.square().sum() + (6 * moe.only_on_rank_0 if rank.index == 0 else 0)).backward()
        ferry_ep.nn.average_gradients(moe)
    assert (out.shape, moe.only_on_rank_0.grad.item()) == (x.shape, 2)

    tokens, matrices = gathered(x.flatten(0, 1)), whole(moe.experts)
    logits, ids = moe.router(tokens).topk(TOPK)
    loss = dense(tokens, ids, logits.softmax(1), *matrices).square().sum() / rank.size
    want = torch.autograd.grad(loss, [moe.router.weight, *matrices])
    got = [moe.router.weight.grad, *(gathered(part.grad) for part in moe.experts.parameters())]
    torch.testing.assert_close(got, list(want), **CLOSE[torch.float32])


@on_ranks(3, across=False)
def test_a_small_capacity_drops_and_counts_the_last_rows(rank):
    x, ids, weights = batch(rank, 4, among=TOPK)
    with torch.inference_mode(), rank.exchange(6, HIDDEN, TOPK, timeout=60) as ex:
        experts = layer_of(ex)
        with ferry_ep.nn.fixed_capacity(experts, 6, drop=True):
            limited = experts(x, ids, weights)
        want = experts(x, ids, weights)
        assert want.any(1).all()
        want[[4, 2, 0][rank.index] :] = 0
    torch.testing.assert_close(limited, want, **CLOSE[torch.float32])
    assert experts.dropped.item() == [12, 0, 0][rank.index]


@ONLY_ON_GPU
@on_ranks(3, across=False)
def test_a_layer_replays_in_a_graph(rank):
    x = batch(rank, 4, TOPK)[0].bfloat16()
    with torch.no_grad(), rank.exchange(4, HIDDEN, TOPK, timeout=60) as ex:
        moe, graph = layer_of(ex, ferry_ep.nn.MoE, torch.bfloat16), torch.cuda.CUDAGraph()
        with ferry_ep.nn.fixed_capacity(moe, 12):
            moe(x)
            with torch.cuda.graph(graph):
                out = moe(x)
        for seed in (1, 2, 3):
            x.copy_(batch(rank, 4, TOPK, seed)[0])
            graph.replay()
            torch.testing.assert_close(out, moe(x), atol=0.01, rtol=0.02)


@on_ranks(2, across=False)
def test_bad_arguments_send_nothing(rank):
    x, ids, weights = batch(rank, 3, 4)
    alone = [dist.new_group([index]) for index in range(rank.size)][rank.index]
    with rank.exchange(4, HIDDEN, TOPK, timeout=60) as ex:
        moe = layer_of(ex, ferry_ep.nn.MoE)
        for call, message in [
            (lambda: ferry_ep.nn.MoE(None, 8), "exchange is a NoneType"),
            (lambda: ferry_ep.nn.MoE(ex, 0), "intermediate is 0"),
            (lambda: ferry_ep.nn.MoE(ex, 8, torch.float64), "dtype is torch.float64"),
            (lambda: moe(x.view(6, -1)), r"x has shape \[6, 16\]"),
            (lambda: moe.experts(x.half(), ids, weights), "x has dtype torch.float16"),
            (lambda: moe.experts(x, ids, None), "topk_weights is None"),
            (lambda: layer_of(ex).to("meta")(x, ids, weights), "the experts are on meta"),
            (lambda: ferry_ep.nn.fixed_capacity(moe, 0).__enter__(), "capacity is 0"),
            (lambda: ferry_ep.nn.average_gradients(moe.router), "model is a Linear without"),
            (lambda: ferry_ep.nn.average_gradients(moe, alone), "group has size 1"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        assert ex.stats()["dispatches"] == 0
        assert moe(x).shape == x.shape
    dist.destroy_process_group(alone)
