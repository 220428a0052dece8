"""`vllm serve` on the native back end, with a server for each rank. One dies in the middle of a layer."""

import concurrent.futures
import os
import signal

import pytest

import vllm_on_cpu
from engines import REQUESTS, forked, free_port
from servers import Server, until

RANKS = 3
FLAGS = """--all2all-timeout-seconds 15 --eplb-config.num_redundant_experts 4
    --eplb-config.communicator torch_gloo
    --enable-fault-tolerance --fault-tolerance-config {"request_failure_policy":"recompute"}"""


@pytest.fixture
def servers(model, tmp_path):
    servers, rpc_port = [Server() for _ in range(RANKS)], free_port()

    def expert_or_death(*arguments, expert=vllm_on_cpu.expert):
        if (tmp_path / "die").exists():
            os.killpg(0, signal.SIGKILL)
        return expert(*arguments)

    def serve(rank):
        if rank == RANKS - 1:
            vllm_on_cpu.expert = expert_or_death
        servers[rank].run(model, rank, RANKS, rpc_port, FLAGS)

    with forked(RANKS, serve, {"FERRY_VLLM": "1"}) as results:
        until(lambda: results(0.1) or all(server.is_up() for server in servers))
        yield servers


def test_the_others_keep_answering_when_a_rank_dies(servers, control, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(RANKS) as clients:
        answers = clients.map(Server.answer, servers, REQUESTS)
        assert list(answers) == [control[request][0] for request in REQUESTS[:RANKS]]

        (tmp_path / "die").touch()
        survivors = servers[:-1]
        interrupted = clients.map(Server.answer, survivors, REQUESTS)
        for server in survivors:
            until(lambda server=server: server.status()["status"] == "unhealthy")
        assert [0, 0, 1] in [server.status()["mask"] for server in survivors]

        order = {"instruction": "scale_down", "params": {"removed_dp_ranks": [RANKS - 1]}, "request_id": "1"}
        for server in survivors:
            server.client.post("/v1/fault_tolerance/apply", json=order).raise_for_status()
        assert list(interrupted) == [control[request][0] for request in REQUESTS[:2]]
        answers = clients.map(Server.answer, survivors, REQUESTS[2:])
        assert list(answers) == [control[request][0] for request in REQUESTS[2:4]]
