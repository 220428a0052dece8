"""The exchange on real NVSHMEM. On one host only its peer-to-peer path runs."""

import ctypes
import importlib
import inspect
import json
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from ranks import NEEDS_GPU, TORCHRUN, Pool, Rank
from reference import Job, assert_bits
from test_exchange import random_round_trips
from test_graphs import Graph
from test_network import SMALL, with_settings
from test_split import MASKED, send_combine, send_dispatch

PLUGIN = Path(ferry_ep._native.__file__).with_name("libferry_nvshmem.so")
pytestmark = [NEEDS_GPU, pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no NVSHMEM plugin")]

ENVIRONMENT = {
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    # Without it, all groups that share a GPU meet in one shared-memory file.
    "NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "1",
}
SUITES = ["autograd", "decode", "errors", "exchange", "formats", "graphs", "network", "round_once", "split"]
# A process has one set of PEs, and all have the largest window. The tests below stand for these.
OTHERWISE = {"test_subgroup", "test_set_up_fails_alike_on_all_ranks"}


@dataclass
class NvshmemRank(Rank):
    node_size: int = 0
    """By default there are two nodes."""

    @property
    def per_node(self):
        return self.node_size or (self.size + 1) // 2

    def exchange(self, *arguments, **options):
        return super().exchange(*arguments, **{"transport": "nvshmem"} | options)


def call_body(rank, module, name, arguments):
    body = getattr(importlib.import_module(module), name).body
    body(NvshmemRank(rank.index, rank.size, rank.device, "nvshmem"), **arguments)


call_body.body = call_body


@pytest.fixture(scope="module")
def run(tmp_path_factory, gpu_environment):
    """Keeps one group at a time, because NVSHMEM has a thread that spins in every process."""
    kept = {}

    def close():
        while kept:
            kept.popitem()[1].close()

    def run_body(body, size, fresh, arguments):
        if fresh or size not in kept:
            close()
            kept[size] = Pool(size, "cuda", tmp_path_factory.mktemp("ranks"), gpu_environment | ENVIRONMENT)
        request = {"module": body.__module__, "name": body.__name__, "arguments": arguments}
        problems = kept[size].run((__name__, "call_body", None, request))
        if fresh or problems:
            close()
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    yield run_body
    close()


def on_nvshmem(size, fresh=False):
    def decorate(body):
        def test(run, **arguments):
            run(body, size, fresh, arguments)

        names = ["run", *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        test.body = body
        return test

    return decorate


def borrow_suites():
    """Every test that the suites run across nodes, grouped so that the ranks start few times."""
    found = []
    for suite in SUITES:
        for name, test in vars(importlib.import_module(f"test_{suite}")).items():
            if (
                hasattr(test, "body")
                and "provider" in test.__signature__.parameters
                and name not in OTHERWISE
            ):
                made_with = inspect.getclosurevars(test).nonlocals
                found.append((made_with["fresh"], made_with["size"], f"test_{suite}_{name[5:]}", test))
    for fresh, size, name, test in sorted(found, key=lambda entry: entry[:2]):
        borrowed = globals()[name] = on_nvshmem(size, fresh)(test.body)
        borrowed.pytestmark = [
            mark for mark in getattr(test, "pytestmark", []) if mark.args[:1] != ("device",)
        ]


borrow_suites()


@pytest.mark.parametrize("seed", range(10, 18))
@on_nvshmem(8)
def test_random_on_two_nodes_of_four(rank, seed):
    random_round_trips(rank, seed)


@pytest.mark.parametrize("per_node", [1, 3, 4])
@on_nvshmem(8)
def test_batches_go_round_the_inboxes(rank, per_node):
    rank = replace(rank, node_size=per_node)
    job = Job([900, 0, 700, 31, 900, 1, 450, 900], 16, 2048, 4)
    with rank.exchange(16, 2048, 4) as ex:
        assert ex.nodes == tuple(index // per_node for index in range(8))
        job.round_trip(rank, ex)
        assert rank.index != 0 or ex.stats()["net_writes"] > 16


@on_nvshmem(8)
def test_halves_and_graphs_on_two_nodes_of_four(rank):
    with torch.no_grad(), rank.exchange(6) as ex:
        graphs = [Graph(rank, ex, [4] * 8, split, True, **MASKED) for split in (False, True)]
        for seed in range(10):
            graphs[seed % 2].check_replay(seed)


@on_nvshmem(8)
def test_two_exchanges_have_calls_open_together(rank):
    jobs = [Job([9] * 8, seed=1, **MASKED), Job([200] * 8, seed=2)]
    with rank.exchange() as first, rank.exchange(max_tokens=64) as second:
        pairs = list(zip((first, second), jobs, strict=True))
        dispatches = [send_dispatch(rank, ex, job) for ex, job in pairs]
        for (ex, job), pending in reversed(list(zip(pairs, dispatches, strict=True))):
            got = pending.receive()
            job.check_dispatch(rank, got)
            assert_bits(send_combine(rank, ex, job, got.route).receive(), job.combined(rank, weighted=True))


@on_nvshmem(8)
def test_a_window_is_reused_once_no_rank_holds_it(rank):
    def direct_tensor():
        with rank.exchange(direct_bytes=1 << 28) as ex:
            Job([9] * 8).round_trip(rank, ex)
            return ex.empty(1 << 20, torch.float32)

    address = direct_tensor().data_ptr()
    kept = direct_tensor().fill_(1)
    assert kept.data_ptr() == address
    if rank.index != 5:
        del kept
    assert direct_tensor().data_ptr() != address
    assert rank.index != 5 or kept.sum() == 1 << 20


@on_nvshmem(8)
def test_only_the_wire_is_symmetric_with_a_chosen_kind_of_window(rank):
    with with_settings(rank, {"FERRY_CUDA_WINDOW": "vmm"}) as ex:
        assert "through a copy" in ex.backend.info.network
        for job in (Job([300] * 8), Job([9] * 8, **MASKED)):
            job.round_trip(rank, ex)


@on_nvshmem(8)
def test_a_quantised_combine_is_refused_and_loses_nothing(rank):
    job = Job([9] * 8)
    with rank.exchange() as ex:
        got = ex.dispatch(*job.arguments(rank))
        with pytest.raises(ValueError, match="leave quantize out, or use libfabric or nixl"):
            ex.combine(got.x, got.route, quantize="fp8")
        job.round_trip(rank, ex)


@on_nvshmem(8)
def test_a_silent_peer_is_named_and_close_waits_for_nobody(rank):
    job = Job([4] * 8)
    ex = rank.exchange(timeout=0.5)
    if rank.index != 6:
        with pytest.raises(ferry_ep.PeerError) as raised:
            ex.dispatch(*job.arguments(rank))
        assert raised.value.ranks == [6]
        ex.close()
    dist.barrier()
    ex.close()
    with rank.exchange() as ex:
        job.round_trip(rank, ex)


@on_nvshmem(8)
def test_what_nvshmem_cannot_do_is_an_error_that_says_why(rank):
    rank.exchange().close()
    half = dist.new_group(range(4))
    if rank.index < 4:
        with pytest.raises(ferry_ep.Error, match="as PE 0 of 8, and those PEs are not this group's 4 ranks"):
            rank.exchange(group=half, ranks_per_node=2)
    with pytest.raises(ferry_ep.Error, match=r"NVSHMEM needs the largest window's .*direct_bytes"):
        rank.exchange(direct_bytes=rank.index << 40)
    with rank.exchange() as ex:
        Job([4] * 8).round_trip(rank, ex)


def initialise_nvshmem(pe, pes):
    """As an application would, through the host library. Each structure starts with its version and size."""
    library = ctypes.CDLL(str(PLUGIN))
    unique_id = ctypes.create_string_buffer(struct.pack("i", 1 << 16 | 128), 128)
    assert pe != 0 or library.nvshmemx_get_uniqueid(unique_id) == 0
    everyones = [None] * pes
    dist.all_gather_object(everyones, (pe, unique_id.raw))
    unique_id.raw = dict(everyones)[0]
    versions = struct.pack("i12xi4xi", 1 << 16 | 144, 1 << 16 | 128, 1 << 16 | 24)
    attributes = ctypes.create_string_buffer(versions, 144)
    assert library.nvshmemx_set_attr_uniqueid_args(pe, pes, unique_id, attributes) == 0
    with_unique_id = 1 << 3
    assert library.nvshmemx_hostlib_init_attr(with_unique_id, attributes) == 0
    return library


@on_nvshmem(4, fresh=True)
def test_the_application_may_own_nvshmem(rank):
    torch.zeros(1, device=rank.device)
    pe = [2, 0, 3, 1][rank.index]
    library = initialise_nvshmem(pe, 4)
    library.nvshmem_malloc.restype = ctypes.c_void_p
    with rank.exchange() as ex:
        assert "started by the application" in ex.backend.info.network
        own = ctypes.c_void_p(library.nvshmem_malloc(ctypes.c_size_t(1 << 20)))
        Job([300, 9, 0, 40]).round_trip(rank, ex)
        assert own
        assert library.nvshmem_my_pe() == pe
        library.nvshmem_free(own)
        library.nvshmemx_hostlib_finalize()
        Job([9] * 4, **MASKED).round_trip(rank, ex)


def test_bench_runs_and_its_processes_exit_cleanly(python, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    # Unlike forked ranks, these run the libraries' exit handlers, with NVSHMEM not finalised.
    bench = ["-m", "ferry_ep", "bench", "--ranks-per-node", "1", "--transport", "nvshmem", "--no-baseline"]
    result = json.loads(python(*TORCHRUN, *bench, *SMALL).stdout)
    assert (result["verified"], result["nodes"]) == (True, 2)
    assert "peer-to-peer only" in result["network"]["path"]
    for operation in result["operations"]:
        assert 1 <= operation["net_bytes"] / operation["least_net_bytes"] <= 1.06
