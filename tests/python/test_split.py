"""Calls in two halves."""

import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from ranks import on_ranks
from reference import Job, assert_bits

MASKED = {"layout": "masked", "capacity": 24}


def send_dispatch(rank, ex, job):
    return ex.send_dispatch(*job.arguments(rank), **job.options)


def send_combine(rank, ex, job, route, direct=False, **options):
    y, factors = job.combine_arguments(rank)
    return ex.send_combine(ex.empty(y.shape).copy_(y) if direct else y, route, factors, **options)


@on_ranks(3)
def test_halves_give_what_the_whole_gives(rank):
    placements = [{}, {"layout": "rank"}, {"capacity": 90, "align": 4}, MASKED | {"quantize": "fp8"}]
    # The last is above a slot on one rank.
    batches = [[4, 0, 16], [0, 0, 0], [3, 700, 1]]
    with rank.exchange(6, direct_bytes=2 << 20) as ex:
        for seed, (options, tokens) in enumerate(itertools.product(placements, batches)):
            job = Job(tokens, 6, seed=seed, **options)
            pending = send_dispatch(rank, ex, job)
            assert isinstance(pending, ferry_ep.Pending)
            got = pending.receive()
            job.check_dispatch(rank, got)
            x, _, weights = job.arguments(rank)
            again = ex.send_dispatch(x, None, weights, route=got.route, quantize=options.get("quantize"))
            job.check_dispatch(rank, again.receive())
            want = job.combined(rank, weighted=True)
            for direct, rank_partials in itertools.product((False, True), repeat=2):
                pending = send_combine(rank, ex, job, got.route, direct, rank_partials=rank_partials)
                assert_bits(pending.receive(), want)


@on_ranks(4)
def test_rank_partials_give_the_same_bits_for_more_bytes(rank):
    job = Job([16] * 4, 8, topk=6, **MASKED | {"capacity": 96})
    sent = []
    with rank.exchange(8, topk=6) as ex:
        route = ex.dispatch(*job.arguments(rank), **job.options).route
        for rank_partials in (False, True):
            before = ex.stats()["net_bytes_sent"]
            job.check_combine(rank, ex, route, rank_partials=rank_partials)
            sent.append(ex.stats()["net_bytes_sent"] - before)
    totals = torch.tensor(sent)
    dist.all_reduce(totals)
    assert totals[1] > totals[0] if rank.provider else not totals.any()


@on_ranks(2)
def test_four_calls_in_flight_in_any_order(rank):
    jobs = [
        Job([4, 4], **MASKED),
        Job([4, 4], seed=1),
        Job([300, 2], seed=2, capacity=400),
        Job([4, 4], seed=3, layout="rank", capacity=8),
    ]
    with rank.exchange() as ex:
        for order in ([0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]):
            dispatches = [send_dispatch(rank, ex, job) for job in jobs]
            got = {index: dispatches[index].receive() for index in order}
            combines = [send_combine(rank, ex, job, got[index].route) for index, job in enumerate(jobs)]
            out = {index: combines[index].receive() for index in order}
            for index, job in enumerate(jobs):
                job.check_dispatch(rank, got[index])
                assert_bits(out[index], job.combined(rank, weighted=True))


@on_ranks(2)
def test_micro_batches_overlap_to_a_depth_of_four(rank):
    jobs = [Job([4, 4], seed=seed, **MASKED) for seed in range(3)]
    with rank.exchange() as ex:
        first, second, third = (send_dispatch(rank, ex, job) for job in jobs)
        got = second.receive()
        combine = send_combine(rank, ex, jobs[1], got.route)
        for fifth in (ex.dispatch, ex.send_dispatch) if rank.index == 0 else ():
            with pytest.raises(ValueError, match="receive"):
                fifth(*jobs[0].arguments(rank), **MASKED)
        jobs[0].check_dispatch(rank, first.receive())
        with pytest.raises(ValueError, match="received already"):
            first.receive()
        # A whole call, between the halves of two others.
        jobs[1].check_combine(rank, ex, got.route, weighted=False)
        jobs[2].check_dispatch(rank, third.receive())
        assert_bits(combine.receive(), jobs[1].combined(rank, weighted=True))


@on_ranks(2)
def test_a_send_waits_for_no_peer(rank):
    def one_rank_at_a_time(send):
        for turn in range(2):
            if turn == rank.index:
                pending = send()
                rank.wait_for_device()
            dist.barrier()
        return pending.receive()

    with rank.exchange(timeout=5) as ex:
        for job in (Job([4, 9], **MASKED), Job([4, 9])):
            got = one_rank_at_a_time(lambda job=job: send_dispatch(rank, ex, job))
            job.check_dispatch(rank, got)
            out = one_rank_at_a_time(lambda job=job, got=got: send_combine(rank, ex, job, got.route))
            assert_bits(out, job.combined(rank, weighted=True))


@on_ranks(2)
def test_two_threads_take_turns(rank):
    turns = [threading.Semaphore(1), threading.Semaphore(0)]

    def work(thread):
        def in_turn(call, *arguments):
            assert turns[thread].acquire(timeout=30)
            try:
                return call(*arguments)
            finally:
                turns[1 - thread].release()

        with rank.new_stream():
            for trip in range(4):
                job = Job([4 + trip, 7], seed=2 * trip + thread, **(MASKED if trip % 2 == thread else {}))
                got = in_turn(in_turn(send_dispatch, rank, ex, job).receive)
                out = in_turn(in_turn(send_combine, rank, ex, job, got.route).receive)
                job.check_dispatch(rank, got)
                assert_bits(out, job.combined(rank, weighted=True))

    with rank.exchange() as ex, ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))


@on_ranks(2, across=False)
def test_memory_is_held_until_the_receive_and_no_longer(rank):
    job = Job([300, 5], capacity=400)
    with rank.exchange() as ex:
        arguments = job.arguments(rank)
        held = [weakref.ref(tensor) for tensor in arguments]
        pending = ex.send_dispatch(*arguments, **job.options)
        del arguments
        assert all(tensor() is not None for tensor in held)
        with rank.new_stream():
            rank.delay(0.05)
            got = pending.receive()
        assert all(tensor() is None for tensor in held)
        # These would take the arguments' memory, were it free on the first stream.
        for tensor in job.arguments(rank):
            tensor.zero_()
        rank.wait_for_device()
        job.check_dispatch(rank, got)

        y = got.x.clone()
        dropped = weakref.ref(y)
        ex.send_combine(y, got.route)
        del y
        assert dropped() is not None
        rank.wait_for_device()
        dist.barrier()
    assert dropped() is None


@on_ranks(2)
def test_direct_memory_may_be_overwritten_after_the_receive_half(rank):
    job = Job([8, 8], layout="rank", capacity=16)
    y, _ = job.combine_arguments(rank)
    with rank.exchange(direct_bytes=y.nbytes) as ex:
        route = ex.dispatch(*job.arguments(rank), **job.options).route
        in_window = ex.empty(y.shape).copy_(y)
        pending = ex.send_combine(in_window, route)
        if rank.index == 1:
            rank.delay(0.1)
        out = pending.receive()
        in_window.fill_(torch.nan)
        assert_bits(out, job.combined(rank, weighted=False))
