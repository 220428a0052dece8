"""The exchange on real NCCL, whose GIN runs its host proxy over the network of tests/simulated_gin."""

import ctypes
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

import ferry_ep
from gpu_transports import common_tests, on_transport, runner
from ranks import NEEDS_GPU, TORCHRUN
from reference import Job
from test_network import SMALL
from test_split import MASKED

PLUGIN = Path(ferry_ep._native.__file__).with_name("libferry_gin.so")
BUILT_NETWORK = Path(__file__).parents[2] / "build/test/tests/cpp/libferry_simulated_gin.so"
NETWORK = Path(os.environ.get("FERRY_TEST_GIN_NETWORK", BUILT_NETWORK)).absolute()
pytestmark = [
    NEEDS_GPU,
    pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no GIN plugin, which needs NCCL 2.32"),
    pytest.mark.skipif(not NETWORK.exists(), reason=f"{NETWORK} is missing; set FERRY_TEST_GIN_NETWORK"),
]

ENVIRONMENT = {
    "NCCL_GIN_TYPE": "2",
    "NCCL_RMA_PLUGIN": str(NETWORK),
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    # NCCL's own traffic stays on loopback.
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_GIN_PLUGIN": "none",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}
# All ranks have the largest window. A test below stands for this.
OTHERWISE = {"test_set_up_fails_alike_on_all_ranks"}


@pytest.fixture(scope="module", autouse=True)
def recent_nccl():
    """The plugin gets the NCCL that torch has loaded, which may be older than the one it was built with."""
    version = ctypes.c_int()
    ctypes.CDLL(str(PLUGIN)).ncclGetVersion(ctypes.byref(version))
    if version.value < 23200:
        pytest.skip(f"this process has NCCL {version.value}; put 2.32 or later in LD_PRELOAD")


@pytest.fixture(scope="module")
def run(tmp_path_factory, gpu_environment):
    with runner("gin", tmp_path_factory, gpu_environment | ENVIRONMENT) as run_body:
        yield run_body


globals().update(common_tests(left_out=OTHERWISE))


@on_transport(8)
def test_a_window_too_large_fails_on_all_ranks_and_loses_nothing(rank):
    with pytest.raises(ferry_ep.Error, match=r"NCCL cannot allocate the largest window's .*direct_bytes"):
        rank.exchange(direct_bytes=rank.index << 40)
    with rank.exchange() as ex:
        assert "the host proxy" in ex.backend.info.network
        Job([4] * 8).round_trip(rank, ex)


@pytest.mark.parametrize(("per_host", "path"), [(2, "straight into the window"), (3, "through a copy")])
@on_transport(4, fresh=True)
def test_nccl_takes_each_node_for_a_host(rank, per_host, path):
    """NCCL maps equally many ranks on all hosts, so with 3 and 1 it maps none."""
    os.environ["NCCL_HOSTID"] = f"host{rank.index // per_host}"
    rank = replace(rank, node_size=per_host)
    with rank.exchange() as ex:
        assert path in ex.backend.info.network
        for job in (Job([300, 9, 0, 40]), Job([9] * 4, **MASKED)):
            job.round_trip(rank, ex)


@on_transport(2, fresh=True)
def test_a_missing_back_end_is_an_error_that_says_why(rank):
    os.environ["NCCL_RMA_PLUGIN"] = "none"
    os.environ["NCCL_GDRCOPY_ENABLE"] = "0"  # NCCL's own network of sockets needs it.
    with pytest.raises(ferry_ep.Error, match="NCCL_GIN_TYPE asks for GIN's host proxy, and NCCL has none"):
        rank.exchange()


def test_bench_runs_and_its_processes_exit_cleanly(python, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    bench = ["-m", "ferry_ep", "bench", "--ranks-per-node", "1", "--transport", "gin", "--no-baseline"]
    result = json.loads(python(*TORCHRUN, *bench, *SMALL).stdout)
    assert (result["verified"], result["nodes"]) == (True, 2)
    assert "the host proxy" in result["network"]["path"]
