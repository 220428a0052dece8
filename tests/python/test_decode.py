"""Small batches, the masked layout, and combine on a signal."""

import contextlib
import resource
import threading
from pathlib import Path

import pytest
import torch

import ferry_ep
from formats import FP8
from ranks import on_ranks
from reference import Job, assert_bits


@on_ranks(3)
def test_masked_layout(rank):
    cases = [
        ([4, 0, 9], {"capacity": 30}),
        ([16, 16, 16], {"capacity": 5}),
        ([9, 9, 1], {"capacity": 10, "align": 4}),
        ([5, 5, 5], {"capacity": 12, "as_map": True}),
        ([5, 5, 5], {"capacity": 12, "dtype": FP8}),
        ([0, 0, 0], {"capacity": 2}),
        ([3, 3, 3], {"capacity": 0}),
        ([300, 2, 50], {"capacity": 140, "dtype": torch.float32}),
    ]
    # With 4 experts, the last rank has none.
    for experts in (7, 4):
        with rank.exchange(experts, 72, 3, direct_bytes=1 << 20) as ex, torch.set_grad_enabled(experts == 4):
            for seed, (tokens, options) in enumerate(cases):
                job = Job(tokens, experts, 72, 3, seed=seed, layout="masked", **options)
                route = job.round_trip(rank, ex, direct=seed % 2 == 0).route
                x, _, weights = job.arguments(rank)
                job.check_dispatch(rank, ex.dispatch(x, None, weights, route=route, num_sms=2))
                job.check_combine(rank, ex, route, weighted=False, num_sms=1)
            assert ex.stats()["host_waits"] == 0


@on_ranks(2, across=False)
def test_masked_rows_may_be_a_slice(rank):
    job = Job([4, 6], layout="masked", capacity=8)
    y, factors = job.combine_arguments(rank)
    with rank.exchange() as ex:
        route = ex.dispatch(*job.arguments(rank), **job.options).route
        for larger in (y.new_empty(2, 8, 520), y.new_empty(2, 11, 512)):
            out = ex.combine(larger[:, :8, :512].copy_(y), route, factors)
            assert_bits(out, job.combined(rank, weighted=True))


@on_ranks(2, across=False)
def test_direct_pools_may_differ_in_size(rank):
    job = Job([4, 6], layout="masked", capacity=8)
    with rank.exchange(direct_bytes=(1 + rank.index) << 20) as ex:
        route = ex.dispatch(*job.arguments(rank), **job.options).route
        for _ in range(4):  # Once in each slot.
            job.check_combine(rank, ex, route, direct=True)


@on_ranks(2)
def test_large_and_small_batches_alternate_with_a_late_rank(rank):
    large, small = (torch.randn(0 if rank.index else count, 64, device=rank.device) for count in (512, 1))
    ids = torch.tensor([[0, 3]], device=rank.device).repeat(512, 1)
    wrong = torch.zeros((), dtype=torch.int64, device=rank.device)
    with rank.exchange(hidden=64, max_tokens=128) as ex:
        for trip in range(200):
            for x, options in ((large + trip, {}), (small - trip, {"layout": "masked", "capacity": 1})):
                if rank.index == 1 and trip % 5 == 0:
                    rank.delay(0.002)
                got = ex.dispatch(x, ids[: len(x)], **options)
                wrong += (ex.combine(got.x, got.route) != 2 * x).sum()
    assert wrong == 0


@contextlib.contextmanager
def little_memory(rank):
    """Yields more bytes than the rank can get."""
    if rank.on_gpu:
        yield torch.cuda.mem_get_info()[1]
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20), limits[1]))
    try:
        yield 512 << 20
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_decode_window_of_deepseek_v3_fits_in_30_gpu_pages():
    assert ferry_ep.window_bytes_for(8, 256, 7168, 8, 128) <= 30 * (2 << 20)


@on_ranks(2, across=False)
def test_size_is_known_beforehand_and_a_shortage_fails_on_all_ranks(rank):
    size = ferry_ep.window_bytes_for(16, 384, 7168, 8, 256)
    assert size < 384 * 256 * 7168 * 2 / 10
    assert ferry_ep.window_bytes_for(16, 4 * 384, 7168, 8, 256) < 1.1 * size
    with (
        little_memory(rank) if rank.index == 1 else contextlib.nullcontext(0) as too_much,
        pytest.raises(ferry_ep.Error, match="set-up failed on rank 1"),
    ):
        rank.exchange(384, 7168, 8, 256, direct_bytes=too_much)
    with rank.exchange() as ex:
        Job([4, 4]).round_trip(rank, ex)


@contextlib.contextmanager
def beside(rank, work):
    """Runs `work` on another stream, or on CPU in another thread."""
    if rank.on_gpu:
        with rank.new_stream():
            work()
        yield
        rank.wait_for_device()
    else:
        thread = threading.Thread(target=work)
        thread.start()
        yield
        thread.join()


def combine_while_experts_run(rank, ex, job, value, split, direct):
    got = ex.dispatch(*job.arguments(rank), **job.options)
    results, factors = job.combine_arguments(rank)
    y = (ex.empty(results.shape) if direct else torch.empty_like(results)).fill_(torch.nan)
    ready = torch.zeros_like(got.counts)
    counts = got.counts.tolist()
    rows = list(zip(*(each if job.masked else each.split(counts) for each in (y, results)), strict=True))

    def run_experts():
        for expert in reversed(range(len(counts))):
            if counts[expert] > 0:
                rank.delay(0.004)
                rows[expert][0].copy_(rows[expert][1])
                ready[expert].fill_(value)

    # Loading a kernel can wait for one that runs, so the experts' are loaded first.
    run_experts()
    y.fill_(torch.nan)
    ready.fill_(value + 1)
    rank.wait_for_device()
    signals = {"ready": ready.view(torch.uint32) if value < 0 else ready, "ready_value": value % 2**32}
    with beside(rank, run_experts):
        call = ex.send_combine if split else ex.combine
        out = call(y, got.route, factors, num_sms=4, **signals)
        out = out.receive() if split else out
    assert_bits(out, job.combined(rank, weighted=True))


@on_ranks(3)
def test_combine_reads_an_expert_once_it_is_ready(rank):
    jobs = [
        Job([2, 0, 3], 12, layout="masked", capacity=8),
        Job([9, 9, 9], 12),
        Job([200, 0, 90], 12, layout="masked", capacity=64),
    ]
    assert any(0 in jobs[0].origins[holder].defined.view(4, 8).sum(1) for holder in range(3))
    with rank.exchange(12, direct_bytes=1 << 20) as ex:
        for job in jobs:
            for value, split, direct in ((1, False, False), (7, True, False), (-5, True, True)):
                combine_while_experts_run(rank, ex, job, value, split, direct)


@on_ranks(2, across=False)
def test_combine_reads_a_block_of_rows_once_it_is_ready(rank):
    job = Job([9, 4], layout="masked", capacity=30)
    with rank.exchange() as ex:
        got = ex.dispatch(*job.arguments(rank), **job.options)
        y, factors = job.combine_arguments(rank)
        # Only blocks that hold rows are signalled, so any other reading of the matrix would time out.
        ready = (torch.arange(0, 30, 4, device=rank.device) < got.counts[:, None]).int() * 3
        out = ex.combine(y, got.route, factors, ready=ready, ready_value=3, ready_rows=4)
        assert_bits(out, job.combined(rank, weighted=True))
        with pytest.raises(ValueError, match="blocks of ready_rows"):
            ex.combine(y, got.route, ready=ready, ready_rows=8)
        with pytest.raises(ValueError, match="ready_rows is 4"):
            ex.combine(y, got.route, ready_rows=4)


@on_ranks(1)
def test_signal_that_never_comes_is_an_error(rank):
    job = Job([8], layout="masked", capacity=16)
    ex = rank.exchange(timeout=0.3)
    got = ex.dispatch(*job.arguments(rank), **job.options)
    with pytest.raises(ferry_ep.Error, match="ready"), ex:
        ex.combine(got.x, got.route, ready=torch.zeros_like(got.counts))
