"""The low-latency calls of `enable_shrink`: masks, and ranks that fall silent or die."""

import contextlib
import os
import random
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry_ep
from deep_ep import _sizes
from dropin import as_if_capturing, on_drop_in, replayable, world
from ferry_ep import _watched
from ranks import ONLY_ON_GPU, on_ranks
from reference import assert_bits
from test_deep_ep_handles import CpuGraph
from test_deep_ep_low_latency import check_handle, combine, decode, dispatch, low_latency_buffer, weighted

ONLY_ON_CPU = pytest.mark.parametrize("device", ["cpu"])


def shrinking(rank, timeout=1.5):
    with mock.patch.dict(os.environ, FERRY_TIMEOUT=str(timeout)):
        buffer = low_latency_buffer(rank, enable_shrink=True)
    dist.barrier()
    return buffer


def without(absent, tokens):
    work = decode([0 if index == absent else count for index, count in enumerate(tokens)])
    for batch, whole in zip(work.batches, decode(tokens).batches, strict=True):
        count = len(batch.x)
        batch.x, batch.weights = whole.x[:count], whole.weights[:count]
        batch.ids = whole.ids.where(whole.ids // 4 != absent, -1)[:count]
    work.place()
    return work


def masks_of(rank, buffer):
    status = torch.full((rank.size,), 9, dtype=torch.int32, device=rank.device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def check_round_trip(rank, buffer, given, expected, **how):
    rows, counts, handle, _, hook = dispatch(rank, buffer, given, **how)
    hook and hook()
    expected.check_rows(rank, rows)
    check_handle(rank, expected, counts, handle)
    out, _, hook = combine(rank, buffer, given, handle, expected.combine_arguments(rank)[0], **how)
    hook and hook()
    assert_bits(out, weighted(rank, expected))


class Layer:
    """Each rank's one expert multiplies by a factor. Token t has the value t + 1, and chooses them all."""

    def __init__(self, rank, buffer, tokens=4, ids=None, most=None):
        self.rank, self.buffer, self.most = rank, buffer, most
        self.ids = torch.tensor(ids or [list(range(rank.size))] * tokens, device=rank.device)
        self.x = torch.arange(1.0, len(self.ids) + 1, device=rank.device)[:, None].repeat(1, 128)

    def dispatch(self, hooked=False):
        x, ids = self.x.clone(), self.ids.clone()
        self.rows, _, self.handle, _, hook = self.buffer.low_latency_dispatch(
            x, ids, self.most or len(x), self.rank.size, use_fp8=False, return_recv_hook=hooked
        )
        x.zero_()
        return hook

    def combine(self, factor=1, hooked=False):
        y, weights = self.rows * factor, torch.ones_like(self.ids, dtype=torch.float32)
        self.out, _, hook = self.buffer.low_latency_combine(
            y, self.ids, weights, self.handle, return_recv_hook=hooked
        )
        y.zero_()
        return hook

    def sums(self):
        """The sum of the factors that each token met."""
        ratios = self.out / self.x
        assert torch.equal(ratios, ratios[:, :1].expand_as(ratios))
        return ratios[:, 0].tolist()

    def run(self, factor=1):
        self.dispatch()
        self.combine(factor)
        (total,) = set(self.sums())
        return total


@on_drop_in(3)
def test_masked_ranks_are_not_waited_for_and_can_return(rank):
    buffer, work = shrinking(rank, 20), decode([8, 6, 7])
    before = dispatch(rank, buffer, work)[2]
    buffer.low_latency_update_mask_buffer(0, True)
    buffer.low_latency_update_mask_buffer(1, True)
    buffer.low_latency_update_mask_buffer(0)
    assert masks_of(rank, buffer) == [0, 1, 0]
    batch = work.batches[rank.index]
    partial = work.sums(rank, "column", (), weights=batch.weights.where(batch.ids // 4 != 1, 0))
    assert torch.equal(combine(rank, buffer, work, before)[0].cpu(), partial)

    if rank.index == 1:
        _, counts, handle, _, hook = dispatch(rank, buffer, work, use_fp8=True, return_recv_hook=True)
        hook()
        assert not counts.any()
        assert not combine(rank, buffer, work, handle)[0].any()
    else:
        for how in ({}, {"return_recv_hook": True}):
            check_round_trip(rank, buffer, work, without(1, [8, 6, 7]), **how)
        assert torch.equal(combine(rank, buffer, work, before)[0].cpu(), partial)
    dist.barrier()

    buffer.low_latency_clean_mask_buffer()
    check_round_trip(rank, buffer, work, work)
    assert masks_of(rank, buffer) == [0, 0, 0]


@pytest.mark.parametrize("hooked", [False, True])
@on_drop_in(3)
def test_a_rank_that_falls_silent_before_a_combine_leaves_partial_sums(rank, hooked):
    buffer = shrinking(rank)
    layer = Layer(rank, buffer, ids=[[0, 1], [0, 2]])
    layer.dispatch()
    if rank.index == 2:
        dist.barrier()
    hook = layer.combine(hooked=hooked)
    hook and hook()
    # The late rank keeps only its own expert, as upstream's would.
    assert layer.sums() == ([0, 1] if rank.index == 2 else [2, 1])
    assert masks_of(rank, buffer) == ([1, 1, 0] if rank.index == 2 else [0, 0, 1])
    assert Layer(rank, buffer).run() == (1 if rank.index == 2 else 2)
    if rank.index != 2:
        dist.barrier()

    dist.barrier()
    buffer.low_latency_clean_mask_buffer()
    buffer.clean_low_latency_buffer(4, 128, 3)
    assert Layer(rank, buffer).run() == 3


@pytest.mark.parametrize("hooked", [False, True])
@on_drop_in(3)
def test_a_dispatch_that_waits_in_vain_brings_the_other_ranks_rows(rank, hooked):
    buffer, work = shrinking(rank), decode([8, 6, 7])
    if rank.index != 2:
        check_round_trip(rank, buffer, work, without(2, [8, 6, 7]), return_recv_hook=hooked)
    dist.barrier()


@pytest.mark.parametrize("first", [0, 2], ids=["in step", "a layer early"])
@on_drop_in(4)
def test_masks_need_not_be_set_in_step(rank, first):
    # A timeout that no run of the test could wait for.
    buffer = shrinking(rank, 1000 if first == 0 else 1.5)
    layer = Layer(rank, buffer)
    for index in range(0 if rank.index == 3 else 4):
        if index == (0 if rank.index == 0 else first):
            buffer.low_latency_update_mask_buffer(3, True)
        assert layer.run() == 3
    dist.barrier()


@on_drop_in(3)
def test_a_mask_on_one_rank_affects_only_its_tokens(rank):
    buffer = shrinking(rank, 20)
    layer = Layer(rank, buffer)
    for masked in (False, True, True, False):
        if rank.index == 0:
            buffer.low_latency_update_mask_buffer(2, masked)
        assert layer.run() == (2 if masked and rank.index == 0 else 3)
        assert masks_of(rank, buffer) == [0, 0, masked and rank.index == 0]


@on_drop_in(3, across=False)
def test_a_rank_returns_once_all_have_unmasked_it(rank):
    buffer = shrinking(rank, 20)
    layer = Layer(rank, buffer)
    buffer.low_latency_update_mask_buffer(2, True)
    assert layer.run() == (0 if rank.index == 2 else 2)
    if rank.index != 2:
        buffer.low_latency_update_mask_buffer(2, rank.index == 1)
        assert layer.run() == 2
        assert masks_of(rank, buffer) == [0, 0, 1]
    buffer.low_latency_clean_mask_buffer()
    assert layer.run(5) == 15


def graph_of(rank, buffer, layer, hooked):
    """Its replay gives the sums and the masks. On CPU the calls are made as if they were being captured."""
    status = torch.zeros(rank.size, dtype=torch.int32, device=rank.device)

    def queue():
        for half in (layer.dispatch, layer.combine):
            hook = half(hooked=hooked)
            hook and hook()
        buffer.low_latency_query_mask_buffer(status)
        return layer.out

    def on_cpu():
        with mock.patch.object(torch.cuda, "CUDAGraph", CpuGraph), as_if_capturing(rank):
            out = queue()
        if not hasattr(graph, "ferry_capture"):
            graph.capture_end()
        return out

    graph = CpuGraph()
    graph.run = on_cpu
    run = replayable(rank, queue) if rank.on_gpu else lambda: graph.replay()

    def replay():
        with mock.patch.object(_watched, "_WATCHED", set()):  # It may hold an earlier test's failed buffer.
            layer.out = run()
        (total,) = set(layer.sums())
        return total, status.tolist()

    return replay


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("eager", [False, True], ids=["only graphs", "other calls too"])
@pytest.mark.parametrize("provider", [None, "tcp"])
@on_drop_in(3)
def test_a_graph_gives_partial_sums_without_a_silent_rank(rank, hooked, eager):
    buffer = shrinking(rank, 1)
    layer = Layer(rank, buffer)
    assert layer.run() == 3
    replay = graph_of(rank, buffer, layer, hooked)
    dist.barrier()
    assert replay() == (3, [0, 0, 0])
    if rank.index == 2:
        dist.barrier()
    partial = (1, [1, 1, 0]) if rank.index == 2 else (2, [0, 0, 1])
    for _ in range(4):
        assert replay() == partial
    if eager:
        assert (layer.run(), masks_of(rank, buffer)) == partial
        assert replay() == partial
    if rank.index != 2:
        dist.barrier()

    dist.barrier()
    buffer.low_latency_clean_mask_buffer()
    assert layer.run() == 3
    assert replay() == (3, [0, 0, 0])


@pytest.mark.parametrize(
    ("provider", "while_masked", "afterwards"),
    [(None, "graph", "graph"), ("tcp", "graph", "graph"), (None, "eager", "graph"), (None, "eager", "eager")],
)
@on_drop_in(3)
def test_a_rank_that_was_idle_while_masked_returns_in_the_next_layer(rank, while_masked, afterwards):
    buffer = shrinking(rank, 20)
    layer = Layer(rank, buffer)
    runs = {"eager": lambda: (layer.run(), masks_of(rank, buffer))}
    if afterwards == "graph":
        runs["graph"] = graph_of(rank, buffer, layer, True)
    for cleans in (True, False):
        assert runs[afterwards]() == (3, [0, 0, 0])
        dist.barrier()
        if rank.index != 2:
            buffer.low_latency_update_mask_buffer(2, True)
            for _ in range(2):
                assert runs[while_masked]() == (2, [0, 0, 1])
        dist.barrier()
        for _ in range(2000 if rank.index == 2 else 0):  # Until its thread has read the others' message.
            if 2 in buffer.runtime.backend.native.skipped():
                break
            time.sleep(0.01)
        buffer.low_latency_clean_mask_buffer() if cleans else buffer.low_latency_update_mask_buffer(2)
    assert runs[afterwards]() == (3, [0, 0, 0])


@pytest.mark.parametrize("hinted", [True, False])
@on_drop_in(2, across=False)
def test_a_graph_skips_a_silent_rank_in_any_batch_that_deep_ep_takes(rank, hinted):
    tokens, hidden, experts = 400, 4096, 22
    size = 8 * experts * tokens * hidden  # About DeepEP's own figure.
    with mock.patch.dict(_sizes._new_batches, clear=True), mock.patch.dict(_sizes._last_batches, clear=True):
        if hinted:
            hint = deep_ep.Buffer.get_low_latency_rdma_size_hint
            size = max(hint(tokens, hidden, 2, experts), hint(8, 128, 2, experts))
        with mock.patch.dict(os.environ, FERRY_TIMEOUT="1.5"):
            buffer = deep_ep.Buffer(world(), 0, size, low_latency_mode=True, enable_shrink=True)
    ids = torch.arange(0, experts, 2, device=rank.device).repeat(tokens, 1)  # Six are rank 0's.
    x = torch.ones(tokens, hidden, dtype=torch.bfloat16, device=rank.device)

    def queue():
        rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, tokens, experts, use_fp8=False)
        return buffer.low_latency_combine(rows, ids, torch.ones_like(ids, dtype=torch.float32), handle)[0]

    replay = replayable(rank, queue)
    dist.barrier()
    if rank.index == 0:
        with as_if_capturing(rank):
            assert replay().eq(6).all()
    dist.barrier()


@ONLY_ON_GPU
@on_drop_in(2, across=False)
def test_a_replay_that_cannot_skip_is_raised_by_the_next_if_no_mask_is_ever_queried(rank):
    layer = Layer(rank, shrinking(rank), 1100)

    def queue():
        layer.dispatch()
        layer.combine()
        return layer.out

    replay = replayable(rank, queue)
    dist.barrier()
    if rank.index == 0:
        assert replay().isnan().all()
        with pytest.raises(ferry_ep.PeerError, match="rank 1 did not answer"):
            replay()
        assert torch.equal(replay(), layer.x)
    dist.barrier()


@on_drop_in(2, across=False)
def test_a_query_between_replays_does_not_wait(rank):
    buffer = shrinking(rank, 20)
    layer = Layer(rank, buffer)
    assert layer.run() == 2
    assert graph_of(rank, buffer, layer, False)() == (2, [0, 0])
    waits = AssertionError("it waited")
    with (
        mock.patch.object(type(buffer.runtime.backend.native), "call_count", side_effect=waits),
        mock.patch.object(torch.cuda.Stream, "synchronize", side_effect=waits),
    ):
        assert masks_of(rank, buffer) == [0, 0]
        buffer.runtime.status.fill_(1)  # As by a replay that fails after the host has queued the query.
        assert masks_of(rank, buffer) == [1, 1]
        buffer.runtime.status.zero_()


@ONLY_ON_CPU
@pytest.mark.parametrize("seed", range(int(os.environ.get("FERRY_TEST_FAULT_RUNS", "8")) // 4))
@pytest.mark.parametrize("provider", [None, "tcp"])
@on_drop_in(4, fresh=True)
def test_a_random_kill_costs_only_that_ranks_experts(rank, seed):
    draws = random.Random(f"{seed} {rank.provider}")
    victim, delay, hooked = draws.randrange(4), draws.uniform(0.01, 0.1), seed % 2 == 1
    buffer = shrinking(rank)
    layers = Layer(rank, buffer), Layer(rank, buffer, 7)
    if rank.index == victim:
        threading.Timer(delay, os._exit, [0]).start()
    lost_at = None
    for step in range(10**5):
        factor = step % 50 + 1
        for hook in [layer.dispatch(hooked) for layer in layers]:
            hook and hook()
        for hook in [layer.combine(factor, hooked) for layer in layers]:
            hook and hook()
        sums = {total / factor for layer in layers for total in layer.sums()}
        assert sums <= ({3, 4} if lost_at is None else {3}), (step, sums)
        if lost_at is None and 3 in sums:
            lost_at = step
        # The ranks may lose the victim a step apart, so they vote on when to stop.
        if layers[0].run(int(lost_at is not None and step >= lost_at + 10)) > 0:
            break
    assert masks_of(rank, buffer) == [index == victim for index in range(4)]


@pytest.mark.parametrize("masked", [False, True], ids=["timeout", "masks"])
@pytest.mark.parametrize("provider", [None, "tcp"])
@on_drop_in(4)
def test_ranks_in_a_graph_and_outside_one_go_on_together(rank, masked):
    # With masks, a timeout that no run of the test could wait for.
    buffer = shrinking(rank, 1000 if masked else 1.5)
    layer = Layer(rank, buffer)
    assert layer.run() == 4
    replay = graph_of(rank, buffer, layer, True)
    dist.barrier()
    assert replay() == (4, [0] * 4)
    if rank.index != 1:
        buffer.low_latency_update_mask_buffer(1, masked)
        # They regroup in the first layer that all run outside a graph, and the graphs stay valid.
        for step, eager in enumerate([{0}, {2, 3}, set(), {0, 3}, {0, 2, 3}, {2}, set()]):
            assert (layer.run() if rank.index in eager else replay()[0]) == 3
            assert masks_of(rank, buffer) == [0, 1, 0, 0]
            assert buffer.runtime.excluded == ([1] if step >= 4 else [])
    dist.barrier()


@ONLY_ON_CPU
@pytest.mark.parametrize("seed", range(int(os.environ.get("FERRY_TEST_FAULT_RUNS", "8")) // 8))
@pytest.mark.parametrize("provider", ["tcp"])
@on_drop_in(4, fresh=True)
def test_a_random_kill_in_a_graph_costs_only_that_ranks_experts(rank, seed):
    draws = random.Random(seed)
    victim, delay = draws.randrange(4), draws.uniform(0.01, 0.1)
    buffer = shrinking(rank)
    replay = graph_of(
        rank, buffer, Layer(rank, buffer, 7 if rank.index == victim else 3, most=7), seed % 2 == 1
    )
    assert replay() == (4, [0] * 4)
    if rank.index == victim:
        threading.Timer(delay, os._exit, [0]).start()
    steps_without = 0
    for _ in range(10**5):
        total, masks = replay()
        assert (total, masks) in ((4, [0] * 4), (3, [index == victim for index in range(4)]))
        steps_without += total == 3
        # The ranks may lose the victim a step apart, so they vote on when to stop.
        with mock.patch.object(type(buffer.runtime.backend), "capturing", return_value=True):
            if Layer(rank, buffer).run(int(steps_without > 10)) > 0:
                break
    assert steps_without >= 10


@ONLY_ON_CPU
@pytest.mark.parametrize("seed", range(int(os.environ.get("FERRY_TEST_FAULT_RUNS", "8")) // 8))
@pytest.mark.parametrize("provider", ["tcp"])
@on_drop_in(4, fresh=True)
def test_a_process_that_is_stopped_in_a_graph_harms_nobody_when_it_resumes(rank, seed):
    draws = random.Random(seed)
    victim, stop_at = draws.randrange(4), draws.randrange(1, 6)
    buffer, processes = shrinking(rank), [None] * rank.size
    dist.all_gather_object(processes, os.getpid())
    replay = graph_of(rank, buffer, Layer(rank, buffer), seed % 2 == 1)
    without = (3, [index == victim for index in range(4)])
    stops = rank.index == (victim + 1) % 4
    if rank.index == victim:
        # A call in which it was still reading its peers' rows fails.
        with contextlib.suppress(ferry_ep.PeerError):
            assert all(replay() in ((4, [0] * 4), (1, [1 - mask for mask in without[1]])) for _ in range(40))
    else:
        try:
            for step in range(20):
                if stops and step == stop_at:
                    os.kill(processes[victim], signal.SIGSTOP)
                assert replay() in ((4, [0] * 4), without)
        finally:
            if stops:
                os.kill(processes[victim], signal.SIGCONT)
        assert all(replay() == without for _ in range(40))
    dist.barrier()


@ONLY_ON_CPU
@pytest.mark.parametrize("provider", ["shm"])
@on_drop_in(4, fresh=True)
def test_over_shm_a_kill_fails_the_replay_and_costs_no_other_rank(rank):
    buffer = shrinking(rank)
    replay = graph_of(rank, buffer, Layer(rank, buffer), False)
    assert replay() == (4, [0] * 4)
    dist.barrier()
    if rank.index == 2:
        os._exit(0)
    with pytest.raises(ferry_ep.PeerError) as raised:
        replay()
    assert raised.value.ranks == buffer.runtime.excluded == [2]


@ONLY_ON_CPU
@on_drop_in(3, across=False)
def test_ranks_may_differ_on_whether_a_skipped_ranks_batch_came(rank):
    buffer = shrinking(rank)
    first, second = (Layer(rank, buffer, 40 if rank.index == 2 else 2, most=40) for _ in range(2))
    with mock.patch.object(type(buffer.runtime.backend), "capturing", return_value=True):
        hooks = [first.dispatch(hooked=True)]
        dist.barrier()
        if rank.index != 2:
            hooks.append(second.dispatch(hooked=True))
        # Rank 0 gets rank 2's rows, and skips it in the next call. Only then does rank 1 look for them.
        for turn in range(2):
            dist.barrier()
            for hook in hooks if rank.index == turn else ():
                hook()
        dist.barrier()
        if rank.index != 2:
            first.combine()
            assert first.sums() == [2, 2]
    dist.barrier()


@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_a_combine_fails_on_all_ranks_if_only_some_know_of_a_batch_that_is_too_large(rank):
    """Rank 2's bytes are a small batch, but as FP32 they are too large for a low-latency combine."""
    tokens, flags = 256 if rank.index == 2 else 2, torch.zeros(3, dtype=torch.bool)
    x, ids = torch.ones(tokens, 4096, dtype=torch.uint8), torch.arange(3).repeat(tokens, 1)
    with rank.exchange(3, 4096, 3, 16, window_bytes=24 << 20, timeout=1.5) as ex:
        ex.backend.native.skip_silent_ranks(flags.data_ptr())
        sent = [ex.send_dispatch(x, ids, capacity=260)]
        dist.barrier()
        if rank.index != 2:
            sent.append(ex.send_dispatch(x, ids, capacity=260))
        for turn in range(2):
            dist.barrier()
            if rank.index == turn:
                got = [each.receive() for each in sent]
        if rank.index != 2:
            pending = ex.send_combine(torch.ones(260, 4096), got[0].route)
        dist.barrier()
        # Rank 0 falls back, and so fails. Rank 1 must not return rows that nobody summed before it does.
        for turn in (1, 0):
            if rank.index == turn:
                with pytest.raises(ferry_ep.PeerError) as raised:
                    pending.receive()
                assert raised.value.ranks == [2]
            dist.barrier()


@ONLY_ON_CPU
@on_drop_in(3, across=False)
def test_a_rank_that_is_elsewhere_still_serves_the_call_that_a_peer_lost(rank):
    buffer = shrinking(rank)
    first, second = Layer(rank, buffer), Layer(rank, buffer)
    first.dispatch()
    hook = first.combine(hooked=True)
    if rank.index != 2:
        later = second.dispatch(hooked=True)
    if rank.index == 0:
        hook()
    elif rank.index == 1:
        # It fails in the later call, and must then make the combine again, while rank 0 is in the barrier.
        later()
        hook()
        assert first.sums() == [2] * 4
    dist.barrier()


@ONLY_ON_CPU
@on_drop_in(3, fresh=True, across=False)
def test_a_job_that_is_stopped_as_a_whole_goes_on(rank):
    buffer = shrinking(rank, 1)
    layer, processes = Layer(rank, buffer), [None] * rank.size
    dist.all_gather_object(processes, os.getpid())
    if rank.index == 0 and (child := os.fork()) == 0:
        for number in (signal.SIGSTOP, signal.SIGCONT):
            time.sleep(0.2 if number == signal.SIGSTOP else 2)
            for process in processes:
                os.kill(process, number)
        os._exit(0)
    if rank.index == 2:
        time.sleep(2.4)  # The others are waiting in their dispatch when they stop.
    assert layer.run() == 3
    assert masks_of(rank, buffer) == [0, 0, 0]
    if rank.index == 0:
        os.waitpid(child, 0)
