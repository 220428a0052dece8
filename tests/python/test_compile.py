"""The calls under torch.compile(fullgraph=True)."""

import torch

from ranks import ONLY_ON_GPU, on_ranks
from reference import Job, assert_bits


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def calls_made(ex):
    totals = ex.stats()
    return totals["dispatches"], totals["combines"]


def check_layer(rank, backend):
    """Two micro-batches, one whole and one in halves, forward and backward."""

    def layer(ex, x, ids, weights):
        pending = ex.send_dispatch(x * 2, ids, weights, layout="masked", capacity=24)
        whole = ex.dispatch(x, ids, weights, capacity=48, align=2)
        y = ex.empty(whole.x.shape, x.dtype).copy_(whole.x * whole.x)
        combining = ex.send_combine(y, whole.route, whole.weights, rank_partials=True)
        masked = pending.receive()
        # Nothing uses these two, and they are alike, but the other ranks count on them.
        ex.dispatch(x.detach(), route=whole.route)
        ex.dispatch(x.detach(), route=whole.route)
        return ex.combine(masked.x * 3, masked.route, masked.weights, num_sms=2) - combining.receive()

    def run(function, seed):
        x, ids, weights = Job([9, 5], dtype=torch.float32, seed=seed).arguments(rank)
        before = calls_made(ex)
        out = function(ex, x.requires_grad_(), ids, weights.requires_grad_())
        gradients = torch.autograd.grad(out, (x, weights), x.detach())
        assert calls_made(ex) == (before[0] + 6, before[1] + 4)
        return out, *gradients

    fast = compiled(layer, backend)
    with rank.exchange(direct_bytes=1 << 20, timeout=120) as ex:
        # The second time only one rank runs the compiled code, which must keep the order of the calls.
        for seed, function in enumerate([fast, fast if rank.index == 0 else layer]):
            torch.testing.assert_close(run(function, seed), run(layer, seed), atol=1e-3, rtol=1e-4)


@on_ranks(2, across=False)
def test_layer_compiles_forward_and_backward(rank):
    check_layer(rank, "aot_eager")


@ONLY_ON_GPU
@on_ranks(2, across=False)
def test_layer_compiles_with_inductor(rank):
    from torch._inductor import config

    with config.patch(compile_threads=1):
        check_layer(rank, "inductor")


@on_ranks(2, across=False)
def test_routes_and_pending_calls_enter_and_leave(rank):
    @compiled
    def start(ex, x, ids, weights):
        got = ex.dispatch(x, ids, weights, layout="rank", capacity=20)
        return got, ex.send_dispatch(x, None, weights, route=got.route)

    @compiled
    def finish(ex, pending, y, route, factors):
        return pending.receive(), ex.combine(y, route, factors)

    def check(ex, seed):
        job = Job([9, 5], seed=seed, layout="rank", capacity=20)
        y, factors = job.combine_arguments(rank)
        for begin, end in ((start, finish.__wrapped__), (start.__wrapped__, finish), (start, finish)):
            got, pending = begin(ex, *job.arguments(rank))
            again, out = end(ex, pending, y, got.route, factors)
            job.check_dispatch(rank, got)
            job.check_dispatch(rank, again)
            assert_bits(out, job.combined(rank, weighted=True))

    with rank.exchange(timeout=120) as ex:
        check(ex, 0)
    with rank.exchange() as ex, torch._dynamo.config.patch(error_on_recompile=True):
        check(ex, 1)


@on_ranks(2, across=False)
def test_all_options_trace_with_a_symbolic_batch(rank):
    factor = torch.tensor(3.0, device=rank.device)
    forms = [
        {"quantize": "fp8", "scale_layout": "column", "layout": "masked"},
        {"quantize": "fp8_pow2", "scale_layout": "packed", "align": 4},
        {"quantize": "mxfp8", "layout": "rank"},
        {"quantize": "nvfp4", "scale_layout": "tiled", "global_scale": factor, "layout": "masked"},
    ]

    def forms_of(got):
        return [(tuple(each.shape), each.stride(), each.dtype) for each in (got.x, got.scales, got.weights)]

    def step(ex, x, ids, weights, y, ready):
        results = [ex.dispatch(x, ids, weights, capacity=3 * x.shape[0], **form) for form in forms]
        out = ex.combine(y, results[0].route, ready=ready, ready_value=5)
        return results, [forms_of(got) for got in results], out

    fast = compiled(step)
    ready = torch.full((2,), 5, dtype=torch.int32, device=rank.device)
    with torch.no_grad(), rank.exchange(timeout=120) as ex:
        for tokens in (7, 10):
            jobs = [Job([tokens] * 2, capacity=3 * tokens, **form) for form in forms]
            arguments, (y, _) = jobs[0].arguments(rank), jobs[0].combine_arguments(rank)
            for tensor, dimension in [*((tensor, 0) for tensor in arguments), (y, 1)]:
                torch._dynamo.mark_dynamic(tensor, dimension)
            with torch._dynamo.config.patch(error_on_recompile=tokens > 7):
                results, traced, out = fast(ex, *arguments, y, ready)
            for job, got, form in zip(jobs, results, traced, strict=True):
                job.check_dispatch(rank, got)
                assert form == forms_of(got)
            assert_bits(out, jobs[0].combined(rank, weighted=False))
