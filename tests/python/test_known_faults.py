"""Faults that users of other libraries met on one node. Each test asks for the right result."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from formats import FP8
from ranks import on_ranks
from reference import Job


def two_experts_each(rank, tokens):
    """Tokens and ids for which identity experts give twice the tokens."""
    x = torch.randn(tokens, 512, device=rank.device).bfloat16()
    return x, torch.tensor([[0, 3]], device=rank.device).repeat(tokens, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("options", [{}, {"layout": "rank"}, {"capacity": 16}], ids=str)
@on_ranks(2)
def test_idle_rank_still_serves_its_experts(rank, options, dtype):
    with rank.exchange() as ex:
        for tokens in ([0, 4], [0, 0], [4, 4]):
            Job(tokens, dtype=dtype, **options).round_trip(rank, ex)


@on_ranks(2)
def test_one_rank_outgrows_the_window(rank):
    with rank.exchange(max_tokens=512) as ex:
        window = ex.window_bytes
        for tokens in ([8, 12], [8, 600], [8, 6000]):
            Job(tokens).round_trip(rank, ex)
        assert ex.window_bytes == window


@pytest.mark.parametrize("tokens", [1, 5, 6, 4095])
@on_ranks(2)
def test_any_token_count(rank, tokens):
    with rank.exchange(max_tokens=4096) as ex:
        Job([tokens, tokens]).round_trip(rank, ex)


@pytest.mark.parametrize("capacity", [None, 2048])
@on_ranks(2)
def test_deterministic_mode_fills_outputs_before_they_are_written(rank, capacity):
    x, ids = two_experts_each(rank, 1024)
    wrong = torch.zeros((), dtype=torch.int64, device=rank.device)
    torch.use_deterministic_algorithms(True)
    try:
        with rank.exchange(max_tokens=1024) as ex:
            for trip in range(200):
                if trip % 40 == 0:
                    rank.delay(0.05)
                got = ex.dispatch(x, ids, capacity=capacity)
                wrong += (ex.combine(got.x, got.route) != 2 * x).sum()
    finally:
        torch.use_deterministic_algorithms(False)
    assert wrong == 0


@on_ranks(2)
def test_queued_work_outlives_a_dropped_route(rank):
    x, ids = two_experts_each(rank, 4)
    with rank.exchange() as ex:
        got = ex.dispatch(x, ids)
        ex.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if rank.on_gpu else contextlib.nullcontext():
            rank.delay(0.2)
            out = ex.combine(ex.dispatch(x.requires_grad_(), route=got.route).x, got.route)
            (gradient,) = torch.autograd.grad(out, x, torch.ones_like(out))
        del got, out
        scribbles = [
            torch.full((size,), -1, dtype=torch.int32, device=rank.device) for size in range(1, 400, 4)
        ]
        scribbles += [torch.full((4,), -1, pin_memory=rank.on_gpu) for _ in range(100)]
        ex.synchronize()
    assert (gradient == 2).all()


@on_ranks(4)
def test_many_rounds_to_one_rank_stay_exact(rank):
    ids = torch.arange(8, device=rank.device).repeat(1024, 1)
    ones = torch.ones(1024, 8, device=rank.device)
    wrong = torch.zeros((), dtype=torch.int64, device=rank.device)
    x = torch.randint(0, 2, (1024, 7168), device=rank.device).bfloat16()
    with rank.exchange(256, 7168, 8, 1024) as ex:
        # The fault was a missing GPU fence. A round takes a CPU, or a socket, a hundred times as long.
        for _ in range(1024 if rank.on_gpu and rank.provider is None else 8):
            x = x.roll(1, 0)
            got = ex.dispatch(x, ids, ones)
            wrong += (ex.combine(got.x, got.route, got.weights) != 8 * x).sum()
    assert wrong == 0


@on_ranks(2)
def test_an_event_on_any_stream_means_the_rows_have_landed(rank):
    x, ids = two_experts_each(rank, 4)
    streams = (
        [torch.cuda.ExternalStream(torch.cuda.Stream().cuda_stream) for _ in range(2)]
        if rank.on_gpu
        else None
    )
    inputs = [x * (trip % 7) for trip in range(1000)]
    outputs = []
    with rank.exchange() as ex:
        if streams:
            torch.cuda.synchronize()
        for trip, tokens in enumerate(inputs):
            with torch.cuda.stream(streams[trip % 2]) if streams else contextlib.nullcontext():
                got = ex.dispatch(tokens, ids, capacity=8)
                out = ex.combine(got.x, got.route)
            if streams:
                torch.cuda.current_stream().wait_event(streams[trip % 2].record_event())
            outputs.append((out, out.clone()))
        assert torch.equal(torch.stack([copy for _, copy in outputs]), 2 * torch.stack(inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("hidden", [1536, 2880, 3072, 6144])
@on_ranks(2)
def test_any_hidden_size(rank, hidden, dtype):
    with rank.exchange(hidden=hidden) as ex:
        Job([4, 4], hidden=hidden, dtype=dtype).round_trip(rank, ex)


@pytest.mark.parametrize("topk", [1, 10, 12, 16, 32, 33, 64])
@on_ranks(2)
def test_any_topk(rank, topk):
    with rank.exchange(64, topk=topk) as ex:
        for layout in ("expert", "rank"):
            Job([4, 4], 64, topk=topk, layout=layout).round_trip(rank, ex)


@on_ranks(2, fresh=True, across=False)
def test_one_node_needs_no_network_stack(rank):
    before = set(Path("/proc/self/maps").read_text().split())
    with rank.exchange(16, 1024, 2, 128) as ex:
        Job([128, 128], 16, 1024).round_trip(rank, ex)
        assert ex.stats()["net_bytes_sent"] == 0
        loaded = set(Path("/proc/self/maps").read_text().split()) - before
    assert not [
        name for name in loaded if any(part in name for part in ("verbs", "fabric", "nvshmem", "nccl"))
    ]


@on_ranks(2)
def test_batch_above_max_tokens(rank):
    with rank.exchange(max_tokens=128) as ex:
        for tokens in ([129, 1], [4, 4]):
            Job(tokens).round_trip(rank, ex)


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16e9, reason="needs 16 GB of memory"
)
@on_ranks(2, fresh=True, across=False)
def test_offsets_beyond_32_bits(rank):
    tokens, hidden = 131_080, 8192

    def rows(source):
        """Each token's index as two digits, all along its row."""
        index = torch.arange(tokens, device=rank.device) + source * tokens
        digits = torch.stack([index // 2048, index % 2048] * 2, 1).half()
        # Wide words are far quicker to copy and to compare.
        return digits.view(torch.int64).expand(-1, hidden // 4)

    def matches(got, source):
        return torch.equal(got.view(torch.int64), rows(source))

    with rank.exchange(hidden=hidden, topk=1, max_tokens=1024, timeout=120) as ex:
        ids = torch.zeros(tokens, 1, device=rank.device).long()
        got = ex.dispatch(rows(rank.index).contiguous().view(torch.half), ids)
        assert len(got.x) == (2 * tokens if rank.index == 0 else 0)
        assert rank.index == 1 or (matches(got.x[:tokens], 0) and matches(got.x[tokens:], 1))
        assert matches(ex.combine(got.x, got.route), rank.index)


@on_ranks(16, fresh=True, across=False)
def test_redundant_experts_need_no_more_memory(rank):
    promised = ferry_ep.window_bytes_for(16, 448, 7168, 8, 2048)
    # Four slots of at most 30 MB for small batches, which also hold this one in two laps.
    assert promised < 126e6
    assert promised < 1.01 * ferry_ep.window_bytes_for(16, 256, 7168, 8, 2048)
    assert ferry_ep.window_bytes_for(16, 448, 7168, 8, 2**24) > 2**38
    with rank.exchange(448, 7168, 8, 2048, timeout=60) as ex:
        assert promised <= ex.window_bytes <= promised + (2 << 20)
        Job([3] * 16, 448, 7168, 8).round_trip(rank, ex)
        dist.barrier()
