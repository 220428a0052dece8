"""The Python API on real processes, against the reference."""

import os
import random
import time

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from formats import FP8
from ranks import ONLY_ON_GPU, on_ranks
from reference import Job, assert_bits

LAYOUTS = pytest.mark.parametrize("layout", ["expert", "rank"])


def random_round_trips(rank, seed, trips=4):
    draw = random.Random(seed)
    experts, topk = draw.randint(1, 40), draw.randint(1, 10)
    hidden = draw.choice([draw.randint(1, 99), 8 * draw.randint(1, 300)])
    with rank.exchange(experts, hidden, topk, draw.choice([1, 64]), direct_bytes=64 << 20) as ex:
        for trip in range(trips):
            options = {"layout": draw.choice(["expert", "rank"])}
            if options["layout"] == "expert":
                options["align"] = draw.choice([1, 1, 3, 16])
            if draw.random() < 0.3:
                options["capacity"] = draw.randint(0, 300)
            tokens = [draw.choice([0, draw.randint(1, 150), draw.randint(1, 150)]) for _ in range(rank.size)]
            dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32, FP8, torch.int8])
            job = Job(
                tokens, experts, hidden, topk, dtype, seed * 100 + trip, as_map=draw.random() < 0.3, **options
            )
            direct = [draw.random() < 0.5 for _ in range(rank.size)][rank.index]
            with torch.set_grad_enabled(draw.random() < 0.5):
                got = job.round_trip(rank, ex, weighted=draw.random() < 0.7, direct=direct)
                # These two transports refuse it.
                if trip == seed % trips and rank.provider not in ("gin", "nvshmem"):
                    job.check_combine(rank, ex, got.route, direct=direct, quantize="fp8")


@pytest.mark.parametrize("seed", range(3))
@on_ranks(1)
def test_random_on_one_rank(rank, seed):
    random_round_trips(rank, seed)


@pytest.mark.parametrize("seed", range(10, 18))
@on_ranks(3)
def test_random_on_three_ranks(rank, seed):
    random_round_trips(rank, seed)


@on_ranks(3)
def test_subgroup(rank):
    group = dist.new_group([0, 2])
    if rank.index == 1:
        with pytest.raises(ValueError, match="group that this rank belongs to"):
            rank.exchange(group=group)
        return
    member = type(rank)(rank.index // 2, 2, rank.device, rank.provider)
    with member.exchange(group=group) as ex:
        assert ex.local_experts == range(2 * member.index, 2 * member.index + 2)
        Job([4, 9]).round_trip(member, ex)


@pytest.mark.parametrize("kind", ["vmm", "ipc"])
@on_ranks(2)
def test_each_kind_of_window(rank, kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRY_CUDA_WINDOW", kind)
        patch.setenv("FERRY_CPU_ISA", {"vmm": "avx2", "ipc": "portable"}[kind])
        ex = rank.exchange(direct_bytes=1 << 20)
    with ex:
        for direct in (False, True):
            Job([30, 50]).round_trip(rank, ex, direct=direct)


@LAYOUTS
@on_ranks(2)
def test_routes_are_reusable_in_any_order(rank, layout):
    with rank.exchange() as ex:
        jobs = [Job([5 + 20 * seed, 7], seed=seed, layout=layout) for seed in range(3)]
        routes = []
        for job in jobs:
            x, ids, _ = job.arguments(rank, torch.int32)
            got = ex.dispatch(x, ids, layout=layout)
            assert got.weights is None
            assert layout == "expert" or got.topk_idx.dtype == torch.int32
            routes.append(got.route)
            ids.fill_(-1)  # The route must not depend on the caller's tensor.
        for index in (1, 0, 2, 0):
            job, route = jobs[index], routes[index]
            x, _, weights = job.arguments(rank)
            job.check_dispatch(rank, ex.dispatch(x, topk_weights=weights, route=route))
            job.check_combine(rank, ex, route)
            as_float = job.gather(rank.index, [batch.x.float() for batch in job.batches])
            assert_bits(ex.dispatch(x.float(), route=route).x, as_float)


@pytest.mark.parametrize("spacing", ["offset", "row gap", "odd gap", "transposed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@on_ranks(2)
def test_strided_and_misaligned_inputs(rank, spacing, dtype):
    def spaced(dense):
        rows, columns = dense.shape
        offset, strides = {
            "offset": (1, (columns, 1)),
            "row gap": (0, (columns + 16, 1)),
            "odd gap": (3, (columns + 1, 1)),
            "transposed": (0, (1, rows)),
        }[spacing]
        return (
            dense.new_empty(rows * (columns + 16) + 3).as_strided(dense.shape, strides, offset).copy_(dense)
        )

    job = Job([9, 40], dtype=dtype)
    x, ids, weights = job.arguments(rank)
    with rank.exchange() as ex:
        got = ex.dispatch(tuple(map(spaced, x)) if dtype is FP8 else spaced(x), spaced(ids), spaced(weights))
        job.check_dispatch(rank, got)
        y, factors = (tensor.to(rank.device) for tensor in job.outputs(rank.index))
        out = ex.combine(spaced(y), got.route, spaced(factors[:, None])[:, 0])
        assert_bits(out, job.combined(rank, weighted=True))


@on_ranks(2)
def test_two_values_a_byte(rank):
    job = Job([4, 6], hidden=256, dtype=torch.uint8)
    with rank.exchange(hidden=512) as ex:
        job.check_dispatch(rank, ex.dispatch(*job.arguments(rank)))


@on_ranks(2)
def test_only_an_unsized_dispatch_waits_on_the_host(rank):
    x, ids, weights = Job([4, 4]).arguments(rank)
    with rank.exchange() as ex:

        def without_waiting(route):
            got = ex.dispatch(x, ids, weights, capacity=16)
            ex.combine(got.x, got.route, got.weights)
            ex.combine(ex.dispatch(x, route=route).x, route)

        route = ex.dispatch(x, ids).route
        without_waiting(route)
        if rank.on_gpu:
            rank.delay(0.5)
            delayed = torch.cuda.current_stream().record_event()
            without_waiting(route)
            assert not delayed.query()
        assert ex.stats()["host_waits"] == 1


@pytest.mark.parametrize("direct", [False, True])
@LAYOUTS
@on_ranks(3, across=False)
def test_link_bytes(rank, layout, direct):
    job = Job([200] * 3, experts=12, hidden=4096, topk=4, layout=layout)
    with rank.exchange(12, 4096, 4, 200, direct_bytes=16 << 20, num_sms=2) as ex:
        got = ex.dispatch(*job.arguments(rank), layout=layout)
        dispatched = ex.stats()["link_bytes"]
        job.check_combine(rank, ex, got.route, direct=direct)
        combined = ex.stats()["link_bytes"] - dispatched

    def remote_rows(source, holder, per_choice=False):
        hits = job.batches[source].ids // 4 == holder
        return 0 if source == holder else int((hits if per_choice else hits.any(1)).sum())

    gathered = sum(remote_rows(source, rank.index) for source in range(3)) * 8192
    read = sum(remote_rows(rank.index, holder, layout == "expert") for holder in range(3)) * 8192
    assert gathered <= dispatched <= 1.02 * gathered
    assert 1 <= combined / (read if direct else gathered) <= 1.02


@on_ranks(1)
def test_large_outputs_are_reused_only_once_dropped(rank):
    x = torch.randn(700, 4096, device=rank.device).bfloat16().requires_grad_()
    ids = torch.zeros(700, 1, dtype=torch.int64, device=rank.device)
    with rank.exchange(hidden=4096, topk=1) as ex:
        kept, dropped = ex.dispatch(x, ids).x[1:], ex.dispatch(-x, ids).x.detach().data_ptr()
        doubled = ex.dispatch(x, ids).x.mul_(2)
    assert rank.on_gpu or doubled.data_ptr() == dropped
    assert torch.equal(kept, x[1:])
    assert torch.equal(doubled, 2 * x)


@on_ranks(1)
def test_direct_memory_is_reused_and_outlives_the_exchange(rank):
    with rank.exchange(direct_bytes=4096) as ex:
        first = ex.empty((2, 1024))
        assert (first.shape, first.dtype, first.device) == ((2, 1024), torch.bfloat16, rank.device)
        with pytest.raises(ValueError, match="direct_bytes is 4096 and 4096 are in use"):
            ex.empty(1, torch.float32)
        address = first.data_ptr()
        del first
        second = ex.empty(1024, torch.float32)
        assert second.data_ptr() == address
    assert second.fill_(1).sum() == 1024


@on_ranks(2, across=False)
def test_window_is_as_promised_and_leaves_nothing_behind(rank):
    def held():
        with open("/proc/self/maps") as maps:
            # A memfd has no name in any folder, so even a crash leaves nothing.
            return maps.read().count("/memfd:ferry-window"), len(os.listdir("/proc/self/fd"))

    rank.exchange().close()
    before = held()
    with rank.exchange() as ex:
        assert 0 <= ex.window_bytes - ferry_ep.window_bytes_for(2, 4, 512, 2, 16) <= 2 << 20
        assert held()[0] == before[0] + (0 if rank.on_gpu else 2)
    ex.close()
    assert held() == before
    with pytest.raises(ferry_ep.Error, match="closed"):
        ex.stats()


@on_ranks(2, fresh=True)
def test_rank_may_exit_straight_after_its_call(rank):
    job = Job([600, 600], hidden=4096)
    ex = rank.exchange(hidden=4096, max_tokens=600)
    got = ex.dispatch(*job.arguments(rank))
    if rank.index == 1:
        ex.close()
        os._exit(0)
    job.check_dispatch(rank, got)
    ex.close()


@on_ranks(2)
def test_waiting_rank_leaves_its_core(rank):
    x, ids, _ = Job([4, 4]).arguments(rank)
    with rank.exchange() as ex:
        ex.dispatch(x, ids)
        if rank.index == 1:
            time.sleep(1)
        before = time.thread_time()
        ex.dispatch(x, ids)
        assert time.thread_time() - before < 0.5


@ONLY_ON_GPU
@on_ranks(3)
def test_graph_replays_after_a_pause_and_up_to_the_close(rank):
    jobs = [Job([9, 9, 9], seed=seed, capacity=64) for seed in range(3)]
    inputs = jobs[0].arguments(rank)
    y, graph = torch.empty(64, 512, dtype=torch.bfloat16, device=rank.device), torch.cuda.CUDAGraph()
    outputs = []
    with torch.no_grad(), rank.exchange() as ex:
        with torch.cuda.graph(graph):
            out = ex.combine(y, ex.dispatch(*inputs, capacity=64).route)
        for job in jobs:
            news = (*job.arguments(rank), job.outputs(rank.index)[0])
            for tensor, new in zip((*inputs, y), news, strict=True):
                tensor.copy_(new)
            rank.delay(0.2)
            graph.replay()
            outputs.append(out.clone())
    for job, output in zip(jobs, outputs, strict=True):
        assert_bits(output, job.combined(rank, weighted=False))


@on_ranks(2)
def test_torch_modes(rank):
    job = Job([4, 7])
    arguments = job.arguments(rank)
    with torch.inference_mode(), torch.device(rank.device), rank.exchange() as ex:
        got = ex.dispatch(*arguments)
    job.check_dispatch(rank, got)
