"""`vllm serve` on the native back end, with a server for each rank. One dies in the middle of a layer."""

import concurrent.futures
import os
import signal
import sys
import time

import httpx
import pytest

import vllm_on_cpu
from engines import ENGINE, PATIENCE, REQUESTS, forked, free_port, prompt

RANKS = 3


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


class Server:
    def __init__(self):
        self.port = free_port()
        self.client = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", timeout=PATIENCE, trust_env=False
        )

    def is_up(self):
        try:
            return self.client.get("/health").is_success
        except httpx.ConnectError:
            return False

    def status(self):
        return self.client.get("/v1/fault_tolerance/status").json()["engines"][0]

    def answer(self, request):
        length, tokens = request
        body = {"token_ids": prompt(length)}
        body["sampling_params"] = {
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "detokenize": False,
        }
        return self.client.post("/inference/v1/generate", json=body).json()["choices"][0]["token_ids"]


@pytest.fixture
def servers(model, tmp_path):
    servers, rpc_port = [Server() for _ in range(RANKS)], free_port()

    def expert_or_death(*arguments, expert=vllm_on_cpu.expert):
        if (tmp_path / "die").exists():
            os.killpg(0, signal.SIGKILL)
        return expert(*arguments)

    def serve(rank):
        from vllm.entrypoints.cli.main import main

        if rank == RANKS - 1:
            vllm_on_cpu.expert = expert_or_death
        sys.argv = f"""vllm serve {model} --host 127.0.0.1 --port {servers[rank].port} --tokens-only
            --disable-uvicorn-access-log
            --data-parallel-size {RANKS} --data-parallel-rank {rank} --data-parallel-rpc-port {rpc_port}
            --enable-expert-parallel --all2all-timeout-seconds 15 --enforce-eager --no-enable-prefix-caching
            --enable-eplb --eplb-config.num_redundant_experts 4 --eplb-config.use_async false
            --eplb-config.communicator torch_gloo
            --enable-fault-tolerance --fault-tolerance-config {{"request_failure_policy":"recompute"}}
            --kernel-config.enable_jit_warmup false --compilation-config {{"custom_ops":["none"]}}""".split()
        sys.argv += [f"--{name}={value}" for name, value in ENGINE.items() if type(value) is int]
        main()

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
