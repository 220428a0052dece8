"""What the tests of the GPU-initiated transports share: their ranks, and the cases that each must pass."""

import contextlib
import importlib
import inspect
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from ranks import Pool, Rank
from reference import Job, assert_bits
from test_exchange import random_round_trips
from test_graphs import Graph
from test_network import with_settings
from test_split import MASKED, send_combine, send_dispatch

SUITES = ["autograd", "decode", "errors", "exchange", "formats", "graphs", "network", "round_once", "split"]


@dataclass
class TransportRank(Rank):
    """Its provider is the transport's name."""

    node_size: int = 0
    """By default there are two nodes."""

    @property
    def per_node(self):
        return self.node_size or (self.size + 1) // 2

    def exchange(self, *arguments, **options):
        return super().exchange(*arguments, **{"transport": self.provider} | options)


def call_body(rank, module, name, arguments):
    body = getattr(importlib.import_module(module), name).body
    body(TransportRank(rank.index, rank.size, rank.device, rank.provider), **arguments)


call_body.body = call_body


@contextlib.contextmanager
def runner(transport, folders, environment):
    """Yields the `run` fixture. It keeps one group at a time, as each process has a thread that spins."""
    kept = {}

    def close():
        while kept:
            kept.popitem()[1].close()

    def run_body(body, size, fresh, arguments):
        if fresh or size not in kept:
            close()
            kept[size] = Pool(size, "cuda", folders.mktemp("ranks"), environment)
        request = {"module": body.__module__, "name": body.__name__, "arguments": arguments}
        problems = kept[size].run((__name__, "call_body", transport, request))
        if fresh or problems:
            close()
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    yield run_body
    close()


def on_transport(size, fresh=False):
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


def common_tests(left_out=()):
    """Returns by name every test that the suites run across nodes, so that the ranks start few times, and
    then those below."""
    found = []
    for suite in SUITES:
        for name, test in vars(importlib.import_module(f"test_{suite}")).items():
            if hasattr(test, "body") and "provider" in test.__signature__.parameters and name not in left_out:
                made_with = inspect.getclosurevars(test).nonlocals
                found.append((made_with["fresh"], made_with["size"], f"test_{suite}_{name[5:]}", test))
    tests = {}
    for fresh, size, name, test in sorted(found, key=lambda entry: entry[:2]):
        borrowed = tests[name] = on_transport(size, fresh)(test.body)
        borrowed.pytestmark = [
            mark for mark in getattr(test, "pytestmark", []) if mark.args[:1] != ("device",)
        ]
    return tests | {name: test for name, test in globals().items() if name.startswith("test_")}


@pytest.mark.parametrize("seed", range(10, 18))
@on_transport(8)
def test_random_on_two_nodes_of_four(rank, seed):
    random_round_trips(rank, seed)


@pytest.mark.parametrize("per_node", [1, 3, 4])
@on_transport(8)
def test_batches_go_round_the_inboxes(rank, per_node):
    rank = replace(rank, node_size=per_node)
    job = Job([900, 0, 700, 31, 900, 1, 450, 900], 16, 2048, 4)
    with rank.exchange(16, 2048, 4) as ex:
        assert ex.nodes == tuple(index // per_node for index in range(8))
        job.round_trip(rank, ex)
        assert rank.index != 0 or ex.stats()["net_writes"] > 16


@on_transport(8)
def test_halves_and_graphs_on_two_nodes_of_four(rank):
    with torch.no_grad(), rank.exchange(6) as ex:
        graphs = [Graph(rank, ex, [4] * 8, split, True, **MASKED) for split in (False, True)]
        for seed in range(10):
            graphs[seed % 2].check_replay(seed)


@on_transport(8)
def test_two_exchanges_have_calls_open_together(rank):
    jobs = [Job([9] * 8, seed=1, **MASKED), Job([200] * 8, seed=2)]
    with rank.exchange() as first, rank.exchange(max_tokens=64) as second:
        pairs = list(zip((first, second), jobs, strict=True))
        dispatches = [send_dispatch(rank, ex, job) for ex, job in pairs]
        for (ex, job), pending in reversed(list(zip(pairs, dispatches, strict=True))):
            got = pending.receive()
            job.check_dispatch(rank, got)
            assert_bits(send_combine(rank, ex, job, got.route).receive(), job.combined(rank, weighted=True))


@on_transport(8)
def test_only_the_wire_is_symmetric_with_a_chosen_kind_of_window(rank):
    with with_settings(rank, {"FERRY_CUDA_WINDOW": "vmm"}) as ex:
        assert "through a copy" in ex.backend.info.network
        for job in (Job([300] * 8), Job([9] * 8, **MASKED)):
            job.round_trip(rank, ex)


@on_transport(8)
def test_a_quantised_combine_is_refused_and_loses_nothing(rank):
    job = Job([9] * 8)
    with rank.exchange() as ex:
        got = ex.dispatch(*job.arguments(rank))
        with pytest.raises(ValueError, match="leave quantize out, or use libfabric or nixl"):
            ex.combine(got.x, got.route, quantize="fp8")
        job.round_trip(rank, ex)


@on_transport(8)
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
