"""Bad arguments, and peers that fail."""

import atexit
import os
import pickle

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from formats import FP8
from ranks import ONLY_ON_GPU, PATIENCE, on_ranks
from reference import Job


@on_ranks(2)
def test_bad_constructor_arguments(rank):
    cases = [
        ({"topk": 65}, "topk is 65; use a value from 1 to 64"),
        ({"num_experts": 8193}, "num_experts is 8193; use a value from 1 to 8192"),
        ({"hidden": 0}, "hidden is 0"),
        ({"hidden": 1.5}, "hidden is 1.5; pass an integer"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"max_tokens": 2**70}, f"max_tokens is {2**70}"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": -1}, "device is -1"),
        ({"auto_exclude": "false"}, "auto_exclude is 'false'; pass True or False"),
        ({"num_sms": 0}, "num_sms is 0"),
        ({"timeout": -1}, "timeout is -1"),
        ({"timeout": "soon"}, "timeout is 'soon'"),
        ({"direct_bytes": -1}, "direct_bytes is -1"),
        ({"transport": "pigeon"}, 'transport is "pigeon"; use "auto", "libfabric"'),
        ({"transport": None}, "transport is None"),
        ({"ranks_per_node": 0}, "ranks_per_node is 0; use 1 or more"),
        ({"group": "world"}, "group is 'world'"),
    ]
    # On one rank only: had it communicated, the next set-up would be out of step.
    for arguments, message in cases if rank.index == 0 else []:
        with pytest.raises(ValueError, match=message):
            rank.exchange(**arguments)
    with rank.exchange() as ex:
        Job([4, 4]).round_trip(rank, ex)


@on_ranks(2)
def test_bad_call_arguments_lose_nothing(rank):
    job = Job([4, 4])
    x, ids, weights = job.arguments(rank)
    with rank.exchange() as ex, rank.exchange() as other:
        got, foreign = ex.dispatch(x, ids, weights), other.dispatch(x, ids)
        masked = ex.dispatch(x, ids, weights, layout="masked", capacity=8)
        by_rank = ex.dispatch(x, ids, layout="rank")
        by_map = ex.dispatch(x, ids.new_ones(4, 4, dtype=torch.bool))
        ready = torch.ones(2, dtype=torch.int32, device=rank.device)
        cases = [
            (lambda: ex.dispatch(x[:, :100], ids), r"x has shape \[4, 100\]; pass .* \[any, 512\]"),
            (lambda: ex.dispatch(x.tolist(), ids), "x is a list|x has 4 parts"),
            (lambda: ex.dispatch(x.double(), ids), "x has dtype torch.float64"),
            (lambda: ex.dispatch(x.to("meta"), ids), "x is on meta"),
            (lambda: ex.dispatch((x.to(FP8), weights[:3]), ids), r"scales has shape \[3, 2\]"),
            (lambda: ex.dispatch(x), "topk_idx is None"),
            (lambda: ex.dispatch(x, ids[:3]), r"topk_idx has shape \[3, 2\]"),
            (lambda: ex.dispatch(x, ids >= 0), r"\[tokens, num_experts\] = \[4, 4\]"),
            (lambda: ex.dispatch(x, ids.short()), "topk_idx has dtype torch.int16"),
            (
                lambda: ex.dispatch(x, torch.full_like(ids, 4)),
                r"topk_idx\[\d, \d\] is 4; use an expert from 0 to 3",
            ),
            (lambda: ex.dispatch(x, ids, weights.half()), "topk_weights has dtype torch.float16"),
            (lambda: ex.dispatch(x, ids, layout="token"), "layout is 'token'"),
            (lambda: ex.dispatch(x, ids, align=0), "align is 0"),
            (lambda: ex.dispatch(x, ids, capacity=-1), "capacity is -1"),
            (lambda: ex.dispatch(x, ids, capacity=2**30 + 1), "capacity is 1073741825; .* to 1073741824"),
            (lambda: ex.dispatch(x, ids, route=got.route), "topk_idx was passed with route"),
            (lambda: ex.dispatch(x, route=got.route, layout="rank"), "the route was made for 'expert'"),
            (
                lambda: ex.dispatch(x[:3], route=got.route),
                "x has 3 tokens; the route was made for 4. Pass as many",
            ),
            (lambda: ex.dispatch(x.to_sparse(), ids), r"x has layout torch.sparse_coo; .*x.to_dense\(\)"),
            (
                lambda: ex.combine(by_map.x, by_map.route, round_once=True),
                "round_once is True, but .* bool map",
            ),
            (lambda: ferry_ep.Recovery(None), "exchange is None; pass an Exchange"),
            (lambda: ex.combine(got.x, got), "route is a Dispatched"),
            (lambda: ex.combine(foreign.x, foreign.route), "another exchange"),
            (lambda: ex.combine(got.x[1:], got.route), "y has shape"),
            (
                lambda: ex.combine(got.x.to(FP8), got.route),
                "y has dtype torch.float8_e4m3fn; pass torch.bfloat16",
            ),
            (lambda: ex.combine(got.x, got.route, weights), "one factor per row of y"),
            (lambda: ex.dispatch(x, ids, layout="masked"), "the masked layout needs it"),
            (lambda: ex.dispatch(x, ids, layout="masked", capacity=2**30), "capacity is 1073741824"),
            (lambda: ex.dispatch(x, ids, quantize="fp6"), "quantize is 'fp6'; use .*\"nvfp4\""),
            (lambda: ex.dispatch(x.to(FP8), ids, quantize="fp8"), "but x has a 1-byte type already"),
            (lambda: ex.dispatch((x, weights), ids, quantize="fp8"), "but x has scales already"),
            (lambda: ex.dispatch(x, ids, global_scale=weights[0, 0]), "global_scale is set, but"),
            (lambda: ex.dispatch(x, ids, quantize="nvfp4", global_scale=2.0), "global_scale is a float"),
            (lambda: ex.dispatch(x, ids, quantize="nvfp4", global_scale=weights), "global_scale has shape"),
            (lambda: ex.dispatch(x, ids, quantize="nvfp4", global_scale=x[0, 0]), "global_scale has dtype"),
            (lambda: ex.dispatch(x, ids, quantize="fp8", scale_layout=None), "scale_layout is None"),
            (lambda: ex.dispatch(x, ids, scale_layout="column"), "scale_layout"),
            (lambda: ex.dispatch(x, ids, quantize="fp8", scale_layout="packed"), "scale_layout"),
            (lambda: ex.dispatch(x, ids, quantize="fp8_pow2", scale_layout="tiled"), "scale_layout"),
            (lambda: ex.dispatch(x, ids, quantize="nvfp4", scale_layout="packed"), "scale_layout"),
            (lambda: ex.dispatch((x, x[:, :3]), ids, scale_layout="column"), "scale_layout"),
            (lambda: ex.send_dispatch(x, ids, num_sms=0), "num_sms is 0"),
            (lambda: ex.send_dispatch(x, ids, capacity=-1), "capacity is -1"),
            (lambda: ex.send_combine(got.x[1:], got.route), "y has shape"),
            (lambda: ex.combine(masked.x.flatten(0, 1), masked.route), r"= \[2, 8, 512\]"),
            (lambda: ex.combine(masked.x, masked.route, masked.weights.flatten()), "weights has shape"),
            (lambda: ex.combine(got.x, got.route, ready=ready[:1]), r"ready has shape \[1\]"),
            (lambda: ex.combine(got.x, got.route, ready=ready.long()), "ready has dtype torch.int64"),
            (lambda: ex.combine(got.x, got.route, ready=ready[:1].expand(2)), "ready has stride 0"),
            (lambda: ex.combine(got.x.T.contiguous().T, got.route, ready=ready), "y has strides"),
            (lambda: ex.combine(by_rank.x, by_rank.route, ready=ready), "ready is set, but .* rank layout"),
            (
                lambda: ex.combine(got.x, got.route, ready=ready, ready_value=2**32),
                "ready_value is 4294967296",
            ),
            (lambda: ex.combine(got.x, got.route, rank_partials="yes"), "rank_partials is 'yes'"),
            (lambda: ex.combine(got.x, got.route, num_sms=1.5), "num_sms is 1.5"),
            (lambda: ex.empty((4, 512)), "direct_bytes is 0"),
            (lambda: ex.empty((-1, 512)), r"shape is \[-1, 512\]"),
        ]
        for call, message in cases if rank.index == 0 else []:
            with pytest.raises(ValueError, match=message):
                call()
        job.round_trip(rank, ex)


@on_ranks(1)
def test_bad_id_is_reported_without_a_host_wait(rank):
    job = Job([4], capacity=8)
    x, ids, weights = job.arguments(rank)
    ids[2, 1] = 10**6
    with rank.exchange() as ex:
        if rank.on_gpu:
            got = ex.dispatch(x, ids, weights, capacity=8)
            with pytest.raises(ferry_ep.Error, match=r"earlier dispatch, topk_idx\[2, 1\] is 1000000"):
                ex.synchronize()
            assert got.counts.sum() == ((ids >= 0) & (ids < 4)).sum()
        else:
            with pytest.raises(ValueError, match=r"topk_idx\[2, 1\] is 1000000"):
                ex.dispatch(x, ids, weights, capacity=8)
        job.round_trip(rank, ex)


@on_ranks(3)
def test_silent_peer_is_named(rank):
    job = Job([4, 4, 4])
    with rank.exchange(timeout=0.5) as ex:
        if rank.index != 1:
            with pytest.raises(ferry_ep.PeerError, match="rank 1 did not answer") as raised:
                ex.dispatch(*job.arguments(rank))
            assert pickle.loads(pickle.dumps(raised.value)).ranks == [1]
        dist.barrier()
    with rank.exchange() as ex:
        job.round_trip(rank, ex)


@on_ranks(2, fresh=True)
def test_peer_that_exited_is_named_by_close_at_the_latest(rank):
    ex = rank.exchange(timeout=2)
    got = ex.dispatch(*Job([4, 4]).arguments(rank))
    ex.synchronize()
    if rank.index == 1:
        os._exit(0)
    with pytest.raises(ferry_ep.PeerError) as raised, ex:
        ex.combine(got.x, got.route)
    assert raised.value.ranks == [1]


@on_ranks(2, fresh=True, across=False)
def test_a_process_that_exits_without_closing_ends_the_peers_wait(rank):
    ex = rank.exchange(timeout=2 * PATIENCE)
    if rank.index == 1:
        atexit._run_exitfuncs()  # A child of multiprocessing would skip them.
        os._exit(0)
    with pytest.raises(ferry_ep.PeerError, match="rank 1 has exited"), ex:
        ex.dispatch(*Job([4, 4]).arguments(rank))


@on_ranks(2)
def test_set_up_fails_alike_on_all_ranks(rank):
    with pytest.raises(ferry_ep.Error, match=r"rank 1 and rank 0 disagree on hidden \(513 and 512\)"):
        rank.exchange(hidden=512 + rank.index)
    with pytest.raises(ferry_ep.Error, match=r"set-up failed on rank 1: .*direct_bytes"):
        rank.exchange(direct_bytes=rank.index << 44)
    with pytest.raises(ferry_ep.Error, match='set-up failed on rank 0: device is "cuda'):
        rank.exchange(device="cuda:100")
    with pytest.raises(ferry_ep.Error, match=r"(?i)disagree on auto_exclude \(true and false\)"):
        rank.exchange(auto_exclude=rank.index == 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRY_CUDA_WINDOW", ["vmm", "ipc"][rank.index])
        with pytest.raises(ferry_ep.Error, match=r"disagree on FERRY_CUDA_WINDOW \(ipc and vmm\)"):
            rank.exchange()
        patch.setenv("FERRY_CPU_ISA", "sse")
        with pytest.raises(ferry_ep.Error, match='FERRY_CPU_ISA is "sse"'):
            rank.exchange()
    if rank.on_gpu:
        with pytest.raises(ferry_ep.Error, match=r"num_sms is 1000, .* use at most"):
            rank.exchange(num_sms=1000)


@ONLY_ON_GPU
@on_ranks(2)
def test_a_rank_that_is_ahead_does_not_wait_for_one_that_an_overflow_has_stopped(rank):
    x = torch.ones(8, 512, dtype=torch.bfloat16, device=rank.device)
    ids = torch.zeros(8, 2, dtype=torch.int64, device=rank.device)

    def layer(capacity):
        got = ex.dispatch(x, ids, capacity=capacity)
        return ex.combine(got.x, got.route)

    with torch.no_grad(), rank.exchange(timeout=2 * PATIENCE) as ex:
        ex.step = 0
        # CUDA loads a kernel at its first use, and that waits for the calls in progress.
        assert not layer(32).isnan().all()
        rank.delay(0.3)
        layer(4)
        if rank.index == 1:
            # Its host is ahead, and so queues a layer that rank 0 never will.
            assert layer(32).isnan().all()
        cause = ["capacity is 4", "rank 0 has stopped after this error: capacity is 4"][rank.index]
        with pytest.raises(ferry_ep.Error, match=cause) as caught:
            ex.synchronize()
        assert not isinstance(caught.value, ferry_ep.PeerError)
        dist.barrier()
        if rank.provider not in ("gin", "nvshmem"):  # They cannot regroup.
            ex.exclude([])
            assert torch.equal(layer(32), 2 * x)


@on_ranks(2, across=False)
def test_an_exception_that_closes_an_exchange_ends_the_peers_wait(rank):
    x, ids, _ = Job([4, 4]).arguments(rank)
    if rank.index == 1:
        ids[2, 1] = 77
    kind, message = [
        (ferry_ep.PeerError, r"rank 1 has closed its exchange after this error: topk_idx\[2, 1\] is 77"),
        (ValueError, "is 77"),
    ][rank.index]
    with pytest.raises(kind, match=message) as caught, rank.exchange(timeout=2 * PATIENCE) as ex:
        ex.dispatch(x, ids)
    # The traceback, which holds the exchange, lives until the peer has raised.
    dist.barrier()
    assert rank.index == 1 or caught.value.ranks == [1]
