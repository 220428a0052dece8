"""What the layers report of their load, and what recomputation counts and sends."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ferry_ep.nn
from ranks import on_ranks
from training import CLOSE, HIDDEN, INNER, TOPK, Net, own_loss, tokens

EXPERTS = 5
RECOMPUTE = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "whole": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(
        checkpoint, use_reentrant=False, context_fn=ferry_ep.nn.keep_exchange_results
    ),
}


@on_ranks(4, across=False)
def test_each_layer_counts_its_own_rows(rank):
    x = tokens(rank, rank.index)
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        layers = Net(ex).layers
        for calls, layer in enumerate(layers, 1):
            for _ in range(calls):
                _, routing = layer(x, return_routing=True)
            assert routing.counts.tolist() == routing.topk_idx.flatten().bincount(minlength=EXPERTS).tolist()
            dist.all_reduce(routing.counts)
            assert layer.experts.expert_rows.tolist() == (calls * routing.counts)[ex.local_experts].tolist()
        assert sum(layer.experts.expert_rows for layer in layers).tolist() == ex.stats()["expert_rows"]


@on_ranks(4, across=False)
def test_a_bias_chooses_and_a_loss_balances(rank):
    x = tokens(rank, rank.index)[: 5 * rank.index]
    bias = torch.tensor([0, 0, 50, 0, 50], device=rank.device)
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        torch.manual_seed(0)
        layer = ferry_ep.nn.MoE(ex, INNER)
        with pytest.raises(ValueError, match=r"bias has shape \[4\]"):
            layer(x, bias=bias[:4])
        out, routing = layer(x, bias=bias, return_routing=True)
        logits, ids = layer.router(x), torch.tensor([2, 4], device=rank.device).expand(len(x), 2)
        torch.testing.assert_close(out, layer.experts(x, ids, logits[:, [2, 4]].softmax(1)), **CLOSE)

    # Each of the two has half of the top-k entries.
    want = EXPERTS / 2 * logits.softmax(1)[:, [2, 4]].sum() / max(len(x), 1)
    got = routing.balancing_loss()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.router.weight) for loss in (got, want)))


@pytest.mark.parametrize("how", RECOMPUTE)
@on_ranks(4)
def test_recomputation_is_not_counted_and_need_not_send(rank, how):
    def run(wrap):
        model, before = Net(ex), ex.stats()
        wrap(model, tokens(rank, rank.index).requires_grad_()).backward()
        calls = [ex.stats()[kind] - before[kind] for kind in ("dispatches", "combines")]
        rows = [layer.experts.expert_rows.tolist() for layer in model.layers]
        return [parameter.grad for parameter in model.parameters()], rows, calls

    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        gradients, rows, calls = run(lambda model, x: model(x))
        got = run(RECOMPUTE[how])
    torch.testing.assert_close(got[0], gradients, atol=0, rtol=0)
    assert got[1] == rows
    assert (calls, got[2]) == ([4, 4], [4, 4] if how == "selective" else [6, 6])


@on_ranks(4, across=False)
def test_the_results_of_halves_are_kept_too(rank):
    def layer(x):
        got = ex.send_dispatch(x, x[:, :EXPERTS].topk(TOPK).indices).receive()
        return ex.send_combine(got.x.sin(), got.route).receive().square().sum()

    x = tokens(rank, rank.index).requires_grad_()
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        RECOMPUTE["selective"](layer, x).backward()
        assert (ex.stats()["dispatches"], ex.stats()["combines"]) == (2, 2)
    torch.testing.assert_close(x.grad, 2 * TOPK**2 * x.sin() * x.cos(), **CLOSE)


@on_ranks(4, across=False)
def test_a_compiled_layer_counts_once(rank):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model, plain = Net(ex), Net(ex)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        for each in (model, plain, plain):  # It is compiled with gradients in place.
            own_loss(rank, each).backward()
        with ferry_ep.nn.fixed_capacity(model, 26):
            RECOMPUTE["whole"](compiled, tokens(rank, rank.index)).backward()
    for got, want in zip(model.layers, plain.layers, strict=True):
        assert got.experts.expert_rows.tolist() == want.experts.expert_rows.tolist()
        torch.testing.assert_close(got.experts.down_proj.grad, want.experts.down_proj.grad, **CLOSE)
