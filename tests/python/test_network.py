"""What only a group of several nodes shows."""

import importlib.util
import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

import ferry_ep
from ranks import on_ranks
from reference import Job

SMALL = ["--tokens", "300", "--hidden", "2048", "--calls", "1", "--runs", "1", "--json"]
UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
TWO_HOSTS = str(Path(__file__).with_name("two_hosts"))
NEEDS_NIXL = pytest.mark.skipif(
    "nixl" not in os.environ.get("FERRY_TEST_REQUIRE", "")
    and not any(importlib.util.find_spec(f"nixl_cu{cuda}") for cuda in (12, 13)),
    reason="NIXL's wheel is not installed",
)


def in_nodes(rank, provider, per_node=1):
    rank.provider = provider
    assert rank.per_node == per_node
    return rank


def with_settings(rank, settings, **options):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        return rank.exchange(**options)


@on_ranks(3)
def test_nodes_and_network_totals(rank):
    with rank.exchange() as ex:
        assert ex.nodes == tuple(index // rank.per_node for index in range(3))
        Job([20, 20, 20]).round_trip(rank, ex)
        totals = ex.stats()
    assert (totals["net_bytes_sent"] > 0) == (totals["net_writes"] > 0) == (rank.provider is not None)


@on_ranks(2, across=False)
def test_two_rails(rank):
    job = Job([900, 700], hidden=4096)
    writes = []
    for nics in ("lo", "lo,lo;"):
        with with_settings(in_nodes(rank, "tcp"), {"FERRY_NICS": nics}, hidden=4096, max_tokens=900) as ex:
            job.round_trip(rank, ex)
            writes.append(ex.stats()["net_writes"])
    assert writes[1] > 1.5 * writes[0]


@on_ranks(2, across=False)
def test_the_choice_of_network_is_logged_and_has_a_default(rank):
    settings = {"FERRY_LOG": "info", "FERRY_TRANSPORT": "libfabric:tcp"}
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with_settings(rank, settings, ranks_per_node=1).close()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        path = "through host memory" if rank.on_gpu else "straight into the window"
        text = log.read()
    assert f"node {rank.index} of 2, with rank {rank.index}; tcp (lo), {path}" in text
    assert ("through host memory, because" in text) == rank.on_gpu
    assert ("the transport is libfabric:tcp: it was asked for" in text) == (rank.index == 0)


@on_ranks(2, across=False)
def test_rows_can_pass_through_host_memory_on_one_side(rank):
    with with_settings(in_nodes(rank, "tcp"), {"FERRY_GPU_DIRECT": ["off", "auto"][rank.index]}) as ex:
        Job([300, 200]).round_trip(rank, ex)


@on_ranks(2, across=False)
def test_a_network_that_one_rank_lacks_is_the_same_error_on_all(rank):
    cases = [
        ({"FERRY_NICS": ["lo", "mlx5_7"][rank.index]}, {}, "set-up failed on rank 1: FERRY_NICS.*mlx5_7"),
        ({}, {"transport": "libfabric:pigeon"}, "set-up failed on rank 0: .*pigeon"),
        (
            {"FERRY_TRANSPORT": ["", "pigeon"][rank.index]},
            {"transport": "auto"},
            "rank 1: FERRY_TRANSPORT is",
        ),
        ({}, {"transport": f"libfabric:{['tcp', 'shm'][rank.index]}"}, "disagree on the transport"),
        ({}, {"ranks_per_node": 1 + rank.index}, "disagree on ranks_per_node"),
    ]
    if rank.on_gpu:
        cases.append(({"FERRY_GPU_DIRECT": "on"}, {}, "FERRY_GPU_DIRECT is on, but tcp cannot register"))
    for settings, options, message in cases:
        with pytest.raises(ferry_ep.Error, match=message):
            with_settings(in_nodes(rank, "tcp"), settings, **options)
    with rank.exchange() as ex:
        Job([4, 4]).round_trip(rank, ex)


def own_tcp_addresses():
    links = [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]
    addresses = {}
    for table in ("tcp", "tcp6"):
        path = Path("/proc/self/net", table)
        for line in path.read_text().splitlines()[1:] if path.exists() else []:
            _, local, *_, inode = line.split()[:10]
            if any(link.endswith(f"socket:[{inode}]") for link in links):
                words = bytes.fromhex(local.split(":")[0])
                packed = b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
                addresses[inode] = ipaddress.ip_address(packed)
    return addresses


@pytest.mark.parametrize("transport", ["libfabric:tcp", pytest.param("nixl:UCX", marks=NEEDS_NIXL)])
@on_ranks(2, across=False)
def test_one_host_stays_on_loopback_and_leaves_nothing_open(rank, transport):
    options = {"transport": transport, "ranks_per_node": 1}
    rank.exchange(**options).close()
    before, threads = own_tcp_addresses(), len(os.listdir("/proc/self/task"))
    with rank.exchange(**options):
        opened = [address for inode, address in own_tcp_addresses().items() if inode not in before]
        dist.barrier()
    assert opened
    assert all(address.is_loopback for address in opened)
    assert (own_tcp_addresses(), len(os.listdir("/proc/self/task"))) == (before, threads)


@NEEDS_NIXL
@on_ranks(3, across=False)
def test_two_exchanges_at_once_over_nixl(rank):
    options = {"transport": "nixl", "hidden": 4096, "max_tokens": 300}
    with (
        rank.exchange(ranks_per_node=2, **options) as ex,
        rank.exchange(ranks_per_node=1, **options) as other,
    ):
        for exchange, tokens in ((ex, [900, 0, 700]), (other, [3, 300, 1]), (ex, [4, 4, 4])):
            Job(tokens, hidden=4096).round_trip(rank, exchange)
        assert ex.stats()["net_bytes_sent"] > 0


@NEEDS_NIXL
@pytest.mark.parametrize("fate", ["exits", "pauses"])
@on_ranks(2, fresh=True, across=False)
def test_nixl_names_a_lost_peer_and_closes(rank, fate):
    pids = [0, 0]
    dist.all_gather_object(pids, os.getpid())
    ex = rank.exchange(transport="nixl", ranks_per_node=1, timeout=1, hidden=4096, max_tokens=900)
    got = ex.dispatch(*Job([900, 900], hidden=4096).arguments(rank))
    ex.synchronize()
    dist.barrier()
    if rank.index == 1:
        if fate == "pauses":
            signal.raise_signal(signal.SIGSTOP)
        os._exit(0)
    try:
        with pytest.raises(ferry_ep.PeerError) as raised, ex:
            ex.combine(got.x, got.route)
        assert raised.value.ranks == [1]
    finally:
        if fate == "pauses":
            os.kill(pids[1], signal.SIGCONT)


@pytest.mark.parametrize("name", ["tcp", "shm"])
@on_ranks(2, fresh=True, across=False)
def test_needs_no_privilege(rank, name):
    # Another user may not be able to read this checkout, so everything is loaded first.
    job = Job([4, 4])
    with in_nodes(rank, name).exchange() as ex:
        job.round_trip(rank, ex)
    if os.getuid() == 0 and not rank.on_gpu:
        os.setuid(65534)
    with rank.exchange() as ex:
        job.round_trip(rank, ex)


def test_bench_across_nodes(python, device):
    nodes = ["--ranks", "4", "--ranks-per-node", "2", "--transport", "libfabric:tcp"]
    result = json.loads(python("-m", "ferry_ep", "bench", "--device", device, *nodes, *SMALL).stdout)
    assert (result["verified"], result["nodes"]) == (True, 2)
    assert result["network"]["plain_gb_per_s"] > 0
    for operation in result["operations"]:
        assert 1 <= operation["net_bytes"] / operation["least_net_bytes"] <= 1.06


def has_namespaces():
    veth = [*UNSHARE, "ip", "link", "add", "type", "veth"]
    return shutil.which("unshare") and subprocess.run(veth, capture_output=True, check=False).returncode == 0


@pytest.mark.skipif(not has_namespaces(), reason="cannot make network namespaces")
def test_hosts_are_discovered_under_torchrun(python):
    """Nothing names their interface, and the hosts' name does not lead to it."""
    unnamed = ["--no-python", "env", "-u", "GLOO_SOCKET_IFNAME", sys.executable]
    bench = ["-m", "ferry_ep", "bench", "--device", "cpu", *SMALL]
    done = python(*unnamed, *bench, launcher=[*UNSHARE, TWO_HOSTS])
    result = json.loads(done.stdout)
    assert (result["verified"], result["ranks"], result["nodes"]) == (True, 3, 2)
    assert result["network"]["path"].startswith("tcp (cable)")


@pytest.mark.skipif(not has_namespaces(), reason="cannot make network namespaces")
def test_an_interface_that_leads_nowhere_is_passed_over(python, tmp_path):
    """The exchanges' timeout is longer than the launcher's, so waiting for it would fail the test."""
    sysfs = subprocess.run(
        [*UNSHARE, "--mount", "mount", "-t", "sysfs", "sys", "/sys"], capture_output=True, check=False
    )
    ucx = ["ucx"] if sysfs.returncode == 0 and not NEEDS_NIXL.args[0] else []
    python(Path(__file__).with_name("dead_ends.py"), tmp_path / "out", *ucx, launcher=[*UNSHARE, TWO_HOSTS])
    outcomes = json.loads((tmp_path / "out").read_text())
    assert outcomes["tcp"].startswith("tcp (cable)")
    assert outcomes["gloo"].startswith("tcp (cable)")
    assert "no answer within 4 s) over tcp (blind)" in outcomes["nccl"]
    assert "overrides NCCL_SOCKET_IFNAME" in outcomes["nccl"]
    assert all(outcomes[name].startswith("nixl:UCX (cable)") for name in ucx)


@NEEDS_NIXL
def test_nixl_over_libfabric_between_hosts(python):
    libraries = str(Path(__file__).parents[1] / "nixl_libfabric")
    probe = subprocess.run([libraries, "true"], capture_output=True, text=True, check=False)
    if probe.returncode == 77:
        pytest.skip(probe.stderr)
    bench = ["-m", "ferry_ep", "bench", "--device", "cpu", "--transport", "nixl:LIBFABRIC", "--no-baseline"]
    result = json.loads(python(*bench, *SMALL, launcher=[libraries, TWO_HOSTS]).stdout)
    assert (result["verified"], result["ranks"], result["nodes"]) == (True, 3, 2)
    assert result["network"]["path"].startswith("nixl:LIBFABRIC (cable)")
