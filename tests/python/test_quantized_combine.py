"""The combine that sends FP8. test_exchange.py checks its bits on random shapes."""

import pytest
import torch

from ranks import on_ranks
from reference import Job, assert_bits


def most_error(sums):
    """The bound of docs/python.md on what quantising does to each value."""
    peaks = sums.abs().unflatten(1, (-1, 128)).amax(2).clamp(min=1e-4)
    return sums.abs() / 16 + peaks.repeat_interleave(128, 1) / 400_000


@on_ranks(3)
def test_error_is_as_documented(rank):
    job = Job([60] * 3, 6, 512, 4, torch.float32, layout="rank")
    normal = [job.outputs(holder)[0] for holder in range(3)]
    # Blocks whose values span many powers of two, some of them wholly below 1e-4.
    spread = [
        y * torch.logspace(0, -9, 128).repeat(4) * torch.logspace(4, -7, len(y))[:, None] for y in normal
    ]
    across = rank.per_node < rank.size
    with rank.exchange(6, 512, 4, 64) as ex:
        route = ex.dispatch(*job.arguments(rank), layout="rank").route
        for outputs in (spread, normal):
            sums, bounds = torch.zeros(2, 3, 60, 512, dtype=torch.float64)
            for node, origins, y in zip(ex.nodes, job.origins, outputs, strict=True):
                mine = origins.source == rank.index
                sums[node, origins.token[mine]] += y[mine]
                bounds[node, origins.token[mine]] += most_error(y[mine])
            if across:
                bounds += most_error((sums.abs() + bounds).flatten(0, 1)).view_as(bounds)
            error = ex.combine(outputs[rank.index].to(rank.device), route, quantize="fp8").cpu() - sums.sum(0)
            assert (error.abs() <= bounds.sum(0)).all()
    typical = float(error.norm() / sums.sum(0).norm())
    assert 0.02 < typical < (0.038 if across else 0.027)


@pytest.mark.parametrize("tokens", [6, 600])
@on_ranks(3)
def test_halves_give_the_same_bits_in_about_half_the_bytes(rank, tokens):
    job = Job([tokens] * 3, 6, 1024, 3)
    y, factors = job.combine_arguments(rank)
    with rank.exchange(6, 1024, 3, 16, direct_bytes=8 << 20) as ex:
        route = ex.dispatch(*job.arguments(rank)).route

        def combine(rows, quantize):
            before = ex.stats()
            out = ex.send_combine(rows, route, factors, quantize=quantize).receive()
            after = ex.stats()
            return out, torch.tensor(
                sum(after[key] - before[key] for key in ("link_bytes", "net_bytes_sent"))
            )

        plain, (out, quantized) = combine(y, None)[1], combine(ex.empty(y.shape).copy_(y), "fp8")
    assert_bits(out, job.combined(rank, True, "fp8"))
    # The ranks need not share the bytes alike in both calls. A few tokens travel with tags unless quantised.
    torch.distributed.all_reduce(both := torch.stack([plain, quantized]))
    assert (0.5 if tokens > 16 else 0.35) < both[1] / both[0] < 0.56


@pytest.mark.parametrize("setting", [None, "FERRY_LOCAL_PASS", "FERRY_PUSH"])
@on_ranks(3, across=False)
def test_large_batches_have_the_same_bits_on_every_path(rank, setting):
    cases = [(torch.bfloat16, 2312, "rank"), (torch.float16, 1024, "expert"), (torch.bfloat16, 136, "expert")]
    for seed, (dtype, hidden, layout) in enumerate(cases):
        with pytest.MonkeyPatch.context() as patch:
            if setting:
                patch.setenv(setting, "on")
            ex = rank.exchange(9, hidden, 4, 16)
        with ex:
            job = Job([700, 300, 0], 9, hidden, 4, dtype, seed, layout=layout)
            job.check_combine(rank, ex, job.round_trip(rank, ex).route, quantize="fp8")


@on_ranks(2, across=False)
def test_gradients_are_those_of_the_exact_sum(rank):
    def layer(ex, y, route, factors, quantize):
        return ex.combine(y, route, factors, quantize=quantize)

    job = Job([9, 5], capacity=32)
    inputs = y, factors = [each.requires_grad_() for each in job.combine_arguments(rank)]
    x, ids, _ = job.arguments(rank)
    with rank.exchange(timeout=120) as ex:
        route = ex.dispatch(x, ids, capacity=32).route
        want = torch.autograd.grad(layer(ex, y, route, factors, None), inputs, x)
        for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            out = function(ex, y, route, factors, "fp8")
            assert_bits(out, job.combined(rank, True, "fp8"))
            for got, wanted in zip(torch.autograd.grad(out, inputs, x), want, strict=True):
                assert_bits(got, wanted)


@on_ranks(1)
def test_bad_arguments(rank):
    with rank.exchange() as ex:
        got = ex.dispatch(*Job([9]).arguments(rank))
        for bad in ("mxfp8", True):
            with pytest.raises(ValueError, match=f'quantize is {bad!r}; a combine takes only "fp8"'):
                ex.combine(got.x, got.route, quantize=bad)
        with pytest.raises(ValueError, match="round_once is True; leave one"):
            ex.send_combine(got.x, got.route, round_once=True, quantize="fp8")
