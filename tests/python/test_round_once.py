"""The combine that rounds only at the end, and takes the router's weights."""

import pytest
import torch

from ranks import on_ranks
from reference import Job, assert_bits, fma

MASKED = {"layout": "masked", "capacity": 32}


@pytest.mark.parametrize("options", [{"align": 4}, MASKED], ids=["expert", "masked"])
@on_ranks(3)
def test_columns_are_summed_in_order(rank, options):
    job = Job([20, 0, 9], 7, 64, 5, **options)
    x, ids, weights = job.arguments(rank)
    want = torch.zeros(x.shape)
    for column in range(5):
        for holder, origins in enumerate(job.origins):
            rows = (origins.source == rank.index) & (origins.column == column)
            tokens = origins.token[rows]
            want[tokens] = fma(
                weights.cpu()[tokens, column, None], job.outputs(holder)[0][rows], want[tokens]
            )
    with rank.exchange(7, 64, 5) as ex:
        route, y = ex.dispatch(x, ids, **options).route, job.combine_arguments(rank)[0]
        assert_bits(ex.combine(y, route, weights, round_once=True), want.bfloat16())
        assert_bits(ex.send_combine(y, route, weights, round_once=True).receive(), want.bfloat16())


@on_ranks(2, across=False)
def test_gradients_reach_rows_and_weights(rank):
    def layer(ex, x, ids, weights, options):
        got = ex.dispatch(x, ids, **options)
        return ex.combine(got.x.tanh(), got.route, weights, round_once=True)

    x, ids, weights = Job([9, 5], dtype=torch.float32).arguments(rank)
    inputs = (x.requires_grad_(), weights.requires_grad_())
    dense = x.tanh() * weights.where(ids >= 0, 0).sum(1, keepdim=True)
    want = [dense, *torch.autograd.grad(dense, inputs, x.detach())]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with rank.exchange(timeout=120) as ex:
        for function, options in ((layer, {}), (layer, MASKED), (compiled, MASKED)):
            out = function(ex, x, ids, weights, options)
            got = [out, *torch.autograd.grad(out, inputs, x.detach())]
            torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-4)


@on_ranks(2, across=False)
def test_bad_arguments(rank):
    x, ids, weights = Job([9, 5]).arguments(rank)
    with rank.exchange() as ex:
        got, by_rank = ex.dispatch(x, ids, weights), ex.dispatch(x, ids, layout="rank")
        mapped = ex.dispatch(*Job([9, 5], as_map=True).arguments(rank))
        with pytest.raises(ValueError, match=r"router's \[tokens, topk\]"):
            ex.combine(got.x, got.route, got.weights, round_once=True)
        with pytest.raises(ValueError, match="round_once is 1"):
            ex.combine(got.x, got.route, round_once=1)
        with pytest.raises(ValueError, match='"rank" layout'):
            ex.combine(by_rank.x, by_rank.route, weights, round_once=True)
        with pytest.raises(ValueError, match="map"):
            ex.combine(mapped.x, mapped.route, round_once=True)
