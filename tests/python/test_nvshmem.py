"""The exchange on real NVSHMEM. On one host only its peer-to-peer path runs."""

import ctypes
import json
import struct
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from gpu_transports import common_tests, on_transport, runner
from ranks import NEEDS_GPU, TORCHRUN
from reference import Job
from test_network import SMALL
from test_split import MASKED

PLUGIN = Path(ferry_ep._native.__file__).with_name("libferry_nvshmem.so")
pytestmark = [NEEDS_GPU, pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no NVSHMEM plugin")]

ENVIRONMENT = {
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    # Without it, all groups that share a GPU meet in one shared-memory file.
    "NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "1",
}
# A process has one set of PEs, and all have the largest window. The tests below stand for these.
OTHERWISE = {"test_subgroup", "test_set_up_fails_alike_on_all_ranks"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, gpu_environment):
    with runner("nvshmem", tmp_path_factory, gpu_environment | ENVIRONMENT) as run_body:
        yield run_body


globals().update(common_tests(left_out=OTHERWISE))


@on_transport(8)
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


@on_transport(8)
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


@on_transport(4, fresh=True)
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
