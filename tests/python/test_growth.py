"""An exchange that takes any shape."""

import os

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from dropin import replayable
from ranks import ONLY_ON_GPU, on_ranks
from reference import Job, assert_bits

WIDE = 100_000


def wide_job(ranks):
    return Job([2] * ranks, hidden=WIDE, topk=3)


@on_ranks(2)
def test_routes_pending_calls_and_graphs_outlive_growth(rank):
    small = Job([5, 3], capacity=16)
    arguments, (y, factors) = small.arguments(rank), small.combine_arguments(rank)
    want = small.combined(rank, weighted=True)
    with rank.exchange(grow=True, direct_bytes=1 << 20) as ex:

        def trip():
            return ex.combine(y, ex.dispatch(*arguments, capacity=16).route, factors)

        replay, first = replayable(rank, trip), ex.window_bytes
        route = ex.dispatch(*arguments, capacity=16).route
        pending = ex.send_combine(ex.empty(y.shape).copy_(y), route, factors)
        wide_job(2).round_trip(rank, ex)
        grown = ex.window_bytes
        assert grown > 2 * first

        assert_bits(pending.receive(), want)
        assert_bits(ex.combine(y, route, factors), want)
        # An eager call meets the other rank's graph.
        assert_bits(replay() if rank.index == 0 else trip(), want)
        wide_job(2).round_trip(rank, ex)
        assert ex.window_bytes == grown


@on_ranks(2)
def test_an_old_route_takes_wider_rows(rank):
    x, ids, _ = Job([2, 3]).arguments(rank)
    wide = x[:, :1].expand(-1, WIDE).contiguous()
    with rank.exchange(grow=True) as ex:
        got = ex.dispatch(x, ids)
        out = ex.combine(got.x[:, :1].expand(-1, WIDE), got.route)
        assert_bits(out, ex.combine(got.x, got.route)[:, :1].expand(-1, WIDE))
        assert_bits(ex.dispatch(wide, route=got.route).x, got.x[:, :1].expand(-1, WIDE))


@on_ranks(3)
def test_all_windows_are_released_and_regrouped(rank):
    jobs = Job([4, 2, 3]), wide_job(3)
    with rank.exchange(grow=True) as ex:
        for change in (lambda: None, lambda: (ex.release(), ex.resume()), lambda: ex.exclude([])):
            change()
            for job in jobs:
                job.round_trip(rank, ex)
        ex.synchronize()
        dist.barrier()


@on_ranks(3, across=False)
def test_a_grown_exchange_names_a_silent_rank_and_then_cannot_grow(rank):
    small = Job([4, 2, 3])
    with rank.exchange(grow=True, timeout=2) as ex:
        wide_job(3).round_trip(rank, ex)
        if rank.index != 2:
            with pytest.raises(ferry_ep.PeerError) as raised:
                ex.dispatch(*small.arguments(rank))
            assert raised.value.ranks == [2]
            ex.exclude([2])
            x, ids, _ = small.arguments(rank)
            with pytest.raises(ferry_ep.Error, match="needs a larger window, which takes all ranks"):
                ex.dispatch(x.new_zeros(len(x), 1 << 23), ids)
        dist.barrier()


def dispatch_ones(rank, ex, hidden):
    x, ids = torch.ones(1, hidden, device=rank.device), torch.tensor([[0, 3]], device=rank.device)
    return ex.dispatch(x, ids).x


@on_ranks(2)
def test_fp32_rows_of_the_constructors_shape_need_no_growth(rank):
    with rank.exchange(hidden=128, max_tokens=8, grow=True) as ex:
        first = ex.window_bytes
        assert dispatch_ones(rank, ex, 128).eq(1).all()
        assert ex.window_bytes == first


@pytest.mark.parametrize("provider", ["tcp"])
@on_ranks(2)
def test_a_shape_that_the_first_messages_hold_needs_no_growth(rank):
    with rank.exchange(num_experts=64, grow=True, window_bytes=64 << 20) as ex:
        first = ex.window_bytes
        x, ids = (
            torch.ones(3, 8192, device=rank.device),
            torch.arange(0, 64, 2, device=rank.device).repeat(3, 1),
        )
        got = ex.dispatch(x, ids)
        assert ex.combine(got.x, got.route, torch.ones_like(ids).float(), round_once=True).eq(32).all()
        assert ex.window_bytes == first


@on_ranks(2)
def test_ranks_never_grow_for_different_shapes(rank):
    with rank.exchange(grow=True) as ex:
        first = ex.window_bytes
        for _ in range(3):
            with pytest.raises(
                ferry_ep.Error, match="the width of x is 100000 on rank 0 and 200000 on rank 1"
            ):
                dispatch_ones(rank, ex, WIDE * (rank.index + 1))
        assert ex.window_bytes == first
        Job([4, 2]).round_trip(rank, ex)
        wide_job(2).round_trip(rank, ex)


@pytest.mark.parametrize("provider", [None, "tcp"])
@on_ranks(3)
def test_a_rank_that_alone_wants_to_grow_has_made_a_different_call(rank):
    with rank.exchange(grow=True, auto_exclude=True, timeout=8) as ex:
        dispatch_ones(rank, ex, 256)
        both = "made a different call: .* the width of x is 512 on rank [01] and 100000 on rank 2"
        with pytest.raises(ferry_ep.Error, match=both) as raised:
            dispatch_ones(rank, ex, WIDE if rank.index == 2 else 512)
        assert not isinstance(raised.value, ferry_ep.PeerError)
        assert ex.excluded == []
        ex.step = 0
        ex.exclude([])
        wide_job(3).round_trip(rank, ex)


@on_ranks(2, across=False)
def test_a_rank_that_gave_up_growing_and_makes_no_call_is_named_with_its_shape(rank):
    with rank.exchange(grow=True, timeout=1) as ex:
        cause = ["rank 1 asked for a larger window for x of 100000 columns", "rank 0 did not ask for one"]
        for turn in (1, 0):
            if rank.index == turn:
                with pytest.raises(ferry_ep.Error, match=cause[rank.index]):
                    dispatch_ones(rank, ex, WIDE if rank.index else 512)
            dist.barrier()
        ex.exclude([])
        wide_job(2).round_trip(rank, ex)


@on_ranks(2, across=False)
def test_growth_can_be_tried_again_after_a_late_rank(rank):
    with rank.exchange(grow=True, timeout=2) as ex:
        if rank.index == 0:
            with pytest.raises(ferry_ep.Error, match="rank 1 did not ask for one within the timeout of 2 s"):
                dispatch_ones(rank, ex, WIDE)
        dist.barrier()
        wide_job(2).round_trip(rank, ex)


@on_ranks(3, fresh=True, across=False)
def test_growth_names_a_dead_rank(rank):
    with rank.exchange(grow=True, auto_exclude=True) as ex:
        dist.barrier()
        if rank.index == 2:
            os._exit(0)
        with pytest.raises(ferry_ep.PeerError, match="rank 2 closed or died") as raised:
            dispatch_ones(rank, ex, WIDE)
        assert raised.value.ranks == ex.excluded == [2]
        assert dispatch_ones(rank, ex, 512).eq(1).all()


@ONLY_ON_GPU
@on_ranks(1)
def test_it_cannot_grow_in_a_capture(rank):
    x, ids, _ = wide_job(1).arguments(rank)
    with (
        rank.exchange(grow=True) as ex,
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(ferry_ep.Error, match="make the call once before the capture"),
    ):
        ex.dispatch(x, ids, capacity=8)
