"""Slow and dead ranks, interruptions, and windows that come and go. The C++ tests cover more shapes."""

import gc
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from ranks import ONLY_ON_GPU, on_ranks
from test_network import NEEDS_NIXL, UNSHARE, has_namespaces


class Trip:
    """Token t has the value t + 1, and chooses one expert on every rank."""

    def __init__(self, rank, ex, tokens=4, **options):
        self.rank, self.ex, self.options = rank, ex, options
        self.x = torch.arange(1.0, tokens + 1, device=rank.device)[:, None].repeat(1, 512)
        self.ids = torch.arange(rank.size, device=rank.device).repeat(tokens, 1)

    def queue(self):
        got = self.ex.dispatch(self.x, self.ids, **self.options)
        return self.ex.combine(got.x, got.route)

    def check(self, ranks):
        out = self.queue()
        self.ex.synchronize()
        assert torch.equal(out, self.x * ranks)

    def capture(self):
        self.check(self.rank.size - len(self.ex.excluded))
        self.ex.step = 0
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = self.queue()

        def replay():
            graph.replay()
            torch.cuda.synchronize()
            return out

        return replay


def exchange(rank, **options):
    ex = rank.exchange(num_experts=rank.size, topk=rank.size, **options)
    dist.barrier()
    return ex


def blamed(action):
    with pytest.raises(ferry_ep.PeerError) as raised:
        action()
    return raised.value.ranks


@NEEDS_NIXL
@on_ranks(3, fresh=True, across=False)
def test_nixl_carries_on_without_a_lost_peer(rank):
    with exchange(rank, transport="ucx", ranks_per_node=1, timeout=2) as ex:
        trip = Trip(rank, ex)
        trip.check(3)
        dist.barrier()
        if rank.index == 2:
            os._exit(0)
        assert blamed(lambda: trip.check(3)) == [2]
        ex.exclude([2])
        trip.check(2)


@pytest.mark.parametrize("timeout", [1, 30])
@on_ranks(2, across=False)
def test_the_timeout_decides_between_slow_and_silent(rank, timeout):
    with exchange(rank, timeout=timeout) as ex:
        trip = Trip(rank, ex)
        time.sleep(2.5 * rank.index)
        if timeout == 1:
            assert blamed(lambda: trip.check(2)) == [1]
        else:
            trip.check(2)
            waited = ex.stats()["wait_ns"]
            assert (waited[1] > 1e9) == (rank.index == 0)
            assert ex.stats()["expert_rows"] == [8]
        dist.barrier()


@on_ranks(2)
def test_a_rank_just_too_late_is_no_success(rank):
    with exchange(rank, timeout=1) as ex:
        trip = Trip(rank, ex, capacity=8)
        if rank.index == 1:
            dist.barrier()
        assert blamed(lambda: trip.check(2)) == [1]
        if rank.index == 0:
            dist.barrier()
        assert (ex.status + 1).item() == 2
        ex.step = 1
        ex.exclude([])
        assert ex.status.item() == 0
        trip.check(2)


@pytest.mark.parametrize("provider", [None, "tcp"])
@on_ranks(4, fresh=True)
def test_survivors_carry_on_without_a_rank_that_ends_mid_loop(rank):
    ex = exchange(rank, timeout=2)
    trip, ex.step = Trip(rank, ex, tokens=100), 0
    if rank.index == 2:
        # A process must not die while its kernel runs on a GPU that it shares.
        if not rank.on_gpu:
            threading.Timer(0.05, os._exit, [0]).start()
        for _ in range(20 if rank.on_gpu else 10**5):
            trip.check(4)
        os._exit(0)

    def loop():
        for _ in range(10**5):
            trip.check(4)

    assert blamed(loop) == [2]
    dist.destroy_process_group()
    ex.exclude([2])
    assert ex.excluded == [2]
    trip.check(3)
    Trip(rank, ex, capacity=16).check(3)


@ONLY_ON_GPU
@on_ranks(3)
def test_a_graph_reports_on_the_device_and_never_reads_old_windows(rank):
    with exchange(rank, timeout=2, auto_exclude=True) as ex:
        trip = Trip(rank, ex, capacity=12)
        replay = trip.capture()
        dist.barrier()
        if rank.index != 1:
            assert replay().isnan().all()
            assert ex.status.item() == 1
            assert blamed(ex.synchronize) == [1]
            assert ex.excluded == [1]
            assert torch.equal(replay(), trip.x * 2)
        dist.barrier()
        ex.include([1])
        assert torch.equal(replay(), trip.x * 3)
        dist.barrier()


@ONLY_ON_GPU
@pytest.mark.parametrize("tokens", [4, 600], ids=["low latency", "high throughput"])
@on_ranks(4)
def test_a_graph_outlasts_every_regrouping(rank, tokens):
    """Across nodes, these sets remove a relay, a whole node, and a rank of each node."""
    with exchange(rank) as ex:
        trip = Trip(rank, ex, tokens, capacity=4 * tokens)
        replays = [trip.capture()]
        for absent in ([0], [2, 3], [1, 3]):
            ex.exclude(absent)
            if rank.index not in absent:
                replays.append(trip.capture())
                ex.release()
                ex.resume()
                for replay in (replays[0], replays[-1]):
                    assert torch.equal(replay(), trip.x * (4 - len(absent)))
            dist.barrier()
            ex.include(absent)
            for replay in (replays[0], replays[-1]):
                assert torch.equal(replay(), trip.x * 4)
        dist.barrier()


@ONLY_ON_GPU
@on_ranks(3, across=False)
def test_survivors_that_replay_graphs_need_a_step(rank):
    with exchange(rank, timeout=1) as ex:
        trip = Trip(rank, ex, capacity=12)
        trip.check(3)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            trip.queue()
        dist.barrier()
        if rank.index != 2:
            for _ in range(1 + rank.index):
                graph.replay()
            rank.wait_for_device()
            assert blamed(ex.synchronize) == [2]
            with pytest.raises(ferry_ep.Error, match=r"Set ex\.step"):
                ex.exclude([2])
        dist.barrier()


@on_ranks(2, across=False)
def test_ranks_that_split_different_calls_are_still_in_one_step(rank):
    with exchange(rank) as ex:
        trip = Trip(rank, ex, capacity=8)
        if rank.index == 0:
            trip.queue()
        else:
            got = ex.send_dispatch(trip.x, trip.ids, capacity=8).receive()
            ex.send_combine(got.x, got.route).receive()
        with pytest.raises(ferry_ep.Error, match="different call"):
            ex.dispatch(trip.x.half() if rank.index == 0 else trip.x, trip.ids)
        ex.exclude([])
        trip.check(2)


@on_ranks(2, across=False)
def test_a_rank_that_asks_to_return_at_once_does_not_outvote_the_other(rank):
    with exchange(rank, timeout=5) as ex:
        trip = Trip(rank, ex)
        if rank.index == 1:
            time.sleep(0.3)
        ex.exclude([0])
        if rank.index == 1:
            trip.check(1)
        ex.include([0])
        trip.check(2)


@ONLY_ON_GPU
@on_ranks(3, across=False)
def test_legacy_ipc_regroups_but_keeps_no_graph(rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRY_CUDA_WINDOW", "ipc")
        ex = exchange(rank, timeout=2)
    with ex:
        trip = Trip(rank, ex, capacity=12)
        trip.check(3)
        ex.release()
        ex.resume()
        replay = trip.capture()
        with pytest.raises(ferry_ep.Error, match="a graph holds the windows"):
            ex.release()
        dist.barrier()
        if rank.index != 1:
            assert blamed(lambda: trip.check(3)) == [1]
            ex.exclude([1])
            trip.check(2)
            assert replay().isnan().all()
            with pytest.raises(ferry_ep.Error, match="capture it again"):
                ex.synchronize()
            ex.exclude([])
        dist.barrier()
        ex.include([1])
        assert torch.equal(trip.capture()(), trip.x * 3)
        dist.barrier()


def memory_in_use(rank):
    rank.wait_for_device()
    dist.barrier()
    if rank.on_gpu:
        free, total = torch.cuda.mem_get_info()
        used = total - free
    else:
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in lines if "ferry-window" in line]
        used = sum(int(end, 16) - int(start, 16) for start, end in spans)
    dist.barrier()
    return used


@on_ranks(2)
def test_windows_are_released_and_taken_again(rank):
    gc.collect()  # These processes may hold an earlier test's buffer, which would vanish halfway.
    baseline = memory_in_use(rank)
    with exchange(rank, max_tokens=8192) as ex:
        trip, held = Trip(rank, ex, capacity=8), ex.window_bytes
        replay = trip.capture() if rank.on_gpu else trip.queue
        released = []
        for _ in range(20):
            assert torch.equal(replay(), trip.x * 2)
            in_use = memory_in_use(rank)
            ex.release()
            released.append(memory_in_use(rank))
            assert in_use - released[-1] >= held - ex.window_bytes > 0
            with pytest.raises(ferry_ep.Error, match="call resume"):
                trip.queue()
            ex.resume()
        # A GPU also holds the kernels and the graph by now.
        assert released[-1] == (released[1] if rank.on_gpu else baseline), (baseline, released)


@on_ranks(2)
def test_ctrl_c_ends_a_wait(rank):
    with exchange(rank, timeout=100) as ex:
        trip = Trip(rank, ex)
        if rank.index == 0:
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                trip.queue()
            signal.signal(signal.SIGINT, handler)
        dist.barrier()
        with pytest.raises(ferry_ep.PeerError, match="rank 0 was interrupted"):
            trip.check(2)
        dist.barrier()


@on_ranks(2)
def test_closing_early_strands_nobody(rank):
    ex = exchange(rank)
    trip = Trip(rank, ex, capacity=8)
    got = ex.dispatch(trip.x, trip.ids, capacity=8)
    pending = ex.send_combine(got.x, got.route, rank_partials=True)
    if rank.index == 1:
        dist.barrier()
    out = pending.receive()
    ex.close()
    ex.close()
    if rank.index == 0:
        dist.barrier()
    assert torch.equal(out, trip.x * 2)


@on_ranks(1)
def test_bad_ranks_lose_nothing(rank):
    with exchange(rank) as ex:
        for ranks, message in (
            (0, "ranks is 0; pass a list"),
            ([1], "is 1; use a value from 0 to 0"),
            (["0"], "'0'"),
        ):
            with pytest.raises(ValueError, match=message):
                ex.exclude(ranks)
        Trip(rank, ex).check(1)


def can_reject():
    rule = "table inet trial { chain out { type filter hook output priority 0; reject; }; }"
    return subprocess.run([*UNSHARE, "nft", rule], capture_output=True, check=False).returncode == 0


@pytest.mark.skipif(not has_namespaces(), reason="cannot make network namespaces")
@pytest.mark.parametrize("means", ["cable", "firewall"])
def test_a_cut_link_parts_the_hosts_until_it_is_mended(python, means):
    if means == "firewall" and not can_reject():
        pytest.skip("nft cannot make a firewall that rejects")
    here = Path(__file__).parent
    done = python(str(here / "cut_link.py"), means, launcher=[*UNSHARE, str(here / "two_hosts")])
    assert done.stdout.count("rejoined") == 3


@pytest.mark.skipif(not has_namespaces(), reason="cannot make network namespaces")
def test_dead_ranks_do_not_count_but_those_behind_a_firewalls_resets_do(python, tmp_path):
    if not can_reject():
        pytest.skip("nft cannot make a firewall that rejects")
    done = python(str(Path(__file__).with_name("dead_or_cut_off.py")), str(tmp_path), launcher=UNSHARE)
    assert "told apart" in done.stdout
